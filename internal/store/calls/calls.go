// Package calls remembers the calls to providers whose outcome has not been recorded.
package calls

import (
	"context"
	"time"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
)

const ofMessage = `consumer = $1 AND message_id = $2`

// Begin notes a call in place of the marker that tx has claimed for its message. It returns the time
// since the first such call, which is zero if this is the first. With afresh, it counts as the first.
func Begin(ctx context.Context, tx postgres.SQL, consumer, markerID string, afresh bool) (sinceFirst time.Duration, err error) {
	if _, err := tx.ExecContext(ctx, `DELETE FROM processed_messages WHERE `+ofMessage, consumer, idempotency.StoredID(markerID)); err != nil {
		return 0, err
	}
	err = tx.QueryRowContext(ctx, `
		INSERT INTO millrace_provider_calls AS c (consumer, message_id) VALUES ($1, $2)
		ON CONFLICT (message_id, consumer) DO UPDATE
		SET first_at = CASE WHEN $3 THEN now() ELSE c.first_at END, repeated = NOT $3
		RETURNING (extract(epoch FROM now() - first_at) * 1e9)::bigint`,
		consumer, idempotency.StoredID(markerID), afresh).Scan(&sinceFirst)
	return sinceFirst, err
}

// Withdraw forgets a message's first call, which has had no effect. It does nothing if a copy has made another meanwhile.
func Withdraw(ctx context.Context, db *postgres.DB, consumer, markerID string) error {
	_, err := db.ExecContext(ctx, `DELETE FROM millrace_provider_calls WHERE `+ofMessage+` AND NOT repeated`, consumer, idempotency.StoredID(markerID))
	return err
}

// End forgets a message's calls.
func End(ctx context.Context, db postgres.Execer, consumer, markerID string) error {
	_, err := db.ExecContext(ctx, `DELETE FROM millrace_provider_calls WHERE `+ofMessage, consumer, idempotency.StoredID(markerID))
	return err
}

// InDoubt reports whether a call for a message may have taken effect, or is under way.
func InDoubt(ctx context.Context, tx postgres.Querier, consumer, markerID string) (inDoubt bool, err error) {
	err = postgres.QueryRow(ctx, tx, `SELECT count(*) > 0 FROM millrace_provider_calls WHERE `+ofMessage,
		consumer, idempotency.StoredID(markerID)).Scan(&inDoubt)
	return inDoubt, err
}

// SetOutcome says in the marker that tx has claimed what has happened in place of the message's handler.
func SetOutcome(ctx context.Context, tx postgres.Execer, consumer, markerID, outcome string) error {
	_, err := tx.ExecContext(ctx, `UPDATE processed_messages SET outcome = $3 WHERE `+ofMessage, consumer, idempotency.StoredID(markerID), outcome)
	return err
}
