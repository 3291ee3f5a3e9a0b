package rabbitmq

import (
	"context"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// A producer binds again after any pause, which takes one round trip. Now and then it checks the whole topology.
const (
	shortestPause = 5 * time.Millisecond
	checkInterval = 250 * time.Millisecond
)

// binder is what a producer needs to keep its exchange's queues bound.
type binder struct {
	sent, checked time.Time
	channel       *amqp.Channel // has a channel of its own, since a refusal closes it
	forbidden     bool
}

// restoreBindings binds this service's own queues again. If one had lost its binding while
// another service's queue had not, the broker would confirm messages that this one never gets.
func (p *producer) restoreBindings(ctx context.Context) error {
	b := &p.binder
	groups := p.server.known.groupsOf(p.exchange)
	if time.Since(b.checked) < checkInterval && (time.Since(b.sent) < shortestPause || p.bind(groups) == nil) {
		return nil
	}
	for _, group := range groups {
		if err := p.server.Declare(ctx, p.exchange, group); err != nil {
			return err
		}
	}
	b.checked = time.Now()
	return nil
}

// bind leaves alone the bindings that someone else decides on.
func (p *producer) bind(groups []string) (err error) {
	b := &p.binder
	if b.forbidden || p.server.known.kindOf(p.exchange) != amqp.ExchangeFanout {
		return nil
	}
	if b.channel == nil || b.channel.IsClosed() {
		if b.channel, err = p.conn.Channel(); err != nil {
			return err
		}
	}
	for _, group := range groups {
		if _, theirs := p.server.bindings[group]; theirs {
			continue
		}
		if err := b.channel.QueueBind(group, "#", p.exchange, false, nil); err != nil {
			b.forbidden = hasCode(err, amqp.AccessRefused)
			return err
		}
	}
	return nil
}
