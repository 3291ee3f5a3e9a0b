package pubsub

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
)

// Consume calls receive for each of a group's messages, in the broker's order, until ctx ends. It waits out
// any outage. receive need not finish a message before it returns: many can be unacked at once.
//
// Give each topic its own group: on RabbitMQ the group is the queue.
func (b *Broker) Consume(ctx context.Context, topic, group string, receive func(backend.Delivery)) {
	b.Subscribe(ctx, Subscription{Topic: topic, Group: group, Receive: func(some []backend.Delivery) {
		for _, d := range some {
			receive(d)
		}
	}})
}

// Subscription is what [Broker.Subscribe] takes.
type Subscription struct {
	Topic, Group string

	// Receive gets the next message, with some of those that are waiting behind it. They all have one context.
	Receive func([]backend.Delivery)

	// Window is the most messages that are unacked at once. Default: [backend.WindowMessages].
	Window int

	// Prepare, if set, must succeed before it subscribes, and again after each interruption.
	Prepare func(context.Context) error
}

const receivedAtOnce = 250

// Subscribe is [Broker.Consume] with more to choose.
func (b *Broker) Subscribe(ctx context.Context, s Subscription) {
	deliveries := backend.NewDeliveries(cmp.Or(s.Window, backend.WindowMessages))
	var notBefore atomic.Pointer[time.Time]
	go func() {
		defer close(deliveries)
		b.keepConsuming(ctx, s, &notBefore, deliveries)
	}()
	var some []backend.Delivery
	pass := func() {
		if len(some) > 0 && some[0].Message.Context().Err() == nil {
			s.Receive(some)
		}
		some = nil
	}
	for d := range deliveries {
		if len(some) > 0 && some[0].Message.Context() != d.Message.Context() {
			pass()
		}
		d.BeforeStart = backend.DatedBefore(d.Message, *notBefore.Load())
		if some = append(some, d); len(deliveries) == 0 || len(some) == receivedAtOnce {
			pass()
		}
	}
}

// keepConsuming sets notBefore before it delivers anything.
func (b *Broker) keepConsuming(ctx context.Context, s Subscription, notBefore *atomic.Pointer[time.Time], out chan<- backend.Delivery) {
	topic, group := s.Topic, s.Group
	for failures := 1; ; failures++ {
		started := time.Now()
		groupStart, err := b.awaitStart(ctx, topic, group)
		if err == nil && s.Prepare != nil {
			err = s.Prepare(ctx)
		}
		if err == nil {
			notBefore.Store(&groupStart)
			err = b.backend.Consume(ctx, b.prefix+topic, b.prefix+group, out)
		}
		if time.Since(started) > time.Minute {
			failures = 1
		}
		if ctx.Err() == nil {
			b.env.Report.Problem(b.prefix+group, err)
			b.env.Log.Warn("subscription interrupted, reconnecting", "group", group, "error", err)
		}
		if !pause.Backoff(ctx, failures) {
			return
		}
	}
}
