// Package subscriber lets a Watermill router of your own read from a [pubsub.Broker].
//
//	router.AddConsumerHandler("count", "visits", subscriber.New(broker, "counters"), count)
package subscriber

import (
	"context"
	"errors"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/order"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// New returns [pubsub.Broker.Consume] as a Watermill subscriber. It delivers many messages at once, one for each ordering key.
func New(b *pubsub.Broker, group string) message.Subscriber {
	closed, stop := context.WithCancel(context.Background())
	return &subscriber{broker: b, group: group, closed: closed, stop: stop}
}

type subscriber struct {
	broker *pubsub.Broker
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
