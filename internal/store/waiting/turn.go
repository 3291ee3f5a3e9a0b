package waiting

import (
	"context"
	"crypto/rand"
	"database/sql"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/event"
)

// Turn is one replica's turn at a key.
type Turn struct{ Consumer, Key, Lease string }

// Claim takes a turn at up to limit keys that are due, or that wait for a version with one of these types.
// It takes none while the consumer is paused.
func Claim(ctx context.Context, db *postgres.DB, consumer string, types []string, limit int, lease time.Duration) ([]Turn, error) {
	tx, err := db.Begin(ctx)
	if err != nil {
		return nil, err
	}
	defer tx.Rollback()
	// The table goes from empty to large faster than its statistics, or a plan that is kept, can follow.
	if _, err := tx.ExecContext(ctx, `
		SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off; SET LOCAL jit = off`); err != nil {
		return nil, err
	}
	if err := Release(ctx, tx, consumer, types); err != nil {
		return nil, err
	}
	turns, err := postgres.Select(ctx, tx, func(t *Turn) []any { return []any{&t.Consumer, &t.Key, &t.Lease} }, `
		UPDATE millrace_waiting_keys SET lease = $3, due_at = now() + make_interval(secs => $4)
		WHERE ctid = ANY(ARRAY(
			SELECT ctid FROM millrace_waiting_keys
			WHERE consumer = $1 AND held_by IS NULL AND due_at <= now()
			  AND NOT EXISTS (SELECT FROM millrace_paused_consumers WHERE consumer = $1)
			ORDER BY due_at LIMIT $2 FOR UPDATE SKIP LOCKED))
		RETURNING consumer, key, lease`, consumer, limit, rand.Text(), lease.Seconds())
	if err != nil {
		return nil, err
	}
	return turns, tx.Commit()
}

// OfKey selects a key's messages. With key = $2, the index on id alone would give their order too.
const OfKey = `FROM millrace_waiting_messages WHERE consumer = $1 AND key BETWEEN $2 AND $2 ORDER BY key, id`

// Renew extends the lease.
func (t Turn) Renew(ctx context.Context, db *postgres.DB, lease time.Duration) error {
	_, err := db.ExecContext(ctx, `
		UPDATE millrace_waiting_keys SET due_at = now() + make_interval(secs => $4) WHERE consumer = $1 AND key = $2 AND lease = $3`,
		t.Consumer, t.Key, t.Lease, lease.Seconds())
	return err
}

// Stored is a waiting message, with what its earlier tries have spent.
type Stored struct {
	ID         int64
	Attempts   int
	FailingFor time.Duration
	StoredFor  time.Duration
	Horizon    sql.NullTime // of pruning, when it was stored; not valid if it had a marker then
	*message.Message
}

// Page returns the key's first messages: up to 500, and about 256 KiB. It returns none
// if the turn has been taken over, or if a dead letter has come to hold the key.
func (t Turn) Page(ctx context.Context, db *postgres.DB) ([]Stored, error) {
	type row struct {
		Stored
		headers string
		body    []byte
	}
	rows, err := postgres.Select(ctx, db, func(r *row) []any {
		return []any{&r.ID, &r.Attempts, &r.FailingFor, &r.StoredFor, &r.Horizon, &r.headers, &r.body}
	}, `
		SELECT id, attempts, coalesce(extract(epoch FROM now() - failing_since) * 1e9, 0)::bigint,
		       (extract(epoch FROM now() - stored_at) * 1e9)::bigint, horizon, headers, body
		FROM millrace_turn_page($1, $2, $3)`, t.Consumer, t.Key, t.Lease)
	page := make([]Stored, len(rows))
	for i, r := range rows {
		page[i] = r.Stored
		page[i].Message = event.Unpack(r.headers, r.body)
	}
	return page, err
}

// Finish ends the turn. It deletes the messages that are done, and the key with the last of them.
// The message with the id next, if there is one, waits as w says.
func (t Turn) Finish(ctx context.Context, db *postgres.DB, done []int64, next int64, w Wait) error {
	_, err := db.ExecContext(ctx, `SELECT millrace_finish_turn($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)`,
		t.Consumer, t.Key, t.Lease, done, next, w.Attempts, w.FailingFor.Seconds(), w.Delay.Seconds(), text(w.Cause), w.Outage, w.Needs)
	return err
}
