// Package timers keeps events until they are due, and then moves them to the outbox.
package timers

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/lib/pq"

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

// maxBytes bounds the payloads in one statement.
const maxBytes = 4 << 20

// Save sets and cancels timers. The last message for each name decides.
func Save(ctx context.Context, tx postgres.Execer, msgs []*message.Message) error {
	last := map[string]*message.Message{}
	for _, msg := range msgs {
		last[msg.Metadata[nameKey]] = msg
	}
	names := slices.Sorted(maps.Keys(last)) // In this order two transactions cannot deadlock.
	for len(names) > 0 {
		cancels := last[names[0]].Metadata[dueKey] == ""
		n := 0 // Neighbours of one kind go in one statement.
		for size := 0; n < min(len(names), Step) && size < maxBytes && (last[names[n]].Metadata[dueKey] == "") == cancels; n++ {
			size += len(last[names[n]].Payload)
		}
		var err error
		if cancels {
			_, err = tx.ExecContext(ctx, `DELETE FROM millrace_timers WHERE name = ANY($1)`, pq.StringArray(names[:n]))
		} else {
			err = set(ctx, tx, names[:n], last)
		}
		if err != nil {
			return fmt.Errorf("write a timer: %w", err)
		}
		names = names[n:]
	}
	return nil
}

func set(ctx context.Context, tx postgres.Execer, names pq.StringArray, byName map[string]*message.Message) error {
	var dues, topics, headers pq.StringArray
	var payloads pq.ByteaArray
	for _, name := range names {
		msg := byName[name].Copy()
		dues = append(dues, msg.Metadata[dueKey])
		topics = append(topics, msg.Metadata[event.Topic])
		delete(msg.Metadata, nameKey)
		delete(msg.Metadata, dueKey)
		headers = append(headers, event.PackHeaders(msg))
		payloads = append(payloads, msg.Payload)
	}
	_, err := tx.ExecContext(ctx, `
		INSERT INTO millrace_timers (name, due_at, topic, headers, payload)
		SELECT * FROM unnest($1::text[], $2::timestamptz[], $3::text[], $4::text[], $5::bytea[])
		ON CONFLICT (name) DO UPDATE
		SET due_at = excluded.due_at, topic = excluded.topic, headers = excluded.headers, payload = excluded.payload`,
		names, dues, topics, headers, payloads)
	return err
}

// Step is the most timers in one statement.
const Step = 1000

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
		SELECT name, topic, headers FROM due`, Step)
}
