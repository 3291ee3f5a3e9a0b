package idempotency

import (
	"context"
	"database/sql"
)

// claimFormer reports false if the message was applied under its former id.
//
// A marker that was made under the present format is another event's, since this message would have got its
// present id. And several events may share a former id, which may be why the format was changed. So a
// former marker counts only if its content matches, and only for one event, which takes it over.
//
// It reads the horizon again, since pruning may have taken the former marker after the insert.
func claimFormer(ctx context.Context, tx *sql.Tx, consumer string, m Marker) (fresh bool, horizon sql.NullTime, err error) {
	result, err := tx.ExecContext(ctx, `
		UPDATE processed_messages SET format = $4
		WHERE consumer = $1 AND message_id = $2 AND fingerprint = $3 AND format IS DISTINCT FROM $4`,
		consumer, StoredID(m.Former.ID), m.Former.Fingerprint, m.Format)
	if err != nil {
		return false, horizon, err
	}
	taken, err := result.RowsAffected()
	if err == nil {
		err = tx.QueryRowContext(ctx, `SELECT millrace_prune_horizon($1)`, consumer).Scan(&horizon)
	}
	return taken == 0, horizon, err
}
