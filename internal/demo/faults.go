package demo

import (
	"context"
	"sync/atomic"
	"time"

	"example.com/millrace/internal/pause"
)

type fault string

const (
	none              fault = "none"
	producerRetry     fault = "producer-retry"
	crashBeforeCommit fault = "crash-before-commit"
	crashAfterCommit  fault = "crash-after-commit"
	race              fault = "race"
	mixed             fault = "mixed" // retries and crashes among many checkouts
)

var faults = []fault{none, producerRetry, crashBeforeCommit, crashAfterCommit, race}

// play sends one checkout to a stage at rest, causes the fault while it is
// being charged, and waits until all is at rest again.
func (s *stage) play(ctx context.Context, f fault, c body) error {
	defer s.direct.Store(nil)
	err := s.expect(ctx, c)
	if err != nil {
		return err
	}
	switch f {
	case producerRetry:
		err = s.send(ctx, "checkouts", c, c)
	case crashBeforeCommit:
		err = s.crashAt(ctx, charger, handled, "checkouts", c)
	case crashAfterCommit:
		err = s.crashAt(ctx, charger, committed, "checkouts", c)
	case race:
		err = s.race(ctx, c)
	default:
		err = s.send(ctx, "checkouts", c)
	}
	if err != nil {
		return err
	}
	return s.settle(ctx, 0, "")
}

// crashAt sends b, and kills the worker when consumer reaches the point. It
// first lets all other work finish, so that only this message is affected.
func (s *stage) crashAt(ctx context.Context, consumer string, at point, topic string, b body) error {
	caught, release := s.trap(ctx, consumer, at, 1)
	defer release()
	if err := s.send(ctx, topic, b); err != nil {
		return err
	}
	if err := s.main.await(ctx, caught); err != nil {
		return err
	}
	unacked := consumer
	if s.job.Mode == atMostOnce {
		unacked = ""
	}
	if err := s.settle(ctx, 1, unacked); err != nil {
		return err
	}
	return s.crash(ctx)
}

// race gives a second worker a copy of the order, as happens when a partition
// or queue moves while its old owner is still at work. To make that certain, the
// rival has a subscription of its own, and drops every other message.
//
// Whoever reaches the handler waits there until the other has reached it too, or
// is blocked in the database.
func (s *stage) race(ctx context.Context, c body) error {
	var arrived, done atomic.Int64
	over := make(chan struct{})
	s.direct.Store(new(director(func(p *child, at step) func() bool {
		switch raced := at.Consumer == charger && at.Amount == c.Amount; {
		case !raced && at.Point == delivered && p != s.main:
			return func() bool { return true }
		case raced && at.Point == started:
			arrived.Add(1)
			return func() bool {
				for ctx.Err() == nil && arrived.Load() < 2 && !s.someoneBlocked(ctx) {
					pause.For(ctx, 10*time.Millisecond)
				}
				return false
			}
		case raced && at.Point == finished && done.Add(1) == 2:
			close(over)
		}
		return nil
	})))

	j := s.job
	j.Settings.ServiceName = s.rivalName()
	j.Settings.Consumers = []string{charger}
	if err := s.admitRival(ctx); err != nil {
		return err
	}
	rival, err := s.launch(ctx, "B", j)
	if err != nil {
		return err
	}
	defer rival.stop(ctx)
	if err := s.send(ctx, "checkouts", c); err != nil {
		return err
	}
	return rival.await(ctx, over)
}

// admitRival enters the rival in the ledger, which would refuse a second service on the same markers.
func (s *stage) admitRival(ctx context.Context) error {
	if s.rivalled {
		return nil
	}
	s.rivalled = true
	_, err := s.db.ExecContext(ctx, `
		INSERT INTO millrace_consumer_versions (consumer, service, topic, cron, handlers)
		SELECT consumer, $1, topic, cron, handlers FROM millrace_consumer_versions`, s.rivalName())
	return err
}

func (s *stage) someoneBlocked(ctx context.Context) (blocked bool) {
	err := s.db.QueryRowContext(ctx,
		`SELECT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = $1 AND wait_event = 'transactionid')`,
		s.job.Settings.TopicPrefix).Scan(&blocked)
	return err == nil && blocked
}
