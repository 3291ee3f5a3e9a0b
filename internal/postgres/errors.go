package postgres

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"slices"
	"strings"

	"github.com/lib/pq"
)

// ErrReadOnly is the error of a pool with [Options.Primary] for a host that takes no writes.
var ErrReadOnly = errors.New("the server is read-only: it is a standby, or default_transaction_read_only is on")

var errUnreplicated = errors.New("the wait for the standby was cancelled, so the commit may not survive a failover")

// connectError holds the error of each host that was tried.
type connectError []error

func (e connectError) Unwrap() []error { return e }

func (e connectError) Error() string {
	return strings.ReplaceAll(errors.Join(e...).Error(), "\n", "; ")
}

// optionError is a refusal that already says which option of the URL to change.
type optionError struct{ error }

func (e optionError) Unwrap() error { return e.error }

// IsTransient reports whether err says nothing about the work that met it: the
// server was away, busy or failing over, or the work lost a race for a lock.
func IsTransient(err error) bool {
	if errors.Is(err, driver.ErrBadConn) || errors.Is(err, errUnreplicated) || errors.Is(err, errHalfCommitted) || isReadOnly(err) ||
		errors.As(err, new(connectError)) || errors.As(err, new(*net.OpError)) {
		return true
	}
	server := pq.As(err)
	if server == nil {
		return false
	}
	switch server.Code {
	case "08P01":
		// PgBouncer reports its own troubles with this code. From PostgreSQL, which names its
		// routine, it means a mistake such as the wrong number of arguments.
		return server.Routine == ""
	case "53400", // a configured limit, such as temp_file_limit
		"40002",                   // a constraint
		"58P01", "58P02", "58P03": // a file that the statement names
		return false
	case "53200": // Out of memory is the statement's own doing if it took more locks than there is room for.
		return !strings.Contains(server.Hint, "max_locks_per_transaction")
	case "55P03", // lock timeout
		"25P03",                   // the transaction sat idle for too long
		"57P01", "57P02", "57P03": // shutting down, crashed, starting up
		return true
	}
	switch server.Code.Class() {
	case "08", // connection
		"40", // deadlock, serialization
		"53", // out of disk, memory or connections
		"58": // I/O
		return true
	}
	return isStalePlan(err)
}

// IsUnfitValue reports whether err is about a value that its column or its type cannot hold.
func IsUnfitValue(err error) bool {
	server := pq.As(err)
	if server == nil {
		return false
	}
	switch server.Code {
	case "22021", "22P05", // a NUL, or bytes that are not UTF-8
		"22001", "22003": // too long, or out of range
		return true
	case "54000": // too long for an index
		return strings.Contains(server.Routine, "index_form_tuple") || strings.HasPrefix(server.Routine, "_bt_")
	}
	isArgument := strings.Contains(server.Where, "portal") // Otherwise the statement's own text or arithmetic is at fault.
	return server.Code.Class() == "22" && isArgument
}

// IsRefused reports whether every host answered a connection attempt with a no
// that waiting will not change: a wrong password, database name, option or certificate.
func IsRefused(err error) bool {
	hosts, ok := errors.AsType[connectError](err)
	return ok && !slices.ContainsFunc(hosts, mayAcceptLater)
}

// poolerRefusal matches PgBouncer's refusals, which have the same code as its outages.
var poolerRefusal = regexp.MustCompile(
	`authentication failed|no such (database|user)|unsupported startup parameter|SSL required|login rejected`)

func mayAcceptLater(err error) bool {
	if server := pq.As(err, "08P01"); server != nil && poolerRefusal.MatchString(server.Message) {
		return false
	}
	return IsTransient(err) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		errors.Is(err, context.DeadlineExceeded)
}

// Explain adds what to try to an error from connecting, and returns any other as it is.
func Explain(err error) error {
	switch {
	case errors.As(err, new(optionError)), !errors.As(err, new(connectError)):
		return err
	case isReadOnly(err):
		return fmt.Errorf("%w; name the primary, or every host: postgres://user:password@h1:5432,h2:5432/db", err)
	case IsRefused(err) || pq.As(err, "28P01", "3D000") != nil:
		return fmt.Errorf("%w; check the user, the password, the database's name and sslmode", err)
	}
	return fmt.Errorf("%w; check the address, and that PostgreSQL is running", err)
}

// isReadOnly matches a write, or the start of a transaction, on a server that is not the primary.
func isReadOnly(err error) bool {
	if errors.Is(err, ErrReadOnly) || isForbiddenWrite(err) {
		return true
	}
	server := pq.As(err, "0A000")
	return server != nil && server.Routine == "call_bool_check_hook" // BEGIN READ WRITE during recovery
}

func isUndefinedFunction(err error) bool { return pq.As(err, "42883") != nil }

func isForbiddenWrite(err error) bool { return pq.As(err, "25006") != nil }

// isStalePlan matches a prepared statement whose columns a migration changed.
func isStalePlan(err error) bool {
	server := pq.As(err, "0A000")
	return server != nil && server.Routine == "RevalidateCachedQuery"
}
