package pgxdb

import (
	"context"
	"database/sql/driver"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
)

// conn is a connection of pgx's stdlib whose failures can be told apart. As it comes, it
// reports a slow statement as it does a silent network, and a handler's mistake as a lost connection.
type conn struct {
	*stdlib.Conn
	native *pgx.Conn
	known  statements
	held   held

	own             bool // [Open] has made it, so its modes are ours to choose.
	keepsStatements bool // It is ours, and no pooler is in between.
}

func newConn(opened driver.Conn) *conn {
	inner := opened.(*stdlib.Conn)
	return &conn{Conn: inner, native: inner.Conn(), known: statementsOf(inner.Conn())}
}

// Raw is how a [Handle] gets here.
func (c *conn) Raw() driver.Conn { return c }

func (c *conn) IsValid() bool { return !c.native.IsClosed() && c.native.PgConn().TxStatus() == 'I' }

// CheckNamedValue gives pgx the text of what pq.Array has made, as sqlc's code for database/sql does for each list.
// pgx would parse that text again, which takes several times as long.
func (c *conn) CheckNamedValue(arg *driver.NamedValue) (err error) {
	switch arg.Value.(type) {
	case pq.StringArray, pq.Int64Array, pq.Int32Array, pq.ByteaArray, pq.BoolArray, pq.Float64Array, pq.GenericArray,
		*pq.StringArray, *pq.Int64Array, *pq.Int32Array, *pq.ByteaArray, *pq.BoolArray, *pq.Float64Array:
		arg.Value, err = driver.DefaultParameterConverter.ConvertValue(arg.Value)
	}
	return err
}

func (c *conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	if result := c.hold(ctx, query, args); result != nil {
		if c.held.isFull() {
			return result, c.SendHeld(ctx)
		}
		return result, nil
	}
	ctx, done, err := c.start(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	if err := c.sendHeld(ctx); err != nil {
		return nil, err
	}
	c.noteSavepoint(query)
	if args, err = c.withModeNamed(ctx, query, args); err != nil {
		return nil, err
	}
	result, err := c.Conn.ExecContext(ctx, query, args)
	if err != nil {
		return nil, err
	}
	return result, c.forgetDeallocated(ctx, query)
}

func (c *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (_ driver.Rows, err error) {
	ctx, done, err := c.start(ctx)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			done()
		}
	}()
	if c.mayGoWithHeld(query, args) {
		return c.queryWithHeld(ctx, query, args, done)
	}
	if err := c.sendHeld(ctx); err != nil {
		return nil, err
	}
	c.noteSavepoint(query)
	if args, err = c.withModeNamed(ctx, query, args); err != nil {
		return nil, err
	}
	if c.own && len(args) == 0 { // This goes in one piece, which is safe before it is known whether there is a pooler.
		args = []driver.NamedValue{{Value: pgx.QueryExecModeExec}}
	}
	result, err := c.Conn.QueryContext(ctx, query, args)
	if err != nil {
		return nil, err
	}
	rows := result.(*stdlib.Rows)
	if known := c.known[query]; known != nil && known.needsColumns {
		known.columns, known.needsColumns = columnsOf(rows), false
	}
	return watchedRows{rows, done}, nil
}

// PrepareContext refuses lib/pq's way to copy rows, for which pgx would wait for ever.
func (c *conn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	for command := range postgres.Commands(query) {
		if command.Is("COPY") {
			return nil, errors.New("only lib/pq copies rows through a prepared statement; on pgx use pgxdb.Tx(tx).CopyFrom")
		}
	}
	if err := c.SendHeld(ctx); err != nil {
		return nil, err
	}
	stmt, err := c.Conn.PrepareContext(ctx, query)
	if err != nil {
		return nil, err
	}
	return prepared{stmt, c, query}, nil
}

// prepared runs as its query would by itself, so that it keeps its place among the writes that are held.
type prepared struct {
	driver.Stmt
	conn  *conn
	query string
}

func (p prepared) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	return p.conn.ExecContext(ctx, p.query, args)
}

func (p prepared) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	return p.conn.QueryContext(ctx, p.query, args)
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
