// Package postgres runs the core's transactions on any pool, tells an outage from a mistake, and applies migrations.
// Start reading at [DB.Transact]. What opens a pool from a URL is in internal/connect, which the core does not link.
package postgres

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"time"
)

// Hooks are a module's part in each transaction. See handlers.Hooks.
type Hooks struct {
	AfterBegin, BeforeCommit func(context.Context, SQL) error
	AwaitCommits             func(context.Context, *sql.DB) error
	Sharded                  func() bool
}

// DB is one job's way into a pool. The pool may be anyone's, so DB changes nothing on it, and relies
// on nothing in its sessions: each transaction makes the settings that it needs, and they end with it.
type DB struct {
	pool    *sql.DB
	own     bool // See [OwnDriver].
	hooks   []Hooks
	timeout time.Duration
	share   Share
}

// OwnDriver is the driver of a pool that app/pqdb or app/pgxdb has opened. Its connections keep to [TimeoutOf],
// and see to all else that [DB] does for an owner's pool, in fewer round trips.
type OwnDriver interface{ OpenedByMillrace() }

// New connects to nothing. It returns nil for a nil pool.
func New(pool *sql.DB, hooks ...Hooks) *DB {
	if pool == nil {
		return nil
	}
	_, own := pool.Driver().(OwnDriver)
	return &DB{pool: pool, own: own, hooks: hooks, timeout: DefaultTimeout}
}

// Pool returns the whole pool, with none of the guarantees.
func (db *DB) Pool() *sql.DB { return db.pool }

// Within returns a DB that keeps to a share of the pool, and whose transactions have this timeout.
func (db *DB) Within(share Share, timeout time.Duration) *DB {
	if db == nil {
		return nil
	}
	job := *db
	job.share = share
	job.timeout = cmp.Or(timeout, DefaultTimeout)
	return &job
}

// Transact runs work in a transaction, and commits unless that fails. [TxOf] finds the transaction in work's context.
//
// A prepared statement keeps the types that its arguments had, so after a column has been widened it refuses values
// that fit. Drivers forget a statement that has failed, but only on that connection. So after such an error work runs
// again on the same connection. If the same error comes back, it is the work's own.
func (db *DB) Transact(ctx context.Context, work func(context.Context, *Tx) error) error {
	return db.transact(ctx, readWrite, work)
}

// TransactSQL is [DB.Transact] in the form that package idempotency takes. Its BEGIN may go with the first
// statement, which is then the one to find that the server has closed the connection while it was idle.
func (db *DB) TransactSQL(ctx context.Context, work func(context.Context, *sql.Tx) error) error {
	for tries := 0; ; tries++ {
		err := db.transact(ctx, heldBegin, func(ctx context.Context, tx *Tx) error { return work(ctx, tx.sql) })
		if !errors.Is(err, ErrNotBegun) || tries == maxClosed {
			return err
		}
	}
}

func (db *DB) transact(ctx context.Context, k kind, work func(context.Context, *Tx) error) error {
	tx, err := db.begin(ctx, k)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()

	for {
		err := work(WithTx(tx.conn.work, tx), tx)
		if err == nil {
			var heard bool
			// A write that was held can meet a statement that is gone. The server has then skipped the commit.
			if heard, err = tx.tryCommit(); !HasCode(err, noSuchStatement) {
				return tx.endCommit(heard, err)
			}
		}
		if !tx.WouldRerun(err) {
			return tx.failOrOutage(ctx, err)
		}
		again, restartErr := tx.restart()
		if restartErr != nil {
			return err
		}
		again.failures = append(slices.Clone(tx.failures), err.Error())
		tx = again
	}
}

// WouldRerun reports whether [DB.Transact] would run its work again after err.
func (tx *Tx) WouldRerun(err error) bool {
	most := 3 // A widened column is seldom in many statements, and a bad value may be another each time.
	if HasCode(err, noSuchStatement) {
		most = 50
	}
	return MayBeStale(err) && len(tx.failures) < most && !slices.Contains(tx.failures, err.Error())
}

// Begin starts a transaction, whose statements each see what others have committed before them. Defer its Rollback.
func (db *DB) Begin(ctx context.Context) (*Tx, error) { return db.begin(ctx, readWrite) }

// TransactReadOnly is [DB.Transact] for work that may not write.
func (db *DB) TransactReadOnly(ctx context.Context, work func(context.Context, *Tx) error) error {
	return db.transact(ctx, readOnly, work)
}

// Read runs an owner's queries, which need no transaction. See [DB.alone] for why they may get one.
func (db *DB) Read(ctx context.Context, queries func(context.Context, SQL) error) error {
	return db.alone(WithTimeout(ctx, db.timeoutIn(ctx)), queries)
}

// alone runs a statement that is part of no transaction. On an owner's pool it gets one of its own. That gives it its
// timeouts and a durable commit, and keeps one session of a pooler for the two steps in which lib/pq sends arguments.
func (db *DB) alone(ctx context.Context, statement func(context.Context, SQL) error) error {
	if !db.own {
		return db.transact(ctx, oneStatement, func(ctx context.Context, tx *Tx) error { return statement(ctx, tx.Handle()) })
	}
	release, err := db.share.take(ctx, oneStatement)
	if err != nil {
		return err
	}
	defer release()
	return statement(ctx, db.pool)
}

// ExecContext runs one statement, and commits it.
func (db *DB) ExecContext(ctx context.Context, query string, args ...any) (result sql.Result, err error) {
	err = db.alone(ctx, func(ctx context.Context, s SQL) (err error) {
		result, err = s.ExecContext(ctx, query, args...)
		return err
	})
	return result, err
}

// QueryRowContext is [QueryRow].
func (db *DB) QueryRowContext(ctx context.Context, query string, args ...any) Row {
	return QueryRow(ctx, db, query, args...)
}

// PingContext fails unless the server takes writes.
func (db *DB) PingContext(ctx context.Context) error {
	return db.alone(ctx, func(ctx context.Context, s SQL) error {
		var readOnly bool
		err := s.QueryRowContext(ctx, `SELECT pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool`).Scan(&readOnly)
		if err == nil && readOnly {
			return ErrReadOnly
		}
		return err
	})
}

// AwaitCommits returns once all that has committed can be read. On one server that is at once.
func (db *DB) AwaitCommits(ctx context.Context) error {
	for _, h := range db.hooks {
		if h.AwaitCommits == nil {
			continue
		}
		if err := h.AwaitCommits(ctx, db.pool); err != nil {
			return fmt.Errorf("%w: %w", errHalfCommitted, err)
		}
	}
	return nil
}

// Sharded reports whether a hook says so.
func (db *DB) Sharded() bool {
	return slices.ContainsFunc(db.hooks, func(h Hooks) bool { return h.Sharded != nil && h.Sharded() })
}

func (db *DB) timeoutIn(ctx context.Context) time.Duration { return cmp.Or(TimeoutOf(ctx), db.timeout) }
