package pgxdb

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/postgres"
)

// Handle is a handler's or a route's transaction, with the methods of pgx. What sqlc generates for pgx takes it as it is.
//
// It cannot commit or roll back. Once the transaction has ended, each call fails with [pgx.ErrTxClosed]. Each call
// reads its whole result before it returns, so rows that are left open hold nothing. Page through a result that is very large.
type Handle struct {
	tx   postgres.Handle
	pool *sql.DB // in place of tx, for a route that has none
}

// Tx returns the handle for a *handlers.Tx, a *handlers.BatchTx, or the handlers.SQL that the service has passed in.
// If that is the pool, as in a GET route it may be, each call is a transaction of its own.
// The service's pool must be on pgx. If it is not, each call fails with an error that says what to change.
func Tx(tx handlers.SQL) Handle {
	switch outer := tx.(type) {
	case *handlers.Tx:
		tx = outer.SQL
	case *handlers.BatchTx:
		tx = outer.SQL
	case *sql.DB:
		return Handle{pool: outer}
	}
	inner, _ := tx.(postgres.Handle)
	return Handle{tx: inner}
}

var (
	errNotOurs = errors.New("pgxdb.Tx takes the transaction that the service gives to a handler or a route, and no other")
	errNotPgx  = errors.New("pgxdb.Tx needs a pool on pgx; add driver=pgx to DATABASE_URL, " +
		"give service.New pgxdb.FromPool(pool), or in a test use handlertest.NewOnPgx")
)

// borrow calls use with the transaction's connection, which nothing else can use, or give back to the pool, meanwhile.
func (h Handle) borrow(use func(*conn) error) error {
	if h.tx == nil {
		return errNotOurs
	}
	err := h.tx.Raw(func(driverConn any) error {
		switch opened := driverConn.(type) {
		case *conn:
			return use(opened)
		case *stdlib.Conn:
			return use(newConn(opened))
		}
		return errNotPgx
	})
	if errors.Is(err, sql.ErrTxDone) {
		return fmt.Errorf("%w: %w", pgx.ErrTxClosed, err)
	}
	return err
}

// send runs statements until ctx or the transaction ends.
func (h Handle) send(ctx context.Context, texts []string, run func(context.Context, *conn) error) error {
	for _, text := range texts {
		if err := postgres.CheckStatement(text); err != nil {
			return err
		}
	}
	if h.pool != nil {
		return postgres.New(h.pool).Transact(ctx, func(ctx context.Context, tx *postgres.Tx) error {
			return Handle{tx: tx.Handle()}.send(ctx, nil, run)
		})
	}
	return h.borrow(func(c *conn) error {
		ctx, cancel := h.within(ctx)
		defer cancel()
		ctx, done, err := c.start(ctx)
		if err != nil {
			return err
		}
		defer done()
		if err := c.sendHeld(ctx); err != nil {
			return err
		}
		if !c.native.IsClosed() && c.native.PgConn().TxStatus() == 'I' { // What ran now would commit by itself.
			return sql.ErrTxDone
		}
		for _, text := range texts {
			c.noteSavepoint(text)
		}
		return run(ctx, c)
	})
}

// within returns a context that also ends with the transaction.
func (h Handle) within(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	if h.tx == nil {
		return ctx, cancel
	}
	stop := context.AfterFunc(h.tx.Context(), cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

// Exec is [pgx.Conn.Exec].
func (h Handle) Exec(ctx context.Context, query string, args ...any) (tag pgconn.CommandTag, err error) {
	err = h.send(ctx, []string{query}, func(ctx context.Context, c *conn) error {
		args, err := c.withMode(ctx, query, args)
		if err != nil {
			return err
		}
		if tag, err = c.native.Exec(ctx, query, args...); err != nil {
			return err
		}
		return c.forgetDeallocated(ctx, query)
	})
	return tag, err
}

// Query is [pgx.Conn.Query].
func (h Handle) Query(ctx context.Context, query string, args ...any) (pgx.Rows, error) {
	result := h.query(ctx, query, args, allRows)
	return result, result.Err()
}

// QueryRow is [pgx.Conn.QueryRow].
func (h Handle) QueryRow(ctx context.Context, query string, args ...any) pgx.Row {
	return row{h.query(ctx, query, args, 1)}
}

func (h Handle) query(ctx context.Context, query string, args []any, keep int) *rows {
	var result *rows
	err := h.send(ctx, []string{query}, func(ctx context.Context, c *conn) error {
		args, err := c.withMode(ctx, query, args)
		if err != nil {
			return err
		}
		from, _ := c.native.Query(ctx, query, args...) // The rows have its error too.
		result = h.read(from, keep)
		return result.err
	})
	if err != nil {
		return &rows{err: err}
	}
	return result
}
