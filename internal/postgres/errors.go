package postgres

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"reflect"
	"regexp"
	"slices"
	"strings"
)

// This file says what an error means, whichever of lib/pq and pgx it comes from. It names the types
// of neither, since an owner's pool may be pgx's in a program that links nothing else of ours for pgx.

// ErrReadOnly is the error of a pool with the option Primary for a host that takes no writes.
var ErrReadOnly = errors.New("the server is read-only: it is a standby, or default_transaction_read_only is on")

var errUnreplicated = errors.New("the wait for the standby was cancelled, so the commit may not survive a failover")

// ConnectError holds the error of each host that was tried.
type ConnectError []error

func (e ConnectError) Unwrap() []error { return e }

func (e ConnectError) Error() string {
	return strings.ReplaceAll(errors.Join(e...).Error(), "\n", "; ")
}

// OptionError is a refusal that already says which option of the URL to change.
type OptionError struct{ Err error }

func (e OptionError) Error() string { return e.Err.Error() }

func (e OptionError) Unwrap() error { return e.Err }

// ServerError is what PostgreSQL, or a pooler, has said about an error.
type ServerError struct {
	Code    string // the SQLSTATE
	Message string
	Hint    string
	Where   string
	Routine string // the function in PostgreSQL's source; a pooler names none
	Fatal   bool   // The session has ended.
}

// Class returns the first two characters of the code.
func (e ServerError) Class() string { return e.Code[:min(len(e.Code), 2)] }

// withSQLState is *pq.Error or *pgconn.PgError.
type withSQLState interface {
	error
	SQLState() string
}

// Code returns the SQLSTATE in err, or "" if err is not the server's.
func Code(err error) string {
	if server, ok := errors.AsType[withSQLState](err); ok {
		return server.SQLState()
	}
	return ""
}

// HasCode reports whether err has one of these SQLSTATEs.
func HasCode(err error, codes ...string) bool { return slices.Contains(codes, Code(err)) }

// ServerErrorOf returns the zero value if err is not the server's.
//
// The code is all that both drivers have a method for. They give the rest in exported
// fields of the same names, which are read here by name. One that is missing is empty.
func ServerErrorOf(err error) ServerError {
	server, ok := errors.AsType[withSQLState](err)
	if !ok {
		return ServerError{}
	}
	field := func(name string) string {
		fields := reflect.Indirect(reflect.ValueOf(server))
		if fields.Kind() != reflect.Struct || fields.FieldByName(name).Kind() != reflect.String {
			return ""
		}
		return fields.FieldByName(name).String()
	}
	return ServerError{
		Code:    server.SQLState(),
		Message: field("Message"),
		Hint:    field("Hint"),
		Where:   field("Where"),
		Routine: field("Routine"),
		Fatal:   field("Severity") == "FATAL" || field("SeverityUnlocalized") == "FATAL",
	}
}

// IsTransient reports whether err says nothing about the work that met it: the
// server was away, busy or failing over, or the work lost a race for a lock.
//
// pgx reports a connection that was cut as a bare [io.ErrUnexpectedEOF], so that counts.
// An owner's code may have one of its own: see [IsUnexpectedEOF].
func IsTransient(err error) bool {
	return failedHosts(err) != nil || ServerErrorOf(err).Fatal || isAwayOrBusy(err)
}

// IsUnexpectedEOF reports whether an [io.ErrUnexpectedEOF] is all that makes err look like an outage.
func IsUnexpectedEOF(err error) bool {
	return errors.Is(err, io.ErrUnexpectedEOF) && !errors.As(err, new(*net.OpError)) && failedHosts(err) == nil
}

func isAwayOrBusy(err error) bool {
	if isLost(err) || isReadOnly(err) || errors.Is(err, errUnreplicated) || errors.Is(err, errHalfCommitted) {
		return true
	}
	server := ServerErrorOf(err)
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
	switch server.Class() {
	case "08", // connection
		"40", // deadlock, serialization
		"53", // out of disk, memory or connections
		"58": // I/O
		return true
	}
	return isStalePlan(err)
}

// isLost matches a connection that was closed, reset or cut, or that fell silent.
func isLost(err error) bool {
	isClosed := func(err error) bool { return err.Error() == "conn closed" } // pgconn.ErrConnClosed
	return errors.Is(err, driver.ErrBadConn) || errors.Is(err, io.ErrUnexpectedEOF) ||
		errors.As(err, new(*net.OpError)) || find(err, isClosed) != nil
}

