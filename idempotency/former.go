package idempotency

import (
	"context"
	"database/sql"
	"errors"
)

// claimFormer reports false if an earlier version has applied the message. Otherwise
// it leaves a stand-in, so that a replica of that version will not apply it either.
//
// Several events may share a former id, which may be why it was given up. So a former marker
// counts only if its content matches, and only for one event: it then becomes a stand-in too.
func claimFormer(ctx context.Context, tx *sql.Tx, consumer string, former Marker) (fresh bool, err error) {
	// xmax is zero in a row that was inserted, and set in one that was updated.
	err = tx.QueryRowContext(ctx, `
		INSERT INTO processed_messages AS p (consumer, message_id, occurred_at, fingerprint, stand_in)
		VALUES ($1, $2, nullif($3, '')::timestamptz, $4, true)
		ON CONFLICT (message_id, consumer) DO UPDATE SET stand_in = true
		WHERE NOT p.stand_in AND p.fingerprint = excluded.fingerprint
		RETURNING xmax = 0`,
		consumer, StoredID(former.ID), former.date(), former.Fingerprint).Scan(&fresh)
	if errors.Is(err, sql.ErrNoRows) {
		return true, nil
	}
	return fresh, err
}
