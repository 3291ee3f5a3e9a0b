package postgres

import (
	"errors"
	"strings"
)

const noSuchStatement = "26000"

// MayBeStale reports whether err can come from a statement that was prepared before a migration, or has been deallocated since.
func MayBeStale(err error) bool {
	return err != nil && (IsUnfitValue(err) || isStalePlan(err) ||
		HasCode(err, noSuchStatement, "42804", "42883", "42846") || // no operator or cast for its argument's old type
		strings.Contains(err.Error(), "failed to encode args[")) // pgx, for an argument that does not suit that type
}

// ErrOversized stands for an error that lib/pq would not read.
var ErrOversized = errors.New("PostgreSQL refused a statement with an error of over 30,000 bytes, which lib/pq cannot read; " +
	"it probably quotes a long value of the wrong kind, and is in the server's log")

// IsOversized matches lib/pq's report of such an error. It has left the rest unread, so the connection is of no more use.
func IsOversized(err error) bool {
	return errors.Is(err, ErrOversized) || find(err, func(err error) bool { return strings.HasPrefix(err.Error(), "pq: server error: ") }) != nil
}
