package watermill

import (
	"context"
	"sync"

	"github.com/IBM/sarama"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/internal/wclient"
)

// member follows the sessions of Watermill's subscriber, which shows them only to a tracer.
type member struct {
	wkafka.SaramaTracer         // It is nil, since a subscriber in a group calls only the method below.
	sarama.ConsumerGroupHandler // This is Watermill's own.

	cluster      cluster
	ctx          context.Context // ends with the subscription
	topic, group string
	out          chan<- backend.Delivery

	mu      sync.Mutex
	session context.Context
	window  *backend.Window // It ends with the session.
}

// Consume ends at the subscriber's first error, which would otherwise try again for ever, unseen.
func (c cluster) Consume(ctx context.Context, topic, group string, out chan<- backend.Delivery) error {
	cfg, err := c.saramaConfig()
	if err != nil {
		return err
	}
	id := c.IdentityOf(group)
	cfg.ClientID, cfg.Consumer.Group.InstanceId = id.ClientID, id.InstanceID
	if err := c.Enter(ctx, topic, group); err != nil {
		return err
	}
	failed, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	m := &member{cluster: c, ctx: ctx, topic: topic, group: group, out: out}
	subscriber, err := wkafka.NewSubscriber(wkafka.SubscriberConfig{
		Brokers: c.Addresses, ConsumerGroup: id.Group, Unmarshaler: keyedMarshaler{}, OverwriteSaramaConfig: cfg, Tracer: m,
	}, wclient.Alarm{Raise: fail})
	if err != nil {
		return err
	}
	defer wclient.CloseSoon(subscriber.Close) //nolint:errcheck // What was not committed comes again.
	deliveries, err := subscriber.Subscribe(context.WithoutCancel(ctx), topic)
	if err != nil {
		return c.explainSarama(err)
	}
	for {
		select {
		case delivery := <-deliveries: // The channel stays open until the subscriber is closed.
			m.add(delivery)
		case <-failed.Done():
			stop(backend.ErrTakenBack)
			return c.explainSarama(context.Cause(failed))
		}
	}
}

// add needs no room in the window, since the subscriber delivers one message at a time from each partition.
func (m *member) add(delivery *message.Message) {
	m.mu.Lock()
	session, window := m.session, m.window
	m.mu.Unlock()
	// Only an ack frees the subscriber for a rebalance. It commits none that comes after the session has ended.
	keep := context.AfterFunc(session, func() { delivery.Ack() })
	window.Add(delivery.Copy(), func() {
		keep()
		delivery.Ack()
	})
}

func (m *member) WrapConsumerGroupHandler(handler sarama.ConsumerGroupHandler) sarama.ConsumerGroupHandler {
	m.ConsumerGroupHandler = handler
	return m
}

// Setup begins a session from the same offsets as the default client would.
func (m *member) Setup(session sarama.ConsumerGroupSession) error {
	offsets, err := m.cluster.Resume(m.ctx, m.topic, m.group, session.Claims()[m.topic])
	if err != nil {
		return err
	}
	for partition, offset := range offsets {
		// The first of these only moves an offset back, and the second only forward.
		session.ResetOffset(m.topic, partition, offset, "")
		session.MarkOffset(m.topic, partition, offset, "")
	}
	m.cluster.Report.Problem(m.group, nil)

	ctx, end := context.WithCancelCause(m.ctx)
	context.AfterFunc(session.Context(), func() { end(backend.ErrTakenBack) })
	m.mu.Lock()
	defer m.mu.Unlock()
	m.session, m.window = session.Context(), backend.NewWindow(ctx, m.out)
	return nil
}