// find returns the first error in err's tree that matches, or nil.
func find(err error, matches func(error) bool) error {
	if err == nil || matches(err) {
		return err
	}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, part := range joined.Unwrap() {
			if found := find(part, matches); found != nil {
				return found
			}
		}
	}
	return find(errors.Unwrap(err), matches)
}

// outOfRange matches pgx's refusal of a number that does not fit its parameter. lib/pq leaves that to the server.
var outOfRange = regexp.MustCompile(`^-?\d+ is (greater than maximum|less than minimum) value for [iI]nt\d+$`)

// IsUnfitValue reports whether err is about a value that its column or its type cannot hold.
func IsUnfitValue(err error) bool {
	server := ServerErrorOf(err)
	switch server.Code {
	case "":
		return find(err, func(err error) bool { return outOfRange.MatchString(err.Error()) }) != nil
	case "22021", "22P05", // a NUL, or bytes that are not UTF-8
		"22001", "22003": // too long, or out of range
		return true
	case "54000": // too long for an index
		return strings.Contains(server.Routine, "index_form_tuple") || strings.HasPrefix(server.Routine, "_bt_")
	}
	isArgument := strings.Contains(server.Where, "portal") // Otherwise the statement's own text or arithmetic is at fault.
	return server.Class() == "22" && isArgument
}

// failedHosts returns what an attempt to connect met, or nil if err is not from one.
func failedHosts(err error) ConnectError {
	if hosts, ok := errors.AsType[ConnectError](err); ok {
		return hosts
	}
	isFromPgx := func(err error) bool {
		name := reflect.TypeOf(err).String()
		return name == "*pgconn.ConnectError" || name == "*pgconn.ConnectionError"
	}
	if found := find(err, isFromPgx); found != nil {
		return ConnectError{found}
	}
	if HasCode(err, "28000", "28P01", "3D000") && ServerErrorOf(err).Fatal { // lib/pq does not wrap a refused login.
		return ConnectError{err}
	}
	return nil
}

// IsRefused reports whether every host answered a connection attempt with a no
// that waiting will not change: a wrong password, database name, option or certificate.
func IsRefused(err error) bool {
	hosts := failedHosts(err)
	return hosts != nil && !slices.ContainsFunc(hosts, mayAcceptLater)
}

// poolerRefusal matches PgBouncer's refusals, which have the same code as its outages.
var poolerRefusal = regexp.MustCompile(
	`authentication failed|no such (database|user)|unsupported startup parameter|SSL required|login rejected`)

func mayAcceptLater(err error) bool {
	if server := ServerErrorOf(err); server.Code == "08P01" && poolerRefusal.MatchString(server.Message) {
		return false
	}
	return isAwayOrBusy(err) || errors.Is(err, io.EOF) || errors.Is(err, context.DeadlineExceeded) ||
		errors.As(err, new(*net.DNSError))
}

// Explain adds what to try to an error from connecting, and returns any other as it is.
func Explain(err error) error {
	switch {
	case errors.As(err, new(OptionError)), failedHosts(err) == nil:
		return err
	case isReadOnly(err):
		return fmt.Errorf("%w; name the primary, or every host: postgres://user:password@h1:5432,h2:5432/db", err)
	case IsRefused(err) || HasCode(err, "28P01", "3D000"):
		return fmt.Errorf("%w; check the user, the password, the database's name and sslmode", err)
	}
	return fmt.Errorf("%w; check the address, and that PostgreSQL is running", err)
}

// isReadOnly matches a write, or the start of a transaction, on a server that is not the primary.
func isReadOnly(err error) bool {
	if errors.Is(err, ErrReadOnly) || isForbiddenWrite(err) {
		return true
	}
	server := ServerErrorOf(err)
	return server.Code == "0A000" && server.Routine == "call_bool_check_hook" // BEGIN READ WRITE during recovery
}

func isForbiddenWrite(err error) bool { return HasCode(err, "25006") }

// isStalePlan matches a prepared statement whose columns a migration changed.
func isStalePlan(err error) bool {
	server := ServerErrorOf(err)
	return server.Code == "0A000" && server.Routine == "RevalidateCachedQuery"
}
