package postgres

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"sync/atomic"
)

// kind says what a transaction is for.
type kind int

const (
	readWrite    kind = iota
	heldBegin         // It is readWrite, and its BEGIN may wait for its first statement.
	readOnly          // It has nothing to make durable.
	oneStatement      // It runs no hooks.
)

// isWhole is true of a transaction that may write, and that all the hooks run for.
func (k kind) isWhole() bool { return k == readWrite || k == heldBegin }

// Tx is a transaction. Its statements are those of [Handle].
type Tx struct {
	handle
	db    *DB
	conn  *connection
	sql   *sql.Tx
	kind  kind
	ended atomic.Bool

	running context.Context // See [Handle].
	stop    func()

	rows     atomic.Pointer[sql.Rows] // of the latest query
	overlaid atomic.Bool              // A statement was sent while they were open.

	failures []string // of the earlier runs of its work

	unanswered bool // The server did not confirm its rollback.
	hasStandby bool // The server waits for one at each commit. It is known only on an owner's pool.
}

// ErrRowsOpen is the error of a statement that was sent too early.
var ErrRowsOpen = errors.New("the rows of an earlier query are still open; read them to their end, or close them, before the next statement")

// CloseRows closes those that an owner's code has left open. Call it before that code's context ends,
// since the driver would then cancel their query and give up the connection.
func (tx *Tx) CloseRows() {
	if rows := tx.rows.Swap(nil); rows != nil { //nolint:rowserrcheck // They are the owner's to check.
		_ = rows.Close() // If their query has failed, so does the next statement.
	}
}

type txKey struct{}

// WithTx returns a context in which [TxOf] finds tx.
func WithTx(ctx context.Context, tx *Tx) context.Context { return context.WithValue(ctx, txKey{}, tx) }

// TxOf returns the context's transaction, or nil.
func TxOf(ctx context.Context) *Tx {
	tx, _ := ctx.Value(txKey{}).(*Tx)
	return tx
}

// maxClosed is about as many idle connections as a pool has.
const maxClosed = 30

// begin tries another connection if it is given one that the server has closed while it was idle.
func (db *DB) begin(ctx context.Context, k kind) (*Tx, error) {
	for tries := 0; ; tries++ {
		conn, err := db.connect(ctx, k)
		if err != nil {
			return nil, err
		}
		tx, err := db.beginOn(conn, k)
		if err == nil {
			return tx, nil
		}
		conn.release()
		if !isLost(err) || conn.silent.Load() || tries == maxClosed {
			return nil, err
		}
	}
}

func (db *DB) beginOn(conn *connection, k kind) (*Tx, error) {
	conn.expectReply(Promptly)
	ctx := conn.session
	if k == heldBegin {
		ctx = context.WithValue(ctx, holdBeginKey{}, true)
	}
	// The isolation is named because the session's default may be another.
	begun, err := conn.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted, ReadOnly: k == readOnly})
	if err != nil {
		conn.dropAfter(err)
		return nil, conn.explain(err)
	}
	tx := &Tx{db: db, conn: conn, sql: begun, kind: k}
	tx.handle = handle{tx}
	tx.running, tx.stop = context.WithCancel(conn.work)
	if err := tx.setUp(); err != nil {
		conn.dropAfter(err)
		_ = tx.rollBack()
		return nil, conn.explain(err)
	}
	return tx, nil
}

// Durable makes a transaction's commit survive a crash and a failover, whatever its session's default is.
// It also lets the server say so if it does not.
const Durable = `
	SELECT CASE WHEN current_setting('synchronous_commit') IN ('off', 'local') THEN set_config('synchronous_commit', 'on', true) END,
	       CASE WHEN current_setting('client_min_messages') = 'error' THEN set_config('client_min_messages', 'warning', true) END`

func (tx *Tx) setUp() error {
	ctx := tx.conn.work
	if !tx.db.own {
		settings := SetTimeouts("SET LOCAL", tx.conn.timeout)
		if tx.kind != readOnly {
			settings += Durable + `; SELECT WHERE current_setting('synchronous_standby_names') <> ''`
		}
		result, err := tx.sql.ExecContext(ctx, settings)
		if err != nil {
			return err
		}
		rows, _ := result.RowsAffected() // Both drivers count those of the last statement.
		tx.hasStandby = rows > 0
	}
	tx.conn.expectReply(tx.conn.limit())
	return tx.runHooks(func(h Hooks) func(context.Context, SQL) error { return h.AfterBegin })
}

func (tx *Tx) runHooks(of func(Hooks) func(context.Context, SQL) error) error {
	for _, hooks := range tx.db.hooks {
		if hook := of(hooks); hook != nil && tx.kind != oneStatement {
			if err := hook(tx.conn.work, tx.handle); err != nil {
				return err
			}
		}
	}
	return nil
}

// SQL returns the transaction itself, whose statements nothing here checks.
func (tx *Tx) SQL() *sql.Tx { return tx.sql }

// Commit returns nil only for a commit that is on the disk, and on the synchronous standby if there is one.
func (tx *Tx) Commit() error {
	heard, err := tx.tryCommit()
	return tx.endCommit(heard, err)
}

// tryCommit keeps the connection. See [Tx.commit] for heard.
func (tx *Tx) tryCommit() (heard bool, err error) {
	if tx.kind.isWhole() {
		if err := tx.runHooks(func(h Hooks) func(context.Context, SQL) error { return h.BeforeCommit }); err != nil {
			return false, err
		}
	}
	// A driver cancels a COMMIT when its context ends. The server then stops
	// waiting for the standby, and reports success. So from here on it cannot end.
	if !tx.conn.detach() {
		return false, fmt.Errorf("%w: %w", sql.ErrTxDone, tx.conn.work.Err())
	}
	return tx.commit()
}

