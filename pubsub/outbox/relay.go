package outbox

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
)

const (
	// gather follows a round, so that a stream of commits shares the next one.
	gather = 25 * time.Millisecond
	// Every round steps over the rows deleted since the last vacuum, and
	// autovacuum comes only once a minute.
	vacuumAfter = 25_000
)

// Sender is a broker. It returns an error per message, nil if that one is stored.
type Sender interface {
	Send(ctx context.Context, topic string, msgs []*message.Message) []error
}

// Relay moves rows from the outbox to the broker. Every replica runs one, and
// for each topic they take turns under a lock.
type Relay struct {
	db     *postgres.DB
	sender Sender
	log    *slog.Logger
	wake   chan struct{}
	rounds int // how many may run at once

	deleted atomic.Int64 // since the last vacuum
}

// NewRelay returns a relay for up to this many topics at once. A round holds one of db's connections, and may need
// another for a moment. db's timeout is how long a frozen replica keeps its turn.
func NewRelay(db *postgres.DB, rounds int, sender Sender, log *slog.Logger) *Relay {
	return &Relay{db: db, sender: sender, log: log, wake: make(chan struct{}, 1), rounds: rounds}
}

// Wake says that there are rows, which the replica's poll repeats for as long as there are. It is a call
// and not a NOTIFY, which would make all commits queue for one lock, and does not pass through a pooler.
func (r *Relay) Wake() {
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

// Run relays until ctx ends, and then finishes the rounds that it has begun.
func (r *Relay) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	found := make(chan []string)
	running.Go(func() { r.findTopics(ctx, found) })

	s := schedule{slots: r.rounds, topics: map[string]*topicState{}}
	finished := make(chan outcome, r.rounds)
	for ctx.Err() == nil {
		for topic := s.next(); topic != nil; topic = s.next() {
			running.Go(func() { finished <- r.relay(ctx, topic) })
		}
		select {
		case topics := <-found:
			s.update(topics)
		case o := <-finished:
			s.finish(o)
		case <-ctx.Done():
		}
	}
}

// findTopics sends the topics that have rows, at the start and after each Wake.
func (r *Relay) findTopics(ctx context.Context, found chan<- []string) {
	for failures := 0; ctx.Err() == nil; {
		topics, err := r.topics(ctx)
		if err != nil && ctx.Err() == nil {
			r.log.Warn("cannot read the outbox", "error", err)
			failures++
			pause.Backoff(ctx, failures)
			continue
		}
		failures = 0
		select {
		case found <- topics:
		case <-ctx.Done():
		}
		pause.For(ctx, gather)
		select {
		case <-r.wake:
		case <-ctx.Done():
		}
	}
}

// topics steps through the index from one topic to the next.
func (r *Relay) topics(ctx context.Context) ([]string, error) {
	return postgres.Select(ctx, r.db, func(topic *string) []any { return []any{topic} }, `
		WITH RECURSIVE t (topic) AS (
			(SELECT topic FROM millrace_outbox ORDER BY topic LIMIT 1)
			UNION ALL
			SELECT (SELECT topic FROM millrace_outbox WHERE topic > t.topic ORDER BY topic LIMIT 1) FROM t WHERE topic IS NOT NULL)
		SELECT topic FROM t WHERE topic IS NOT NULL`)
}

// relay runs one round of a topic, and what follows from it.
func (r *Relay) relay(ctx context.Context, topic *topicState) outcome {
	sent, more, err := r.round(context.WithoutCancel(ctx), topic.name)
	if errors.Is(err, errNotMyTurn) { // and that round may have begun before our commit
		time.AfterFunc(gather, r.Wake)
	} else if err != nil && time.Since(topic.warned) > 5*time.Second {
		topic.warned = time.Now()
		r.log.Warn("outbox rows not sent, and kept", "topic", topic.name, "error", err)
	}
	if r.deleted.Add(int64(sent)) >= vacuumAfter {
		r.deleted.Store(0)
		_, _ = r.db.Pool().ExecContext(ctx, `VACUUM (SKIP_LOCKED) millrace_outbox`) // autovacuum will, if this could not
	}
	return outcome{topic, sent, more, err}
}
