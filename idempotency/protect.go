package idempotency

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"
)

// ErrTxEnded is the error of a handler that has tried to commit its transaction, or has rolled it back. No marker
// is kept. But what it wrote afterwards was in no transaction and has stayed, so do not run that message again.
var ErrTxEnded = errors.New("the handler ended its transaction, and whatever it wrote after that has stayed; use a SAVEPOINT to undo a part")

type txKey struct{}

// Tx returns the transaction of a message's or request's context, or nil
// outside the middlewares. Do not commit it or roll it back: see [ErrTxEnded].
func Tx(ctx context.Context) *sql.Tx {
	get, ok := ctx.Value(txKey{}).(func() *sql.Tx)
	if !ok {
		return nil
	}
	return get()
}

// WithTx returns a context in which [Tx] finds tx.
func WithTx(ctx context.Context, tx *sql.Tx) context.Context {
	return context.WithValue(ctx, txKey{}, func() *sql.Tx { return tx })
}

type depthKey struct{}

// Protect runs a handler with tx as its [Tx], and returns [ErrTxEnded] if the handler ends that. The middlewares call it.
//
// Nothing can look at the statements that go through a *sql.Tx, so the server is made to. It computes the rows of a cursor
// WITH HOLD when the transaction commits, and this cursor's row is an error. So any COMMIT fails and keeps nothing, until the
// cursor is closed. If it is not there to be closed, the transaction has ended. A handler that never asks for [Tx] needs no cursor.
func Protect(ctx context.Context, tx *sql.Tx, handle func(context.Context) error) error {
	depth, _ := ctx.Value(depthKey{}).(int)
	cursor := func() string { return fmt.Sprint("millrace_no_commit_", depth) }
	var once sync.Once
	var declared bool
	var declareErr error
	get := func() *sql.Tx {
		once.Do(func() {
			_, declareErr = tx.ExecContext(ctx,
				`DECLARE `+cursor()+` CURSOR WITH HOLD FOR SELECT current_setting('a handler may not commit its transaction')`)
			declared = declareErr == nil
		})
		return tx
	}

	err := handle(context.WithValue(context.WithValue(ctx, depthKey{}, depth+1), txKey{}, get))
	once.Do(func() {}) // A handler that has been left behind must not declare it now.
	if !declared || isOversized(err) {
		if err == nil && sqlState(declareErr) != failedTransaction {
			return declareErr
		}
		return err
	}
	closeErr := execOrHangUp(ctx, tx, `CLOSE `+cursor())
	switch {
	case sqlState(closeErr) == noSuchCursor, errors.Is(closeErr, sql.ErrTxDone) && ctx.Err() == nil:
		return ErrTxEnded
	case err == nil && sqlState(closeErr) != failedTransaction: // That one can still be rolled back to a savepoint, but not committed.
		return closeErr
	}
	return err
}

const (
	failedTransaction = "25P02"
	noSuchCursor      = "34000"
)
