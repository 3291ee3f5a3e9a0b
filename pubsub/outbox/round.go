package outbox

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
)

const roundBytes = 8 << 20

var errNotMyTurn = errors.New("another replica is relaying this topic")

type row struct {
	id      int64
	headers string
	payload []byte
}

// round sends a topic's first rows and deletes those that the broker confirmed.
// It always starts from the lowest id: a cursor would skip a row that commits late.
func (r *Relay) round(ctx context.Context, topic string) (sent int, more bool, err error) {
	tx, err := r.db.Begin(ctx)
	if err != nil {
		return 0, false, err
	}
	defer tx.Rollback()

	// The commit need not wait for the disk: a lost delete only sends a row again.
	// And the plans, made while the table was empty, must use the index when it is not.
	var myTurn, hasStandby bool
	if err := tx.QueryRowContext(ctx, `
		SELECT pg_try_advisory_xact_lock(hashtextextended(current_schema() || ' relay ' || $1, 0)),
		       current_setting('synchronous_standby_names') <> ''
		FROM set_config('synchronous_commit', 'off', true) a, set_config('enable_seqscan', 'off', true) b,
		     set_config('enable_bitmapscan', 'off', true) c`, topic).Scan(&myTurn, &hasStandby); err != nil {
		return 0, false, err
	} else if !myTurn {
		return 0, false, errNotMyTurn
	}
	rows, err := postgres.Select(ctx, tx, func(r *row) []any { return []any{&r.id, &r.headers, &r.payload} }, `
		SELECT id, headers, payload FROM (
			SELECT id, headers, payload, sum(length(payload)) OVER (ORDER BY id) - length(payload) AS bytes_before
			FROM (SELECT id, headers, payload FROM millrace_outbox WHERE topic = $1 ORDER BY id LIMIT $2) first) page
		WHERE bytes_before < $3 ORDER BY id`, topic, backend.MaxSend, roundBytes)
	if err != nil || len(rows) == 0 {
		return 0, false, err
	}

	if hasStandby {
		if err := r.awaitStandby(ctx, topic, rows[0].id); err != nil {
			return 0, false, err
		}
	}
	if err := r.db.AwaitCommits(ctx); err != nil { // On Citus, a row can be seen before those that it is about.
		return 0, false, err
	}

	s := r.send(ctx, topic, rows)
	// This reads one range of the index. With = ANY, the kept plan would compare each row with each id.
	if _, err := tx.ExecContext(ctx, `
		DELETE FROM millrace_outbox WHERE topic = $1 AND id BETWEEN $3 AND $4 AND id IN (SELECT unnest($2::bigint[])) IS TRUE`,
		topic, s.confirmed, rows[0].id, rows[len(rows)-1].id); err != nil {
		return 0, false, err
	}
	for cause, ids := range s.failed {
		if _, err := tx.ExecContext(ctx,
			`UPDATE millrace_outbox SET last_error = $3 WHERE topic = $1 AND id = ANY($2) AND last_error IS DISTINCT FROM $3`,
			topic, ids, strings.ToValidUTF8(cause, "?")); err != nil {
			return 0, false, err
		}
	}
	size := 0
	for _, row := range rows {
		size += len(row.payload)
	}
	more = len(s.confirmed) < len(rows) || len(rows) == backend.MaxSend || size >= roundBytes
	return len(s.confirmed), more, cmp.Or(tx.Commit(), s.err)
}

// awaitStandby returns once the standby has every row that this round has read. A row can
// be seen before that, such as after a restart of the primary, and a failover would then
// undo work whose event is already out. Locking a row is a write, so its commit waits.
func (r *Relay) awaitStandby(ctx context.Context, topic string, id int64) error {
	_, err := r.db.ExecContext(ctx, `SELECT FROM millrace_outbox WHERE topic = $1 AND id = $2 FOR KEY SHARE`, topic, id)
	return err
}
