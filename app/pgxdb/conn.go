package pgxdb

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/stdlib"

	"example.com/millrace/internal/postgres"
)

// conn is a connection of pgx's stdlib whose failures can be told apart. As it comes, it
// reports a slow statement as it does a silent network, and a handler's mistake as a lost connection.
type conn struct {
	*stdlib.Conn
	native *pgx.Conn
	own    bool // [Open] has made it, so its modes are ours to choose.

	// rounding says which statements must not stay prepared. It is nil unless the connection is ours, and keeps statements.
	rounding map[string]bool
}

func newConn(opened driver.Conn) *conn {
	inner := opened.(*stdlib.Conn)
	return &conn{Conn: inner, native: inner.Conn()}
}

// Raw is how a [Handle] gets here.
func (c *conn) Raw() driver.Conn { return c }

func (c *conn) IsValid() bool { return !c.native.IsClosed() && c.native.PgConn().TxStatus() == 'I' }

func (c *conn) BeginWith(ctx context.Context, text string) (driver.Tx, error) {
	begun, err := c.native.BeginTx(ctx, pgx.TxOptions{BeginQuery: text, CommitQuery: "COMMIT"})
	if err != nil && c.native.IsClosed() { // Nothing has been done yet, so package sql may try another connection.
		return nil, fmt.Errorf("%w: %w", driver.ErrBadConn, err)
	}
	if err != nil {
		return nil, err
	}
	return transaction{begun}, nil
}

// transaction ends under no context, since one that ended would leave a commit in doubt. The socket has a deadline.
type transaction struct{ tx pgx.Tx }

func (t transaction) Commit() error   { return t.tx.Commit(context.Background()) }
func (t transaction) Rollback() error { return t.tx.Rollback(context.Background()) }

func (c *conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	ctx, done, err := c.start(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	if args, err = c.withModeNamed(ctx, query, args); err != nil {
		return nil, err
	}
	result, err := c.Conn.ExecContext(ctx, query, args)
	if err != nil {
		return nil, err
	}
	return result, c.forgetDeallocated(ctx, query)
}

func (c *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	ctx, done, err := c.start(ctx)
	if err != nil {
		return nil, err
	}
	if c.own && len(args) == 0 { // This goes in one piece, which is safe before it is known whether there is a pooler.
		args = []driver.NamedValue{{Value: pgx.QueryExecModeExec}}
	}
	if args, err = c.withModeNamed(ctx, query, args); err != nil {
		done()
		return nil, err
	}
	result, err := c.Conn.QueryContext(ctx, query, args)
	if err != nil {
		done()
		return nil, err
	}
	return watchedRows{result.(*stdlib.Rows), done}, nil
}

// PrepareContext refuses lib/pq's way to copy rows, for which pgx would wait for ever.
func (c *conn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	for command := range postgres.Commands(query) {
		if command.Is("COPY") {
			return nil, errors.New("only lib/pq copies rows through a prepared statement; on pgx use pgxdb.Tx(tx).CopyFrom")
		}
	}
	return c.Conn.PrepareContext(ctx, query)
}

type watchedRows struct {
	*stdlib.Rows
	done func()
}

func (r watchedRows) Close() error {
	defer r.done()
	return r.Rows.Close()
}

// cancelGrace is for the server to report a cancelled statement.
const cancelGrace = 2 * time.Second

// start readies the connection for a statement, and returns the context to run that in. Call done after it.
//
// When a context ends, pgx closes the connection at once, and nobody learns whether the statement was slow or the
// network silent. The first must spend one of a message's attempts, and the second must not. So pgx gets a context
// that never ends, and the server is asked to cancel. If it does not answer, the error is the socket's, which is an outage.
func (c *conn) start(ctx context.Context) (_ context.Context, done func(), _ error) {
	if c.native.PgConn().IsBusy() {
		return nil, nil, postgres.ErrRowsOpen
	}
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	if ctx.Done() == nil {
		return ctx, func() {}, nil
	}
	watcher := ctxwatch.NewContextWatcher(canceller{c.native.PgConn()})
	watcher.Watch(ctx)
	return context.WithoutCancel(ctx), watcher.Unwatch, nil
}

// canceller waits for its request to be answered, so that it cannot hit the next statement. The one
// that comes with pgx hangs up if the statement ends meanwhile, which crashes PgBouncer 1.18.
type canceller struct{ conn *pgconn.PgConn }

func (c canceller) HandleCancel(ended context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ended), cancelGrace)
	defer cancel()
	_ = c.conn.Conn().SetDeadline(time.Now().Add(cancelGrace))
	_ = c.conn.CancelRequest(ctx) // If it does not arrive, the deadline ends the statement.
}

