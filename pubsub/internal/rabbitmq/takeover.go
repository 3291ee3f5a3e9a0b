package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
)

// A group under a prefix has a former queue: the one of the same name without the prefix. That queue may hold
// the group's oldest messages, among those of other environments, and may still be the queue of an environment
// with no prefix. So it is unbound from this exchange, read once for this exchange's messages, and never deleted.

const (
	takeoverPoll = 250 * time.Millisecond

	// The former queue is left to its consumers once they have kept it empty for this long,
	// and at the latest after longestWait. It is looked at again when they have gone.
	keptEmpty   = 5 * time.Second
	longestWait = time.Minute
)

// formerQueue returns "" if the group's queue has had no other name.
func (s *Server) formerQueue(group string) string {
	if s.onlyNamed(group) {
		return ""
	}
	return s.FormerName(s.queueOf(group))
}

// unbindFormer is called once the group's own queue is bound. What reaches both meanwhile is a duplicate.
func (s *Server) unbindFormer(ctx context.Context, topic, group string) error {
	former := s.formerQueue(group)
	if _, done := s.unbound.Load(group); done || former == "" {
		return nil
	}
	_, err := s.inspect(ctx, former)
	if err == nil {
		keys, headers := routesOf(s.bindings[group])
		err = s.onChannel(ctx, func(ch *amqp.Channel) (err error) {
			for _, key := range keys {
				err = errors.Join(err, ch.QueueUnbind(former, key, topic, headers))
			}
			return err
		})
	}
	if hasCode(err, amqp.AccessRefused) {
		s.Log.Warn("this user may not unbind the queue without the prefix; if it is bound to this exchange, unbind it",
			"queue", former, "exchange", topic)
	} else if err != nil && !hasCode(err, amqp.NotFound) {
		return err
	}
	s.unbound.Store(group, nil)
	return nil
}

// checkFormerFilter refuses to replace a queue whose bindings may be a filter, since AMQP cannot read them.
func (s *Server) checkFormerFilter(ctx context.Context, topic, kind, group string) error {
	former := s.formerQueue(group)
	if former == "" || kind == amqp.ExchangeFanout {
		return nil
	}
	if exists, err := s.queueExists(ctx, former); err != nil || !exists {
		return err
	}
	return fmt.Errorf("%w: the queue %s takes the place of %s, whose bindings to %s (kind: %s) cannot be read; "+
		"give the consumer a Binding with the same keys, or create the new queue and move the bindings to it",
		backend.ErrRefused, group, former, topic, kind)
}

// takeOver delivers the group's messages from its former queue. It reports false if it had to leave that queue to others.
func (s *Server) takeOver(ctx context.Context, topic, group string, out chan<- backend.Delivery) (done bool, err error) {
	former := s.formerQueue(group)
	if former == "" {
		return true, nil
	}
	if err := s.unbindFormer(ctx, topic, group); err != nil {
		return false, err
	}
	queue, err := s.inspect(ctx, former)
	if hasCode(err, amqp.NotFound) || err == nil && queue.Messages+queue.Consumers == 0 {
		return true, nil
	}
	if err == nil {
		if done, err = s.tookOver(ctx, group); done || err != nil {
			return done, err
		}
		done, err = s.drainFormer(ctx, topic, group, out)
	}
	if hasCode(err, amqp.AccessRefused) {
		s.Log.Warn("this user may not read the queue without the prefix, so nothing is taken over from it", "queue", former)
		return false, errNotOurs
	}
	return done, err
}

var errNotOurs = errors.New("the former queue is not this user's")

