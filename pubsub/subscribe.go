package pubsub

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/order"
	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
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

// Subscriber is [Broker.Consume] as a Watermill subscriber. It delivers many messages at once, one for each ordering key.
func (b *Broker) Subscriber(group string) message.Subscriber {
	closed, stop := context.WithCancel(context.Background())
	return &subscriber{broker: b, group: group, closed: closed, stop: stop}
}

type subscriber struct {
	broker *Broker
	group  string

	mu      sync.Mutex // keeps Subscribe from slipping past Close
	closed  context.Context
	stop    func()
	running sync.WaitGroup
}

func (s *subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Err() != nil {
		return nil, errors.New("the subscriber is closed")
	}
	ctx, cancel := context.WithCancel(ctx)
	lines := order.New(ctx)
	s.running.Go(func() {
		defer cancel()
		defer context.AfterFunc(s.closed, cancel)()
		s.broker.Consume(ctx, topic, s.group, func(d backend.Delivery) {
			if d.BeforeStart {
				d.Ack()
				return
			}
			key := order.Key{Source: d.Message.Context(), Name: d.Message.Metadata[event.Key]}
			lines.Add(&order.Turn{Key: key, Message: d.Message, Done: func(acked bool) {
				if acked {
					d.Ack()
				}
			}})
		})
	})
	return lines.Subscribe(ctx, topic)
}

func (s *subscriber) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stop()
	s.running.Wait()
	return nil
}
