package history

import (
	"context"
	"time"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/readmodel"
)

// reset empties a consumer's read model, and takes the consumer from the replicas. All of that commits, or none.
// What was waiting is parked, since the rebuild must come to it in its turn, and not before its key's earlier messages.
func (h *History) reset(ctx context.Context, c handlers.Consumer) (resetAt time.Time, err error) {
	err = h.svc.Runtime.Reset(ctx, c, func(tx postgres.SQL) (err error) {
		if resetAt, err = markReset(ctx, tx, c.Name, c.PresentName); err != nil {
			return err
		}
		if _, err := tx.ExecContext(ctx, `DELETE FROM millrace_waiting_keys WHERE consumer = $1`, c.Name); err != nil {
			return err
		}
		if _, err := operate.Park(ctx, tx, c.Name, "", "it was waiting when a rebuild began, which will come to it", ""); err != nil {
			return err
		}
		// The letters leave their keys' order, for the same reason.
		_, err = tx.ExecContext(ctx, `UPDATE millrace_dead_letters SET blocks = false WHERE consumer = $1 AND blocks`, c.Name)
		return err
	})
	return resetAt, err
}

// lease is how long a rebuild counts as running after its last sign of life.
const lease = `clock_timestamp() + interval '10 seconds'`

// markReset waits for the transactions that have entered, and begins a rebuild once tx commits.
// None of the markers that count from now on has been pruned, so the consumer's horizon goes.
func markReset(ctx context.Context, tx postgres.SQL, consumer, presentName string) (resetAt time.Time, err error) {
	if _, err := tx.ExecContext(ctx, `SELECT pg_advisory_xact_lock(`+readmodel.Lock+`)`, consumer); err != nil {
		return resetAt, err
	}
	err = tx.QueryRowContext(ctx, `
		WITH horizon AS (DELETE FROM millrace_prune_horizons WHERE consumer = $1)
		INSERT INTO millrace_consumer_rebuilds VALUES ($1, $2, clock_timestamp(), true, `+lease+`)
		ON CONFLICT (consumer) DO UPDATE
		SET present_name = $2, reset_at = excluded.reset_at, unfinished = true, running_until = excluded.running_until
		RETURNING reset_at`, consumer, presentName).Scan(&resetAt)
	return resetAt, err
}

// countHoles counts the messages that had been applied, and that wait or are parked since a rebuild.
func countHoles(ctx context.Context, db postgres.Querier, consumer string) (count int64, err error) {
	err = postgres.QueryRow(ctx, db, `SELECT count(*) FROM millrace_consumer_rebuilds r, LATERAL (`+readmodel.Holes+`) hole WHERE consumer = $1`, consumer).Scan(&count)
	return count, err
}

// renewRebuild says that the rebuild is still running.
func renewRebuild(ctx context.Context, db *postgres.DB, consumer string, resetAt time.Time) error {
	return update(ctx, db, consumer, resetAt, `running_until = `+lease)
}

// finishRebuild gives the consumer back to the replicas.
func finishRebuild(ctx context.Context, db *postgres.DB, consumer string, resetAt time.Time) error {
	return update(ctx, db, consumer, resetAt, `unfinished = false, running_until = `+lease)
}

// endRebuild says that the rebuild is no longer running, whether or not it has finished.
func endRebuild(ctx context.Context, db *postgres.DB, consumer string, resetAt time.Time) error {
	return update(ctx, db, consumer, resetAt, `running_until = '-infinity'`)
}

func update(ctx context.Context, db *postgres.DB, consumer string, resetAt time.Time, assignments string) error {
	result, err := db.ExecContext(ctx, `UPDATE millrace_consumer_rebuilds SET `+assignments+` WHERE consumer = $1 AND reset_at = $2`, consumer, resetAt)
	if err != nil {
		return err
	}
	if n, err := result.RowsAffected(); n > 0 || err != nil {
		return err
	}
	return readmodel.ErrReset
}
