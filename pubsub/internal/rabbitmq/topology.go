package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
)

// Declare makes what is missing of the exchange, the queue and their binding.
// It looks before it creates, which needs no right to configure and accepts
// whatever arguments an existing exchange or queue has.
func (s *Server) Declare(ctx context.Context, topic, group string) (err error) {
	if queue := s.queueOf(group); len(queue) > math.MaxUint8 {
		return fmt.Errorf("%w: a queue's name has up to 255 bytes, and %s is longer", backend.ErrRefused, queue)
	}
	if b, bound := s.bindings[group]; bound {
		err = s.declareBound(ctx, topic, group, b)
	} else {
		err = s.declareOwn(ctx, topic, group)
	}
	if err != nil {
		return err
	}
	return s.unbindFormer(ctx, topic, group)
}

// declareOwn is Declare for a group that has no binding.
func (s *Server) declareOwn(ctx context.Context, topic, group string) error {
	kind, err := s.declareExchange(ctx, topic)
	if err != nil || group == "" {
		return err
	}
	exists, err := s.queueExists(ctx, group)
	if err != nil {
		return err
	}
	created, known := s.known.queue(topic, group)
	if !exists {
		s.loseQueue(ctx, topic, group)
		if known && !created && kind != amqp.ExchangeFanout {
			// A new queue would get everything, and not what the old one's bindings chose.
			return fmt.Errorf("someone else's queue %s was deleted; have it made and bound again", group)
		}
		if err := s.checkBindable(ctx, topic, kind, group); err != nil {
			return err
		}
		if err := s.createQueue(ctx, group); err != nil {
			return err
		}
		created = true
	}
	s.known.setQueue(topic, group, created)

	// On any other kind of exchange, the bindings of an existing queue are its filter.
	// AMQP cannot read them, and one more would let in what they keep out.
	if kind != amqp.ExchangeFanout && !created {
		return nil
	}
	err = s.bind(ctx, topic, group)
	if !created && hasCode(err, amqp.AccessRefused) {
		return nil // Whoever made the queue binds it.
	}
	return err
}

func (s *Server) declareExchange(ctx context.Context, topic string) (kind string, err error) {
	exists, err := s.exchangeExists(ctx, topic)
	if err != nil {
		return "", err
	}
	kind = s.known.kindOf(topic)
	if kind != "" && exists {
		s.known.setKind(topic, kind)
		return kind, nil
	}
	if kind != "" {
		s.loseBindings(topic)
		if kind != amqp.ExchangeFanout {
			return "", fmt.Errorf("someone else's exchange %s was deleted; have it made and bound again", topic)
		}
	}
	kind, err = s.declareFanout(ctx, topic)
	if exists && hasCode(err, amqp.AccessRefused) {
		kind, err = kindHidden, nil
	}
	if err == nil {
		s.known.setKind(topic, kind)
	}
	return kind, err
}

// loseQueue reports a missing queue, once, if this process has seen it or any replica has consumed from it.
func (s *Server) loseQueue(ctx context.Context, topic, group string) {
	_, known := s.known.queue(topic, group)
	if !known {
		known, _, _ = s.recall(ctx, group) // The queue must be made even while the database is away.
	}
	if known && s.known.markDeleted("queue "+group) {
		s.Report.Lost(group, 1, "the queue was deleted, with whatever waited in it")
	}
}

// loseBindings reports a deleted exchange, once.
func (s *Server) loseBindings(topic string) {
	if !s.known.markDeleted("exchange " + topic) {
		return
	}
	s.known.deletions.Add(1)
	for _, group := range s.known.groupsOf(topic) {
		s.Report.Lost(group, 1, "the exchange "+topic+" was deleted, so what others published meanwhile may be missing")
	}
}

func (s *Server) createQueue(ctx context.Context, group string) error {
	arguments := amqp.Table{
		"x-queue-type":             "quorum",
		"x-single-active-consumer": !s.competing,
		// From 4.0 the default drops a message after 20 deliveries, and every
		// restart spends one. Before 4.0, -1 does not mean unlimited.
		"x-delivery-limit": int32(math.MaxInt32),
		// The default takes everything back after 30 minutes, which one slow key or an
		// outage can outlast. RabbitMQ reads this from 3.12.
		"x-consumer-timeout": (21 * 24 * time.Hour).Milliseconds(),
	}
	return s.onChannel(ctx, func(ch *amqp.Channel) error {
		const durable = true
		_, err := ch.QueueDeclare(s.queueOf(group), durable, false, false, false, arguments)
		return err
	})
}

// checkBindable refuses an exchange on which no binding gets every message.
func (s *Server) checkBindable(ctx context.Context, topic, kind, group string) error {
	switch kind {
	case amqp.ExchangeFanout, amqp.ExchangeTopic, amqp.ExchangeHeaders, kindHidden:
		return s.checkFormerFilter(ctx, topic, kind, group)
	}
	what := "a direct exchange"
	if kind != amqp.ExchangeDirect {
		what = "an exchange of unknown kind"
	}
	return fmt.Errorf("%w: %s is %s, so only its owner knows the routing keys; "+
		"give the consumer a Binding with them, or create the queue %s and bind it", backend.ErrRefused, topic, what, group)
}

func (s *Server) exchangeExists(ctx context.Context, name string) (bool, error) {
	return found(s.onChannel(ctx, func(ch *amqp.Channel) error {
		return ch.ExchangeDeclarePassive(name, amqp.ExchangeFanout, true, false, false, false, nil)
	}))
}

func (s *Server) queueExists(ctx context.Context, name string) (bool, error) {
	_, err := s.inspect(ctx, name)
	return found(err)
}

// found reads the answer to a passive declare. From 4.2.6 that needs a permission, which a user who
// only consumes may lack. What such a user cannot see, it could not create either.
func found(err error) (bool, error) {
	if hasCode(err, amqp.NotFound) {
		return false, nil
	}
	if reply, ok := errors.AsType[*amqp.Error](err); ok && reply.Code == amqp.AccessRefused && reply.Server {
		return true, nil
	}
	return err == nil, err
}

// inspect counts a queue's consumers, and the messages that none of them holds.
func (s *Server) inspect(ctx context.Context, name string) (queue amqp.Queue, err error) {
	err = s.onChannel(ctx, func(ch *amqp.Channel) (err error) {
		queue, err = ch.QueueDeclarePassive(name, true, false, false, false, nil)
		return err
	})
	return queue, err
}

// Backlog believes only a node that reaches its cluster. One that does not would say that the queue is empty.
func (s *Server) Backlog(ctx context.Context, topic, group string) (int64, error) {
	var queue amqp.Queue
	err := s.onShared(ctx, func(conn *Connection) error {
		if err := conn.confirmNode(topic, s.queueOf(group)); err != nil {
			return err
		}
		return conn.withChannel(func(ch *amqp.Channel) (err error) {
			queue, err = ch.QueueDeclarePassive(s.queueOf(group), true, false, false, false, nil)
			return err
		})
	})
	if hasCode(err, amqp.NotFound) {
		return 0, fmt.Errorf("%w: %w", backend.ErrMissing, err)
	} else if err != nil {
		return 0, err
	}
	former, err := s.formerBacklog(ctx, group)
	return int64(queue.Messages + former), err
}

// Delete removes an exchange and its groups' queues.
func (s *Server) Delete(ctx context.Context, topic string, groups []string) error {
	return s.onChannel(ctx, func(ch *amqp.Channel) error {
		for _, group := range groups {
			if _, err := ch.QueueDelete(group, false, false, false); err != nil {
				return err
			}
		}
		return ch.ExchangeDelete(topic, false, false)
	})
}