func (c canceller) HandleUnwatchAfterCancel() { _ = c.conn.Conn().SetDeadline(time.Time{}) }

// forgetDeallocated empties pgx's list of prepared statements after a text that has dropped the server's.
func (c *conn) forgetDeallocated(ctx context.Context, query string) error {
	for command := range postgres.Commands(query) {
		ofAll := slices.ContainsFunc(command[1:], func(word string) bool { return strings.EqualFold(word, "ALL") })
		if ofAll && (command.Is("DEALLOCATE") || command.Is("DISCARD")) {
			return c.native.DeallocateAll(ctx)
		}
	}
	return nil
}

// withMode puts pgx's option for running a statement unprepared in front of its arguments, if it needs that.
func (c *conn) withMode(ctx context.Context, query string, args []any) ([]any, error) {
	if len(args) == 0 {
		return args, nil
	}
	unprepared, err := c.runsUnprepared(ctx, query, args[0], len(args))
	if unprepared {
		args = slices.Concat([]any{pgx.QueryExecModeDescribeExec}, args)
	}
	return args, err
}

// withModeNamed is [conn.withMode] for the arguments of package sql.
func (c *conn) withModeNamed(ctx context.Context, query string, args []driver.NamedValue) ([]driver.NamedValue, error) {
	if len(args) == 0 {
		return args, nil
	}
	unprepared, err := c.runsUnprepared(ctx, query, args[0].Value, len(args))
	if unprepared {
		args = slices.Concat([]driver.NamedValue{{Value: pgx.QueryExecModeDescribeExec}}, args)
	}
	return args, err
}

const (
	maxStatements = 512 // as many as pgx keeps prepared
	maxArguments  = 100 // A statement with more lists its rows, so its text is large and seldom comes again.
)

func (c *conn) runsUnprepared(ctx context.Context, query string, firstArgument any, arguments int) (bool, error) {
	switch firstArgument.(type) {
	case pgx.QueryExecMode, pgx.QueryRewriter, pgx.QueryResultFormats, pgx.QueryResultFormatsByOID:
		return false, nil // The owner has chosen how it runs, or this is not yet the text that will be sent.
	}
	switch {
	case c.rounding == nil:
		return false, nil
	case arguments > maxArguments:
		return true, nil
	}
	return c.roundsArguments(ctx, query)
}

var roundingTypes = []uint32{pgtype.Float4OID, pgtype.DateOID, pgtype.TimeOID, pgtype.TimestampOID}

// roundsArguments reports whether a statement has a parameter whose type takes a number or a time by cutting it short.
// If it stayed prepared, it would go on doing so after its column had been widened, and no error would tell.
func (c *conn) roundsArguments(ctx context.Context, query string) (bool, error) {
	if rounds, known := c.rounding[query]; known {
		return rounds, nil
	}
	described, err := c.native.PgConn().Prepare(ctx, "", query, nil)
	if err != nil {
		return false, err
	}
	if len(c.rounding) == maxStatements {
		clear(c.rounding)
	}
	c.rounding[query] = slices.ContainsFunc(described.ParamOIDs, func(oid uint32) bool { return slices.Contains(roundingTypes, oid) })
	return c.rounding[query], nil
}
