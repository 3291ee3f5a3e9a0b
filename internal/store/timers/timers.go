// Package timers keeps events until they are due, and then moves them to the outbox.
package timers

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/event"
)

// These are in the metadata of an emitted message that sets a timer. One that cancels a timer has only the name.
const (
	nameKey = event.Timer
	dueKey  = event.TimerDue
)

// Set makes msg the event of the named timer.
func Set(msg *message.Message, name string, due time.Time) {
	msg.Metadata[nameKey] = name
	msg.Metadata[dueKey] = due.UTC().Format(time.RFC3339Nano)
}

// Cancellation returns a message that withdraws the named timer.
func Cancellation(name string) *message.Message {
	return &message.Message{Metadata: message.Metadata{nameKey: name}}
}

// Is reports whether an emitted message sets or cancels a timer.
func Is(msg *message.Message) bool { return msg.Metadata[nameKey] != "" }

// Save sets and cancels timers. The last message for each name decides.
func Save(ctx context.Context, tx postgres.Execer, msgs []*message.Message) error {
	last := map[string]*message.Message{}
	for _, msg := range msgs {
		last[msg.Metadata[nameKey]] = msg
	}
	for _, name := range slices.Sorted(maps.Keys(last)) { // In this order two transactions cannot deadlock.
		if err := save(ctx, tx, name, last[name].Copy()); err != nil {
			return fmt.Errorf("write a timer: %w", err)
		}
	}
	return nil
}

func save(ctx context.Context, tx postgres.Execer, name string, msg *message.Message) error {
	due := msg.Metadata[dueKey]
	if due == "" {
		_, err := tx.ExecContext(ctx, `DELETE FROM millrace_timers WHERE name = $1`, name)
		return err
	}
	delete(msg.Metadata, nameKey)
	delete(msg.Metadata, dueKey)
	_, err := tx.ExecContext(ctx, `
		INSERT INTO millrace_timers (name, due_at, topic, headers, payload) VALUES ($1, $2, $3, $4, $5)
		ON CONFLICT (name) DO UPDATE
		SET due_at = excluded.due_at, topic = excluded.topic, headers = excluded.headers, payload = excluded.payload`,
		name, due, msg.Metadata[event.Topic], event.PackHeaders(msg), append([]byte{}, msg.Payload...))
	return err
}

const (
	step = 1000
	poll = 200 * time.Millisecond
)

// Fired is a timer that has become an event.
type Fired struct{ Name, Topic, headers string }

// EventID returns the id of its event.
func (f Fired) EventID() string { return event.Unpack(f.headers, nil).UUID }

// Fire moves some due timers to the outbox, the earliest first. It is one statement,
// so a timer is in exactly one of the two tables. A timer that is being moved or cancelled is left for later.
func Fire(ctx context.Context, db *postgres.DB) ([]Fired, error) {
	return postgres.Select(ctx, db, func(f *Fired) []any { return []any{&f.Name, &f.Topic, &f.headers} }, `
		WITH due AS (
			DELETE FROM millrace_timers WHERE ctid = ANY(ARRAY(
				SELECT ctid FROM millrace_timers
				WHERE due_at <= now() AND (SELECT pg_try_advisory_xact_lock(hashtextextended(current_schema() || ' timers', 0)))
				ORDER BY due_at LIMIT $1 FOR UPDATE SKIP LOCKED))
			RETURNING *),
		sent AS (INSERT INTO millrace_outbox (topic, headers, payload) SELECT topic, headers, payload FROM due ORDER BY due_at, name)
		SELECT name, topic, headers FROM due`, step)
}

// Run fires timers until ctx ends, and calls fired after each step that had any.
func Run(ctx context.Context, db *postgres.DB, log *slog.Logger, fired func([]Fired)) {
	for failures := 0; ctx.Err() == nil; {
		due, err := Fire(ctx, db)
		if err != nil && ctx.Err() == nil {
			log.Warn("cannot fire timers, will try again", "error", err)
			failures++
			pause.Backoff(ctx, failures)
			continue
		}
		failures = 0
		if len(due) > 0 {
			fired(due)
		}
		if len(due) < step {
			pause.For(ctx, poll)
		}
	}
}
