// Package readmodel remembers the rebuilds of consumers, and keeps a rebuild and the replicas from writing at once.
//
// Whoever works for such a consumer knows the time of the last reset that it has seen. Each
// of its transactions begins with [Enter], which fails once there has been another.
package readmodel

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/event"
)

// ErrReset is the error of work that began before the read model was last emptied.
var ErrReset = errors.New("a rebuild has taken the consumer over")

// Behind ends a query for the consumers whose read model lacks part of its topic because of a rebuild.
const Behind = `FROM millrace_consumer_rebuilds WHERE (unfinished OR running_until > now())`

// IsHole is true, in SQL, of a dead letter or a waiting message that had been applied, and that a rebuild could not apply again.
// Two indexes have this very condition.
const IsHole = `strpos('&' || headers, '&` + event.Finished + `=') > 0`

// Holes selects a row for each of those that belong to the rebuild r.
const Holes = `
	SELECT FROM millrace_dead_letters WHERE consumer = r.consumer COLLATE "default" AND ` + IsHole + `
	UNION ALL SELECT FROM millrace_waiting_messages WHERE consumer = r.consumer AND ` + IsHole

// CaughtUp reports whether a consumer's read model lacks nothing because of a rebuild. It takes either of the consumer's names.
func CaughtUp(ctx context.Context, db postgres.Querier, consumer string) (caughtUp bool, err error) {
	err = postgres.QueryRow(ctx, db, `
		SELECT NOT EXISTS (
			SELECT FROM millrace_consumer_rebuilds r
			WHERE $1 IN (consumer, present_name) AND (unfinished OR running_until > now() OR EXISTS (`+Holes+`)))`, consumer).Scan(&caughtUp)
	return caughtUp, err
}

// Lock is the advisory lock of the consumer $1. Its transactions share it, and a reset takes it alone.
const Lock = `hashtextextended(current_schema() || ' read model ' || $1, 0)`

// State is a consumer's row. It is zero if there has been no rebuild.
type State struct {
	ResetAt    time.Time
	Unfinished bool
}

// Get reads a consumer's state.
func Get(ctx context.Context, db postgres.Querier, consumer string) (s State, err error) {
	err = postgres.QueryRow(ctx, db, `SELECT reset_at, unfinished FROM millrace_consumer_rebuilds WHERE consumer = $1`, consumer).
		Scan(&s.ResetAt, &s.Unfinished)
	if errors.Is(err, sql.ErrNoRows) {
		err = nil
	}
	return s, err
}

// Enter keeps any reset waiting until tx ends, and fails unless the last one was at resetAt.
// It deletes those of the markers that are from before then, and returns their ids.
func Enter(ctx context.Context, tx postgres.SQL, consumer string, resetAt time.Time, markerIDs ...string) (void []string, err error) {
	if _, err := tx.ExecContext(ctx, `SELECT pg_advisory_xact_lock_shared(`+Lock+`)`, consumer); err != nil {
		return nil, err
	}
	// This is a statement of its own, so that it sees a reset that the lock has waited for.
	var last sql.NullTime
	err = tx.QueryRowContext(ctx, `
		WITH void AS (
			DELETE FROM processed_messages WHERE message_id = ANY((SELECT $3::text[])::text[]) AND consumer = $1 AND processed_at < $2
			RETURNING message_id)
		SELECT (SELECT reset_at FROM millrace_consumer_rebuilds WHERE consumer = $1), ARRAY(TABLE void)`,
		consumer, resetAt, pq.StringArray(markerIDs)).Scan(&last, pq.Array(&void))
	if err == nil && !last.Time.Equal(resetAt) {
		err = ErrReset
	}
	return void, err
}
