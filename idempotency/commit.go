package idempotency

import (
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// ErrInDoubt marks a commit that the server neither confirmed nor refused.
var ErrInDoubt = errors.New("the commit may or may not have happened")

// Commit commits tx. Its error is [ErrInDoubt] unless the transaction is known to be rolled back.
func Commit(tx *sql.Tx) error { return CommitError(tx.Commit()) }

// CommitError does that for the result of a commit that was made another way. A context's
// error does not show that nothing was committed, since pgx returns one from the middle of a commit.
func CommitError(err error) error {
	if err == nil || errors.Is(err, sql.ErrTxDone) || isRefusal(err) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrInDoubt, err)
}

// serverTrouble are the classes and codes of errors that can end a session, some even after it has committed.
var serverTrouble = []string{"08", "25P03", "25P04", "53", "57", "58", "XX"}

// failedBefore is what lib/pq and pgx say of the commit of a transaction in which a statement has failed.
var failedBefore = []string{"pq: could not complete operation in a failed transaction", "commit unexpectedly resulted in rollback"}

// isRefusal reports whether the server turned the work down, and the session goes on.
// The severity would not tell, since it is in the server's language.
func isRefusal(err error) bool {
	code := sqlState(err)
	if code == "" {
		return slices.Contains(failedBefore, err.Error())
	}
	return !slices.ContainsFunc(serverTrouble, func(prefix string) bool { return strings.HasPrefix(code, prefix) })
}

// sqlState returns the code in an error of lib/pq's or pgx's, or "" if the error is not the server's.
func sqlState(err error) string {
	var server interface{ SQLState() string }
	if errors.As(err, &server) {
		return server.SQLState()
	}
	return ""
}
