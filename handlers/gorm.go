package handlers

import (
	"context"
	"database/sql"
	"errors"
)

// A library such as GORM knows that it is inside a transaction by the methods Commit and Rollback. It then makes
// savepoints for its own transactions, and calls neither. So they are here, though a handler may not use them.

var errNotYoursToEnd = errors.New("a handler may not commit or roll back its transaction; return nil or an error instead")

// Commit fails the transaction. Return nil to commit it.
func (tx *Tx) Commit() error { return tx.emitter.Fail(errNotYoursToEnd) }

// Rollback fails the transaction. Return an error instead, which says why.
func (tx *Tx) Rollback() error { return tx.emitter.Fail(errNotYoursToEnd) }

// Commit is [Tx.Commit].
func (tx *BatchTx) Commit() error { return tx.jobs[0].Emitter.Fail(errNotYoursToEnd) }

// Rollback is [Tx.Rollback].
func (tx *BatchTx) Rollback() error { return tx.jobs[0].Emitter.Fail(errNotYoursToEnd) }

// StmtContext is [sql.Tx.StmtContext]. Without it, GORM would run its prepared statements outside the transaction.
func (tx *Tx) StmtContext(ctx context.Context, stmt *sql.Stmt) *sql.Stmt {
	return tx.SQL.(statementBinder).StmtContext(ctx, stmt)
}

// StmtContext is [Tx.StmtContext].
func (tx *BatchTx) StmtContext(ctx context.Context, stmt *sql.Stmt) *sql.Stmt {
	return tx.SQL.(statementBinder).StmtContext(ctx, stmt)
}

// statementBinder is the core's handle, or a *sql.Tx.
type statementBinder interface {
	StmtContext(context.Context, *sql.Stmt) *sql.Stmt
}
