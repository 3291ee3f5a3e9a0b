// Package due has a replica's one poll: what must be done that no commit of its own has announced.
package due

import (
	"context"
	"database/sql"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
)

// Interval is the time between two polls. It bounds how late a timer is, and is most of what an idle replica asks of the database.
const Interval = 300 * time.Millisecond

// Work is what a poll has found.
type Work struct {
	Timers    bool // Some are due.
	Outbox    bool // It has rows, such as those of a replica that has died, or of an owner's own transaction.
	Consumers map[string]Condition
}

// Condition is what a replica must notice about a consumer while no message comes.
type Condition struct {
	Paused     bool
	KeysDue    bool      // Some key is due, or waits for a version that may be this one.
	ResetAt    time.Time // of its read model
	Rebuilding bool
}

// Ask is one statement.
func Ask(ctx context.Context, db *postgres.DB, consumers []string) (Work, error) {
	type row struct {
		Condition
		consumer string
		resetAt  sql.NullTime
	}
	work := Work{Consumers: map[string]Condition{}}
	// With min, each is read from the start of an index, whatever the statistics say. The empty name gives a row even with no consumer.
	rows, err := postgres.Select(ctx, db, func(r *row) []any {
		return []any{&work.Timers, &work.Outbox, &r.consumer, &r.Paused, &r.KeysDue, &r.resetAt, &r.Rebuilding}
	}, `
		SELECT (SELECT min(due_at) FROM millrace_timers) <= now() IS TRUE,
		       (SELECT min(topic) FROM millrace_outbox) IS NOT NULL,
		       name, name IN (SELECT consumer FROM millrace_paused_consumers),
		       (SELECT min(due_at) FROM millrace_waiting_keys WHERE consumer = name AND held_by IS NULL) <= now() IS TRUE
		           OR (SELECT min(needs) FROM millrace_waiting_keys WHERE consumer = name) IS NOT NULL,
		       reset_at, unfinished IS TRUE
		FROM unnest((SELECT $1::text[])) AS asked (name) LEFT JOIN millrace_consumer_rebuilds ON consumer = name`,
		append(pq.StringArray{""}, consumers...))
	for _, r := range rows {
		r.ResetAt = r.resetAt.Time
		work.Consumers[r.consumer] = r.Condition
	}
	return work, err
}
