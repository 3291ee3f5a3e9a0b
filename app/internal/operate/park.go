package operate

import (
	"context"

	"example.com/millrace/internal/postgres"
)

// Park makes dead letters of a waiting key's messages, or of all for "".
func Park(ctx context.Context, tx postgres.SQL, consumer, key, why, cause string) (parked int64, err error) {
	err = tx.QueryRowContext(ctx, `
		WITH gone AS (DELETE FROM millrace_waiting_messages WHERE consumer = $1 AND (key = $2 OR $2 = '') RETURNING *),
		parked AS (
			INSERT INTO millrace_dead_letters (consumer, message_id, digest, headers, body, reason, attempts, names, key, blocks)
			SELECT consumer, event_id, digest, headers, body,
			       $3 || CASE WHEN failing_since IS NULL OR $4 = '' THEN '' ELSE ': ' || $4 END, attempts,
			       array_remove(ARRAY[key, business_key, substring('&' || headers FROM '&correlation_id=([^&]+)')], NULL), key, true
			FROM gone WHERE NOT EXISTS (SELECT FROM millrace_discarded_letters WHERE consumer = $1 AND digest = gone.digest)
			ORDER BY id
			ON CONFLICT DO NOTHING)
		SELECT count(*) FROM gone`, consumer, key, why, cause).Scan(&parked)
	return parked, err
}
