package idempotency

import (
	"context"
	"database/sql"
	"fmt"
	"math"
	"time"
)

// pruneStep is how many rows one statement deletes, so that each is short.
const pruneStep = 2000

// Prune deletes markers and HTTP keys that are older than retention, and
// returns how many. A marker's age counts from its processing or its message's
// date, whichever is later. It stops if it finds another replica at the same work.
//
// A consumer's horizon is committed before the markers behind it are deleted,
// and Claim reads it after its insert. So a late copy of a message either still finds its
// marker, and is skipped, or finds that it is dated behind the horizon, and is ErrTooOld.
func Prune(ctx context.Context, db *sql.DB, retention time.Duration) (total int64, err error) {
	return PruneExcept(ctx, Transact(nil).orOn(db), retention, "false")
}

// PruneExcept is [Prune], but it keeps each marker for which an SQL condition on p.consumer and p.message_id is true.
func PruneExcept(ctx context.Context, transact Transact, retention time.Duration, condition string) (total int64, err error) {
	p := &pruning{transact: transact, keep: condition, from: math.MinInt64}
	err = transact(ctx, func(ctx context.Context, tx *sql.Tx) error {
		return tx.QueryRowContext(ctx, `SELECT now() - make_interval(secs => $1)`, retention.Seconds()).Scan(&p.cutoff)
	})
	if err == nil {
		err = p.markers(ctx)
	}
	for deleted := int64(pruneStep); err == nil && deleted == pruneStep; {
		deleted, err = p.delete(ctx, `
			DELETE FROM millrace_idempotency_keys
			WHERE key IN (SELECT key FROM millrace_idempotency_keys WHERE created_at < $1 ORDER BY created_at LIMIT `+fmt.Sprint(pruneStep)+`)`,
			p.cutoff)
	}
	if err != nil {
		err = fmt.Errorf("prune markers: %w", err)
	}
	return p.total, err
}

type pruning struct {
	transact Transact
	keep     string
	cutoff   time.Time

	total     int64
	otherTurn bool // Another replica is pruning.

	// The next page begins at this second, past the markers of just that second that were kept.
	from int64
	kept int
}

// oldMarkers are one consumer's, in one page.
type oldMarkers struct {
	ids    []string
	latest time.Time // of their dates
}

func (p *pruning) markers(ctx context.Context) error {
	for more := true; more && !p.otherTurn; {
		var page map[string]*oldMarkers
		err := p.transact(ctx, func(ctx context.Context, tx *sql.Tx) (err error) {
			page, more, err = p.nextPage(ctx, tx)
			return err
		})
		if err != nil {
			return err
		}
		for consumer, old := range page {
			if err := p.moveHorizon(ctx, consumer, old.latest); err != nil {
				return err
			}
			// A marker may have been given a later date since it was read.
			if _, err := p.delete(ctx, `
				DELETE FROM processed_messages WHERE message_id = ANY($2) AND consumer = $1
				AND NOT forever AND coalesce(occurred_at, processed_at) <= $3 AND processed_at < $4`,
				consumer, old.ids, old.latest, p.cutoff); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *pruning) moveHorizon(ctx context.Context, consumer string, to time.Time) error {
	return p.transact(ctx, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, `
			INSERT INTO millrace_prune_horizons AS h VALUES ($1, $2)
			ON CONFLICT (consumer) DO UPDATE SET horizon = excluded.horizon WHERE excluded.horizon > h.horizon`, consumer, to)
		return err
	})
}

// secondOf returns the expression of the index processed_messages_age.
func secondOf(time string) string {
	return `date_part('epoch', ` + time + ` - '2000-01-01 00:00Z')::bigint`
}

// nextPage reads the oldest markers, and only then asks which to keep. On Citus, the tables that say so are on another node.
func (p *pruning) nextPage(ctx context.Context, tx *sql.Tx) (page map[string]*oldMarkers, more bool, err error) {
	const age = `greatest(processed_at, occurred_at)`
	second := secondOf(age)
	rows, err := tx.QueryContext(ctx, `
		WITH p AS MATERIALIZED (
			SELECT consumer, message_id, coalesce(occurred_at, processed_at) AS date, `+second+` AS second FROM processed_messages
			WHERE NOT forever AND `+second+` BETWEEN $1 AND `+secondOf(`$2::timestamptz`)+` AND `+age+` < $2
			ORDER BY `+second+` OFFSET $3 LIMIT $4)
		SELECT consumer, message_id, date, second, coalesce(`+p.keep+`, false) FROM p ORDER BY second`, p.from, p.cutoff, p.kept, pruneStep)
	if err != nil {
		return nil, false, err
	}
	defer rows.Close()
	page = map[string]*oldMarkers{}
	n := 0
	for ; rows.Next(); n++ {
		var consumer, id string
		var date time.Time
		var second int64
		var keep bool
		if err := rows.Scan(&consumer, &id, &date, &second, &keep); err != nil {
			return nil, false, err
		}
		if second > p.from {
			p.from, p.kept = second, 0
		}
		if keep {
			p.kept++
			continue
		}
		if page[consumer] == nil {
			page[consumer] = &oldMarkers{latest: date}
		}
		old := page[consumer]
		old.ids = append(old.ids, id)
		if date.After(old.latest) {
			old.latest = date
		}
	}
	return page, n == pruneStep, rows.Err()
}

// delete runs a statement, unless another replica is in one.
func (p *pruning) delete(ctx context.Context, statement string, args ...any) (deleted int64, err error) {
	err = p.transact(ctx, func(ctx context.Context, tx *sql.Tx) error {
		const isBusy = `SELECT NOT pg_try_advisory_xact_lock(hashtextextended(current_schema() || ' pruning', 0))`
		if err := tx.QueryRowContext(ctx, isBusy).Scan(&p.otherTurn); err != nil || p.otherTurn {
			return err
		}
		result, err := tx.ExecContext(ctx, statement, args...)
		if err != nil {
			return err
		}
		deleted, err = result.RowsAffected()
		return err
	})
	if err != nil {
		return 0, err
	}
	p.total += deleted
	return deleted, nil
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
