package pubsub

import (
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
	b.ConsumeAfter(ctx, topic, group, receive, func(context.Context) error { return nil })
}

// ConsumeAfter is [Broker.Consume], but it subscribes only once prepare has succeeded, and calls that again after each interruption.
func (b *Broker) ConsumeAfter(ctx context.Context, topic, group string, receive func(backend.Delivery), prepare func(context.Context) error) {
	deliveries := backend.NewDeliveries()
	var notBefore atomic.Pointer[time.Time]
	go func() {
		defer close(deliveries)
		b.keepConsuming(ctx, topic, group, prepare, &notBefore, deliveries)
	}()
	for d := range deliveries {
		if d.Message.Context().Err() == nil {
			d.BeforeStart = backend.DatedBefore(d.Message, *notBefore.Load())
			receive(d)
		}
	}
}

// keepConsuming sets notBefore before it delivers anything.
func (b *Broker) keepConsuming(
	ctx context.Context, topic, group string, prepare func(context.Context) error, notBefore *atomic.Pointer[time.Time], out chan<- backend.Delivery,
) {
	for failures := 1; ; failures++ {
		started := time.Now()
		groupStart, err := b.awaitStart(ctx, topic, group)
		if err == nil {
			err = prepare(ctx)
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
