// Package calls remembers the calls to providers whose outcome has not been recorded.
package calls

import (
	"context"
	"time"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
)

// Begin notes a call for the message with this marker. It returns the time since the
// first such call, which is zero if this is the first. With afresh, it counts as the first.
func Begin(ctx context.Context, db *postgres.DB, consumer, markerID string, afresh bool) (sinceFirst time.Duration, err error) {
	err = db.QueryRowContext(ctx, `
		INSERT INTO millrace_provider_calls AS c (consumer, message_id) VALUES ($1, $2)
		ON CONFLICT (message_id, consumer) DO UPDATE
		SET first_at = CASE WHEN $3 THEN now() ELSE c.first_at END, repeated = NOT $3
		RETURNING (extract(epoch FROM now() - first_at) * 1e9)::bigint`,
		consumer, idempotency.StoredID(markerID), afresh).Scan(&sinceFirst)
	return sinceFirst, err
}

// Withdraw forgets a message's first call, which has had no effect. It does nothing if a copy has made another meanwhile.
func Withdraw(ctx context.Context, db *postgres.DB, consumer, markerID string) error {
	_, err := db.ExecContext(ctx, `DELETE FROM millrace_provider_calls WHERE consumer = $1 AND message_id = $2 AND NOT repeated`,
		consumer, idempotency.StoredID(markerID))
	return err
}

// End forgets a message's calls.
func End(ctx context.Context, db postgres.Execer, consumer, markerID string) error {
	_, err := db.ExecContext(ctx, `DELETE FROM millrace_provider_calls WHERE consumer = $1 AND message_id = $2`,
		consumer, idempotency.StoredID(markerID))
	return err
}
