package idempotency

import (
	"context"
	"database/sql"
	"fmt"
	"time"
)

// Each step is one short statement over 2,000 rows. It does nothing while
// another replica is in a step of its own. The planner makes no guess about a
// condition inside coalesce, and so keeps to the index.
const (
	myTurn = `(SELECT pg_try_advisory_xact_lock(hashtextextended(current_schema() || ' pruning', 0)))`
	cutoff = `now() - make_interval(secs => $1)`
	oldest = `FROM processed_messages p WHERE ` + myTurn + ` AND NOT forever
		AND greatest(processed_at, occurred_at) < ` + cutoff + ` AND NOT coalesce(%s, false)
		ORDER BY greatest(processed_at, occurred_at) LIMIT 2000`

	raiseHorizons = `
		INSERT INTO prune_horizons AS h
		SELECT consumer, max(date)
			FROM (SELECT consumer, coalesce(occurred_at, processed_at) AS date ` + oldest + `) old GROUP BY consumer
		ON CONFLICT (consumer) DO UPDATE SET horizon = excluded.horizon WHERE excluded.horizon > h.horizon`
	deleteMarkers = `
		DELETE FROM processed_messages m WHERE ctid = ANY(ARRAY(SELECT ctid ` + oldest + ` FOR UPDATE SKIP LOCKED))
		AND coalesce(occurred_at, processed_at) <= (SELECT horizon FROM prune_horizons WHERE consumer = m.consumer)`
	deleteKeys = `
		DELETE FROM idempotency_keys WHERE ctid = ANY(ARRAY(
			SELECT ctid FROM idempotency_keys WHERE ` + myTurn + ` AND created_at < ` + cutoff + `
				ORDER BY created_at LIMIT 2000))`
)

// Prune deletes markers and HTTP keys that are older than retention, and
// returns how many. A marker's age counts from its processing or its message's
// date, whichever is later.
//
// A consumer's horizon is committed before the markers behind it are deleted,
// and Claim reads it after its insert. So a late copy of a message either still finds its
// marker, and is skipped, or finds that it is dated behind the horizon, and is ErrTooOld.
func Prune(ctx context.Context, db *sql.DB, retention time.Duration) (total int64, err error) {
	return PruneExcept(ctx, db, retention, "false")
}

// PruneExcept is [Prune], but it keeps each row p of processed_messages for which an SQL condition is true.
func PruneExcept(ctx context.Context, db *sql.DB, retention time.Duration, condition string) (total int64, err error) {
	steps := []string{fmt.Sprintf(raiseHorizons, condition), fmt.Sprintf(deleteMarkers, condition), deleteKeys}
	for {
		before := total
		for i, step := range steps {
			result, err := db.ExecContext(ctx, step, retention.Seconds())
			if err != nil {
				return total, fmt.Errorf("prune markers: %w", err)
			}
			if n, _ := result.RowsAffected(); i > 0 {
				total += n
			}
		}
		if total == before {
			return total, nil
		}
	}
}

// checkHorizon fails if a message that looks new may be a copy of a pruned one.
func checkHorizon(horizon sql.NullTime, markers []Marker, fresh []bool) error {
	for i, m := range markers {
		checked := horizon.Valid && fresh[i] && !m.Forever && !m.Force && !m.OccurredAt.IsZero()
		if checked && !m.OccurredAt.Truncate(time.Microsecond).After(horizon.Time) {
			return fmt.Errorf("%w (dated %s, pruned up to %s)", ErrTooOld, m.date(), horizon.Time.UTC().Format(time.RFC3339Nano))
		}
	}
	return nil
}
