package rabbitmq

import (
	"cmp"
	"context"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
)

func (s *server) Bind(group string, b backend.Binding) { s.bindings[group] = b }

func (s *server) queueOf(group string) string { return cmp.Or(s.bindings[group].Queue, group) }

// binds reports whether a binding says what to bind, or only names a queue.
func binds(b backend.Binding) bool { return len(b.Keys)+len(b.Headers) > 0 }

// findTheirs fails unless what a binding relies on is there. Making it here could
// give it the wrong kind, and its owner would then be unable to declare it.
func (s *server) findTheirs(ctx context.Context, topic, group string, b backend.Binding) error {
	name := "exchange " + topic
	exists, err := s.exchangeExists(ctx, topic)
	if !binds(b) {
		name = "queue " + s.queueOf(group)
		exists, err = s.queueExists(ctx, group)
	}
	if err != nil || exists {
		return err
	}
	if _, known := s.known.queue(topic, group); known && s.known.markDeleted(name) {
		s.report.Lost(group, 1, "the "+name+" was deleted")
	}
	return fmt.Errorf("%w: the %s, which the consumer's Binding needs, does not exist; have it made",
		backend.ErrRefused, name)
}

// declareBound is Declare for a group that has a binding.
func (s *server) declareBound(ctx context.Context, topic, group string, b backend.Binding) error {
	if err := s.findTheirs(ctx, topic, group, b); err != nil {
		return err
	}
	if binds(b) {
		if err := s.bindQueue(ctx, topic, group, b); err != nil {
			return err
		}
	}
	s.known.deleted.Delete("exchange " + topic)
	s.known.deleted.Delete("queue " + s.queueOf(group))
	s.known.setQueue(topic, group, false)
	return nil
}

func (s *server) bindQueue(ctx context.Context, topic, group string, b backend.Binding) error {
	exists, err := s.queueExists(ctx, group)
	if err == nil && !exists {
		s.loseQueue(topic, group)
		err = s.createQueue(ctx, group)
	}
	if err != nil {
		return err
	}
	headers := amqp.Table{}
	for name, value := range b.Headers {
		headers[name] = value
	}
	keys := b.Keys
	if len(keys) == 0 {
		keys = []string{""}
	}
	return s.onChannel(ctx, func(ch *amqp.Channel) error {
		for _, key := range keys {
			if err := ch.QueueBind(s.queueOf(group), key, topic, false, headers); err != nil {
				return err
			}
		}
		return nil
	})
}