func (s *Server) drainFormer(ctx context.Context, topic, group string, out chan<- backend.Delivery) (bool, error) {
	former := s.formerQueue(group)
	turn, err := s.takeTurn(ctx, group)
	if err != nil {
		return false, err
	}
	defer hangUp(turn) //nolint:errcheck // The turn ends with the connection, however that ends.

	// Others' messages stay unacked until a pass ends, and then return to their places.
	// They use up the prefetch, so each pass reaches further into the queue than the last.
	for prefetch := s.prefetchFor(out); ; {
		queue, err := s.awaitNoConsumers(ctx, former)
		if err != nil || queue.Consumers > 0 {
			return false, err
		}
		if queue.Messages == 0 {
			return true, nil
		}
		r := &reader{Server: s, topic: topic, group: group, queue: former, prefetch: prefetch, limit: queue.Messages}
		if err := r.read(ctx, out); !errors.Is(err, errPassEnded) {
			return false, err
		}
		if r.received == r.limit {
			s.Log.Info("took over from the queue without the prefix", "queue", former, "exchange", topic,
				"taken", r.received-r.skipped, "leftOfOtherExchanges", r.skipped)
			return true, nil
		}
		if r.skipped == math.MaxUint16 {
			return false, fmt.Errorf("the queue %s begins with %d messages of other exchanges, such as %q, and none "+
				"behind them can be taken over; start their environment, or remove them", former, r.skipped, r.otherExchange)
		}
		prefetch = min(r.skipped+max(s.prefetchFor(out), min(r.skipped, backend.WindowMessages)), math.MaxUint16)
	}
}

// turnOf names the exclusive queue that is held by whichever replica, of any environment, reads a former queue.
func turnOf(former string) string { return former + ".takeover" }

// takeTurn returns the connection that holds the turn. A user who may not create queues goes without one.
func (s *Server) takeTurn(ctx context.Context, group string) (*Connection, error) {
	conn, err := s.dial(ctx)
	if err != nil {
		return nil, err
	}
	former := s.formerQueue(group)
	for started := time.Now(); ; {
		err := conn.awaitBriefly(ctx, func() error {
			return conn.withChannel(func(ch *amqp.Channel) error {
				const exclusive = true
				_, err := ch.QueueDeclare(turnOf(former), false, false, exclusive, false, nil)
				return err
			})
		})
		if err == nil || hasCode(err, amqp.AccessRefused) {
			return conn, nil
		}
		if !hasCode(err, amqp.ResourceLocked) || !pause.For(ctx, takeoverPoll) {
			return nil, errors.Join(err, hangUp(conn))
		}
		if time.Since(started) > longestWait {
			s.Report.Problem(group, fmt.Errorf("another replica or environment is still reading the queue %s", former))
		}
	}
}

// turnIsTaken reports whether someone reads the queue as a former one, or waits to.
func (s *Server) turnIsTaken(ctx context.Context, queue string) bool {
	_, err := s.inspect(ctx, turnOf(queue))
	return hasCode(err, amqp.ResourceLocked)
}

// awaitNoConsumers returns the queue as it last saw it, which is with consumers if it gave up.
func (s *Server) awaitNoConsumers(ctx context.Context, name string) (amqp.Queue, error) {
	started := time.Now()
	for lastBacklog := started; ; {
		queue, err := s.inspect(ctx, name)
		if queue.Messages > 0 {
			lastBacklog = time.Now()
		}
		if err != nil || queue.Consumers == 0 || time.Since(lastBacklog) > keptEmpty || time.Since(started) > longestWait {
			return queue, err
		}
		if !pause.For(ctx, takeoverPoll) {
			return queue, ctx.Err()
		}
	}
}

// formerIsFree reports whether the former queue has no consumers. If so, it is to be unbound again: they may have bound it.
func (s *Server) formerIsFree(ctx context.Context, group string) bool {
	queue, err := s.inspect(ctx, s.formerQueue(group))
	if err != nil || queue.Consumers > 0 {
		return false
	}
	s.unbound.Delete(group)
	return true
}

// formerBacklog counts what has yet to be looked through in the former queue, unless others consume from it.
func (s *Server) formerBacklog(ctx context.Context, group string) (int, error) {
	former := s.formerQueue(group)
	if former == "" {
		return 0, nil
	}
	queue, err := s.inspect(ctx, former)
	if _, err := found(err); err != nil {
		return 0, err
	}
	if queue.Messages == 0 || queue.Consumers > 0 && !s.turnIsTaken(ctx, former) {
		return 0, nil
	}
	if done, _ := s.tookOver(ctx, group); done { // While the database is away, they are counted.
		return 0, nil
	}
	return queue.Messages, nil
}