func (tx *Tx) endCommit(heard bool, err error) error {
	if err != nil {
		return tx.fail(err)
	}
	tx.conn.release()
	if !heard && tx.kind.isWhole() { // A worker of Citus may have missed the commit, which only a warning tells.
		return tx.db.AwaitCommits(context.WithoutCancel(tx.conn.work))
	}
	return nil
}

// Rollback may be called after Commit, and then does nothing.
func (tx *Tx) Rollback() error {
	defer tx.conn.release()
	return tx.rollBack()
}

// fail rolls back after err, and returns what really went wrong.
func (tx *Tx) fail(err error) error {
	if tx.kind == readOnly && isForbiddenWrite(err) {
		err = errors.New(err.Error()) // Without its code, it is not taken for a server that has become a standby.
	}
	tx.conn.dropAfter(err)
	_ = tx.Rollback()
	if tx.overlaid.Load() && errors.Is(err, driver.ErrBadConn) { // That is all that pgx's stdlib says, and it would pass for an outage.
		return ErrRowsOpen
	}
	return tx.conn.explain(err)
}

// failOrOutage is [Tx.fail] for an error of the owner's work.
//
// On an owner's pool, pgx closes a connection as soon as a statement's context ends. So it gives the same error for a slow
// statement, which must spend an attempt, as for a silent network, which must not. Whether the server still answers decides.
func (tx *Tx) failOrOutage(ctx context.Context, err error) error {
	err = tx.fail(err)
	if tx.db.own || tx.kind == oneStatement || !tx.unanswered || IsTransient(err) {
		return err
	}
	if away := tx.db.PingContext(ctx); ctx.Err() == nil && IsTransient(away) {
		return away
	}
	return err
}

// restart rolls back, and begins again on the same connection.
func (tx *Tx) restart() (*Tx, error) {
	if err := tx.rollBack(); err != nil {
		return nil, err
	}
	tx.conn.attach()
	return tx.db.beginOn(tx.conn, tx.kind)
}

func (tx *Tx) rollBack() error {
	if tx.ended.Swap(true) {
		return nil
	}
	tx.stop() // An abandoned handler may still hold the connection.
	tx.conn.expectReply(tx.conn.limit())
	err := tx.sql.Rollback()
	tx.unanswered = err != nil && !errors.Is(err, sql.ErrTxDone)
	return err
}

// Handle is a transaction for an owner's code, which cannot end it.
type Handle interface {
	SQL
	PrepareContext(ctx context.Context, query string) (*sql.Stmt, error)

	// Raw is [sql.Conn.Raw]. Give each text to [CheckStatement] before the driver gets it.
	Raw(use func(driverConn any) error) error

	// Context ends with the transaction, or when its connection is dropped. What is sent through Raw must end with it.
	Context() context.Context
}

// Handle returns it.
func (tx *Tx) Handle() Handle { return tx.handle }

type handle struct{ tx *Tx }

func (h handle) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	if err := CheckStatement(query); err != nil {
		return nil, err
	}
	result, err := h.tx.sql.ExecContext(h.watch(ctx), query, args...)
	h.tx.conn.dropIfOversized(err)
	return result, err
}

func (h handle) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	if err := CheckStatement(query); err != nil {
		return nil, err
	}
	rows, err := h.tx.sql.QueryContext(h.watch(ctx), query, args...)
	if err == nil {
		h.tx.rows.Store(rows)
	}
	h.tx.conn.dropIfOversized(err)
	return rows, err
}

func (h handle) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	if err := CheckStatement(query); err != nil { // Only a query that fails can put an error in a Row.
		query, args = `DO $$ BEGIN RAISE '`+err.Error()+`'; END $$`, nil
	}
	row := h.tx.sql.QueryRowContext(h.watch(ctx), query, args...)
	h.tx.conn.dropIfOversized(row.Err())
	return row
}

func (h handle) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	if err := CheckStatement(query); err != nil {
		return nil, err
	}
	return h.tx.sql.PrepareContext(h.watch(ctx), query)
}

func (h handle) StmtContext(ctx context.Context, stmt *sql.Stmt) *sql.Stmt {
	return h.tx.sql.StmtContext(h.watch(ctx), stmt)
}

func (h handle) Context() context.Context { return h.tx.running }

func (h handle) Raw(use func(driverConn any) error) error {
	h.tx.conn.expectReply(h.tx.conn.limit())
	return h.tx.conn.raw(func(driverConn any) error {
		if h.tx.ended.Load() || h.tx.conn.session.Err() != nil {
			return sql.ErrTxDone
		}
		return use(driverConn)
	})
}

// watch returns the context for a statement, which ends too if the connection is dropped.
func (h handle) watch(ctx context.Context) context.Context {
	if h.tx.db.own {
		return ctx
	}
	if rows := h.tx.rows.Load(); rows != nil { //nolint:rowserrcheck // They are the owner's to check.
		if _, closed := rows.Columns(); closed == nil {
			h.tx.overlaid.Store(true)
		}
	}
	h.tx.conn.expectReply(h.tx.conn.limit())
	if TxOf(ctx) == h.tx {
		return ctx
	}
	ctx, cancel := context.WithCancel(ctx)
	context.AfterFunc(h.tx.conn.session, cancel)
	return ctx
}
