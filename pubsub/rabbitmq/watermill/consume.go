package watermill

import (
	"context"
	"errors"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/internal/rabbitmq"
	"example.com/millrace/pubsub/internal/wclient"
)

func (s server) Consume(ctx context.Context, topic, group string, out chan<- backend.Delivery) error {
	return s.ConsumeWith(ctx, topic, group, out, func(ctx context.Context, fail func(error)) (rabbitmq.Subscriber, error) {
		return s.newSubscriber(ctx, topic, fail)
	})
}

func (s server) newSubscriber(ctx context.Context, topic string, fail func(error)) (rabbitmq.Subscriber, error) {
	alarm := wclient.Alarm{Raise: func(err error) { fail(withoutNilReply(err)) }}
	conn, err := s.connect(ctx, alarm)
	if err != nil {
		return nil, err
	}
	return &subscriber{conn: conn, topic: topic, alarm: alarm}, nil
}

// withoutNilReply replaces the error that Watermill logs when a connection is closed from
// our side. That is a nil *amqp.Error, which passes for an error and panics when it is read.
func withoutNilReply(err error) error {
	if reply, ok := errors.AsType[*amqp.Error](err); ok && reply == nil {
		return amqp.ErrClosed
	}
	return err
}

type subscriber struct {
	conn  *connection
	topic string
	alarm wclient.Alarm
	inner *wamqp.Subscriber // nil until Subscribe
}

type readFunc = func(amqp.Delivery) (*message.Message, error)

func (s *subscriber) Plain() *rabbitmq.Connection { return s.conn.plain }

func (s *subscriber) Subscribe(ctx context.Context, queue string, read readFunc) (_ <-chan *message.Message, err error) {
	cfg := wamqp.NewDurablePubSubConfig("", wamqp.GenerateQueueNameConstant(queue))
	cfg.Marshaler, cfg.TopologyBuilder = unmarshaler{read: read}, declared{}
	// A subscriber that closes requeues its message, which would then come back behind any that were prefetched.
	cfg.Consume.Qos.PrefetchCount = 1
	if s.inner, err = wamqp.NewSubscriberWithConnection(cfg, s.alarm, s.conn.ConnectionWrapper); err != nil {
		return nil, err
	}
	return s.inner.Subscribe(ctx, s.topic)
}

func (s *subscriber) Close() error {
	if s.inner != nil {
		_ = wclient.CloseSoon(s.inner.Close) // What was not acked comes again.
	}
	return s.conn.Close()
}

// unmarshaler replaces Watermill's own, which fails on a header that is not a string.
type unmarshaler struct {
	wamqp.DefaultMarshaler
	read readFunc
}

func (u unmarshaler) Unmarshal(delivery amqp.Delivery) (*message.Message, error) {
	return u.read(delivery)
}
