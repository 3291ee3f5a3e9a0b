package rabbitmq

import (
	"context"
	"math"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"
)

// Declare looks before it creates, which needs no right to configure and
// accepts whatever arguments an existing exchange or queue has.
func (s *server) Declare(ctx context.Context, topic, group string) error {
	cfg := wamqp.NewDurablePubSubConfig("", nil)
	cfg.Queue.Arguments = amqp.Table{
		"x-queue-type":             "quorum",
		"x-single-active-consumer": !s.competing,
		// From 4.0 the default drops a message after 20 deliveries, and every
		// restart spends one. Before 4.0, -1 does not mean unlimited.
		"x-delivery-limit": int32(math.MaxInt32),
	}

	err := s.onChannel(ctx, func(ch *amqp.Channel) error {
		return ch.ExchangeDeclarePassive(topic, cfg.Exchange.Type, true, false, false, false, nil)
	})
	if hasCode(err, amqp.NotFound) {
		err = s.onChannel(ctx, func(ch *amqp.Channel) error { return cfg.TopologyBuilder.ExchangeDeclare(ch, topic, cfg) })
	}
	if err != nil || group == "" {
		return err
	}

	// Always bind, in case a crash came between creating and binding. Fanout
	// ignores the key. On an existing topic exchange "#" gives a new queue
	// everything, and "" adds nothing to an existing queue's own bindings.
	key := ""
	if _, err = s.Backlog(ctx, topic, group); hasCode(err, amqp.NotFound) {
		key = "#"
		err = s.onChannel(ctx, func(ch *amqp.Channel) error {
			return cfg.TopologyBuilder.BuildTopology(ch, wamqp.BuildTopologyParams{QueueName: group}, cfg, watermill.NopLogger{})
		})
	}
	if err != nil {
		return err
	}
	err = s.onChannel(ctx, func(ch *amqp.Channel) error { return ch.QueueBind(group, key, topic, false, nil) })
	if key == "" && hasCode(err, amqp.AccessRefused) {
		return nil // whoever made the queue binds it
	}
	return err
}

func (s *server) Backlog(ctx context.Context, _, group string) (backlog int64, err error) {
	err = s.onChannel(ctx, func(ch *amqp.Channel) error {
		queue, err := ch.QueueDeclarePassive(group, true, false, false, false, nil)
		backlog = int64(queue.Messages)
		return err
	})
	return backlog, err
}

func (s *server) Delete(ctx context.Context, topic string, groups []string) error {
	return s.onChannel(ctx, func(ch *amqp.Channel) error {
		for _, group := range groups {
			if _, err := ch.QueueDelete(group, false, false, false); err != nil {
				return err
			}
		}
		return ch.ExchangeDelete(topic, false, false)
	})
}
