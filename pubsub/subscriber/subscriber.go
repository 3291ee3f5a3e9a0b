// Package subscriber lets a Watermill router of your own read from a [pubsub.Broker].
//
//	router.AddConsumerHandler("count", "visits", subscriber.New(broker, "counters"), count)
package subscriber

import (
	"context"
	"errors"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub"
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
	order := &inOrder{out: make(chan *message.Message), last: map[line]chan struct{}{}}
	s.running.Go(func() {
		defer close(order.out)
		defer order.delivering.Wait()
		defer cancel()
		defer context.AfterFunc(s.closed, cancel)()
		s.broker.Consume(ctx, topic, s.group, order.add)
	})
	return order.out, nil
}

func (s *subscriber) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stop()
	s.running.Wait()
	return nil
}
