package idempotency

import (
	"cmp"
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
	return Pruning{Transact: Transact(nil).orOn(db), Retention: retention, Keep: "false"}.Run(ctx)
}

// Pruning is [Prune] with exceptions.
type Pruning struct {
	Transact  Transact
	Retention time.Duration

	// RetentionOf has the consumers whose markers are kept for another time. Zero keeps them all.
	RetentionOf map[string]time.Duration

	// Keep is an SQL condition on p.consumer and p.message_id. A marker stays while it is true.
	Keep string
}

// Run returns how many rows it has deleted.
func (config Pruning) Run(ctx context.Context) (total int64, err error) {
	p := &pruning{Pruning: config}
	for consumer := ""; err == nil && !p.otherTurn; {
		if consumer, err = p.consumerAfter(ctx, consumer); consumer == "" {
			break
		}
		retention, isOwn := p.RetentionOf[consumer]
		if !isOwn || retention > 0 {
			err = p.markers(ctx, consumer, p.now.Add(-cmp.Or(retention, p.Retention)))
		}
	}
	for deleted := int64(pruneStep); err == nil && deleted == pruneStep; {
		deleted, err = p.delete(ctx, `
			DELETE FROM millrace_idempotency_keys
			WHERE key IN (SELECT key FROM millrace_idempotency_keys WHERE created_at < $1 ORDER BY created_at LIMIT `+fmt.Sprint(pruneStep)+`)`,
			p.now.Add(-p.Retention))
	}
	if err != nil {
		err = fmt.Errorf("prune markers: %w", err)
	}
	return p.total, err
}

type pruning struct {
	Pruning
	now       time.Time // by the database's clock
	total     int64
	otherTurn bool // Another replica is pruning.
}

// consumerInIndex is the first column of the index processed_messages_age, and secondOf gives the other.
const consumerInIndex = `(consumer || '')`

func secondOf(time string) string {
	return `date_part('epoch', ` + time + ` - '2000-01-01 00:00Z')::bigint`
}

// consumerAfter returns the next consumer that has markers which can be pruned, or "".
func (p *pruning) consumerAfter(ctx context.Context, last string) (next string, err error) {
	err = p.Transact(ctx, func(ctx context.Context, tx *sql.Tx) error {
		return tx.QueryRowContext(ctx, `SELECT now(), coalesce((
			SELECT `+consumerInIndex+` FROM processed_messages WHERE NOT forever AND `+consumerInIndex+` > $1 ORDER BY 1 LIMIT 1), '')`,
			last).Scan(&p.now, &next)
	})
	return next, err
}

// page is some of a consumer's oldest markers.
type page struct {
	ids    []string  // of those that may go
	latest time.Time // of their dates
	isFull bool

	// The next page begins at this second, past the markers of just that second that were kept.
	from int64
	kept int
}

func (p *pruning) markers(ctx context.Context, consumer string, cutoff time.Time) error {
	for last := (page{from: math.MinInt64, isFull: true}); last.isFull && !p.otherTurn; {
		var old page
		err := p.Transact(ctx, func(ctx context.Context, tx *sql.Tx) (err error) {
			old, err = p.pageAfter(ctx, tx, consumer, cutoff, last)
			return err
		})
		if err != nil {
			return err
		}
		if last = old; len(old.ids) == 0 {
			continue
		}
		if err := p.moveHorizon(ctx, consumer, old.latest); err != nil {
			return err
		}
		// A marker may have been given a later date since it was read.
		if _, err := p.delete(ctx, `
			DELETE FROM processed_messages WHERE message_id = ANY($2) AND consumer = $1
			AND NOT forever AND coalesce(occurred_at, processed_at) <= $3 AND processed_at < $4`,
			consumer, old.ids, old.latest, cutoff); err != nil {
			return err
		}
	}
	return nil
}

func (p *pruning) moveHorizon(ctx context.Context, consumer string, to time.Time) error {
	return p.Transact(ctx, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, `
			INSERT INTO millrace_prune_horizons AS h VALUES ($1, $2)
			ON CONFLICT (consumer) DO UPDATE SET horizon = excluded.horizon WHERE excluded.horizon > h.horizon`, consumer, to)
		return err
	})
}

// pageAfter reads the oldest markers, and only then asks which to keep. On Citus, the tables that say so are on another node.
func (p *pruning) pageAfter(ctx context.Context, tx *sql.Tx, consumer string, cutoff time.Time, last page) (page, error) {
	const age = `greatest(processed_at, occurred_at)`
	second := secondOf(age)
	rows, err := tx.QueryContext(ctx, `
		WITH p AS MATERIALIZED (
			SELECT consumer, message_id, coalesce(occurred_at, processed_at) AS date, `+second+` AS second FROM processed_messages
			WHERE NOT forever AND `+consumerInIndex+` = $5 AND `+second+` BETWEEN $1 AND `+secondOf(`$2::timestamptz`)+` AND `+age+` < $2
			ORDER BY `+second+` OFFSET $3 LIMIT $4)
		SELECT message_id, date, second, coalesce(`+p.Keep+`, false) FROM p ORDER BY second`, last.from, cutoff, last.kept, pruneStep, consumer)
	if err != nil {
		return page{}, err
	}
	defer rows.Close()
	next := page{from: last.from, kept: last.kept}
	for n := 1; rows.Next(); n++ {
		var id string
		var date time.Time
		var second int64
		var keep bool
		if err := rows.Scan(&id, &date, &second, &keep); err != nil {
			return page{}, err
		}
		if next.isFull = n == pruneStep; second > next.from {
			next.from, next.kept = second, 0
		}
		if keep {
			next.kept++
			continue
		}
		if len(next.ids) == 0 || date.After(next.latest) {
			next.latest = date
		}
		next.ids = append(next.ids, id)
	}
	return next, rows.Err()
}

// delete runs a statement, unless another replica is in one.
func (p *pruning) delete(ctx context.Context, statement string, args ...any) (deleted int64, err error) {
	err = p.Transact(ctx, func(ctx context.Context, tx *sql.Tx) error {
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
