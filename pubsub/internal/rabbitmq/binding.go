package rabbitmq

import (
	"context"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
)

// Bind is [backend.Bindable]'s.
func (s *Server) Bind(group string, b backend.Binding) { s.bindings[group] = b }

func (s *Server) queueOf(group string) string {
	switch queue := s.bindings[group].Queue; {
	case queue == "":
		return group
	case s.onlyNamed(group):
		return queue
	default:
		return s.Prefix + queue
	}
}

// onlyNamed reports whether the group reads someone else's queue, as that is bound.
func (s *Server) onlyNamed(group string) bool {
	b, bound := s.bindings[group]
	return bound && b.Queue != "" && !binds(b)
}

// routesOf returns the keys and the arguments with which a queue is bound.
func routesOf(b backend.Binding) (keys []string, headers amqp.Table) {
	if !binds(b) { // A topic exchange takes "#" for everything. Fanout and headers exchanges ignore the key.
		return []string{"#"}, nil
	}
	headers = amqp.Table{}
	for name, value := range b.Headers {
		headers[name] = value
	}
	if len(b.Keys) == 0 {
		return []string{""}, headers
	}
	return b.Keys, headers
}

// binds reports whether a binding says what to bind, or only names a queue.
func binds(b backend.Binding) bool { return len(b.Keys)+len(b.Headers) > 0 }

// findTheirs fails unless what a binding relies on is there. Making it here could
// give it the wrong kind, and its owner would then be unable to declare it.
func (s *Server) findTheirs(ctx context.Context, topic, group string, b backend.Binding) error {
	name := "exchange " + topic
	exists, err := s.exchangeExists(ctx, topic)
	if !binds(b) {
		name = "queue " + s.queueOf(group)
		exists, err = s.queueExists(ctx, s.queueOf(group))
	}
	if err != nil || exists {
		return err
	}
	if _, known := s.known.queue(topic, group); known && s.known.markDeleted(name) {
		s.Report.Lost(group, 1, "the "+name+" was deleted")
	}
	return fmt.Errorf("%w: the %s, which the consumer's Binding needs, does not exist; have it made",
		backend.ErrRefused, name)
}

// declareBound is Declare for a group that has a binding.
func (s *Server) declareBound(ctx context.Context, topic, group string, b backend.Binding) error {
	if err := s.findTheirs(ctx, topic, group, b); err != nil {
		return err
	}
	if binds(b) {
		if err := s.bindQueue(ctx, topic, group); err != nil {
			return err
		}
	}
	s.known.deleted.Delete("exchange " + topic)
	s.known.deleted.Delete("queue " + s.queueOf(group))
	s.known.setQueue(topic, group, false)
	return nil
}

func (s *Server) bindQueue(ctx context.Context, topic, group string) error {
	exists, err := s.queueExists(ctx, s.queueOf(group))
	if err == nil && !exists {
		s.loseQueue(ctx, topic, group)
		err = s.createQueue(ctx, group)
	}
	if err != nil {
		return err
	}
	return s.bind(ctx, topic, group)
}

func (s *Server) bind(ctx context.Context, topic, group string) error {
	keys, headers := routesOf(s.bindings[group])
	return s.onChannel(ctx, func(ch *amqp.Channel) error {
		for _, key := range keys {
			if err := ch.QueueBind(s.queueOf(group), key, topic, false, headers); err != nil {
				return err
			}
		}
		return nil
	})
}

// AwaitAlone waits until the group's queue has no consumer. AMQP does not say whose they are. Once the
// service has consumed from the queue they may well be its other replicas, so waiting is then no problem.
func (s *Server) AwaitAlone(ctx context.Context, _, group string) error {
	for first := true; ; first = false {
		queue, err := s.inspect(ctx, s.queueOf(group))
		if err != nil || queue.Consumers == 0 {
			return err
		}
		if first {
			s.Log.Info("waiting until the queue has no other consumer", "queue", queue.Name)
		}
		if used, _, _ := s.recall(ctx, group); used {
			s.Report.Problem(group, nil)
		} else {
			s.Report.Problem(group, fmt.Errorf("%d others still read the queue %s; the consumer waits until they have left", queue.Consumers, queue.Name))
		}
		if !pause.For(ctx, time.Second/2) {
			return ctx.Err()
		}
	}
}
