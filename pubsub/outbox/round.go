package outbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/lib/pq"

	"example.com/millrace/postgres"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

const (
	roundBytes = 8 << 20
	// No wave starts later than this into a round, so the turn is short.
	roundTime = time.Second
)

var errNotMyTurn = errors.New("another replica is relaying this topic")

type row struct {
	id      int64
	headers string
	payload []byte
}

// round sends a topic's first rows and deletes those that the broker confirmed.
// It always starts from the lowest id: a cursor would skip a row that commits late.
func (r *Relay) round(ctx context.Context, topic string) (sent int, more bool, err error) {
	tx, err := r.db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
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
			FROM (SELECT id, headers, payload FROM outbox WHERE topic = $1 ORDER BY id LIMIT $2) first) page
		WHERE bytes_before < $3 ORDER BY id`, topic, backend.MaxSend, roundBytes)
	if err != nil || len(rows) == 0 {
		return 0, false, err
	}

	if hasStandby {
		if err := r.awaitStandby(ctx, topic, rows[0].id); err != nil {
			return 0, false, err
		}
	}

	confirmed, failed, sendErr := r.sendInWaves(ctx, topic, rows)
	if _, err := tx.ExecContext(ctx, `DELETE FROM outbox WHERE topic = $1 AND id = ANY($2)`, topic, confirmed); err != nil {
		return 0, false, err
	}
	for cause, ids := range failed {
		if _, err := tx.ExecContext(ctx, `UPDATE outbox SET last_error = $3 WHERE topic = $1 AND id = ANY($2) AND last_error IS DISTINCT FROM $3`,
			topic, ids, strings.ToValidUTF8(cause, "?")); err != nil {
			return 0, false, err
		}
	}
	size := 0
	for _, row := range rows {
		size += len(row.payload)
	}
	more = len(confirmed) < len(rows) || len(rows) == backend.MaxSend || size >= roundBytes
	return len(confirmed), more, cmp.Or(tx.Commit(), sendErr)
}

// awaitStandby returns once the standby has every row that this round has read. A row can
// be seen before that, such as after a restart of the primary, and a failover would then
// undo work whose event is already out. Locking a row is a write, so its commit waits.
func (r *Relay) awaitStandby(ctx context.Context, topic string, id int64) error {
	_, err := r.db.ExecContext(ctx, `SELECT FROM outbox WHERE topic = $1 AND id = $2 FOR KEY SHARE`, topic, id)
	return err
}

// sendInWaves sends every key's first row, then every key's second, and so on.
// A key whose row fails is left out from there on, so nothing overtakes that row.
func (r *Relay) sendInWaves(ctx context.Context, topic string, rows []row) (confirmed pq.Int64Array, failed map[string]pq.Int64Array, firstErr error) {
	type pending struct {
		id  int64
		msg *message.Message
	}
	var waves [][]pending
	depth := map[string]int{}
	for _, row := range rows {
		msg := event.Unpack(row.headers, row.payload)
		key := msg.Metadata[event.Key]
		n := depth[key]
		if key != "" {
			depth[key]++
		}
		if n == len(waves) {
			waves = append(waves, nil)
		}
		waves[n] = append(waves[n], pending{row.id, msg})
	}

	failed = map[string]pq.Int64Array{}
	blocked := map[string]bool{}
	started := time.Now()
	for _, wave := range waves {
		var ids []int64
		var msgs []*message.Message
		for _, p := range wave {
			if !blocked[p.msg.Metadata[event.Key]] {
				ids, msgs = append(ids, p.id), append(msgs, p.msg)
			}
		}
		if len(msgs) == 0 || time.Since(started) > roundTime {
			break
		}
		for i, err := range r.sender.Send(ctx, topic, msgs) {
			if err == nil {
				confirmed = append(confirmed, ids[i])
				continue
			}
			blocked[msgs[i].Metadata[event.Key]] = true
			failed[err.Error()] = append(failed[err.Error()], ids[i])
			firstErr = cmp.Or(firstErr, err)
		}
	}
	return confirmed, failed, firstErr
}
