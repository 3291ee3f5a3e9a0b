package postgres

import (
	"database/sql/driver"
	"errors"
	"io"
	"net"

	"github.com/lib/pq"
)

type connectError struct{ error }

func (e connectError) Unwrap() error { return e.error }

// IsTransient reports whether err says nothing about the work that met it: the
// server was away, busy or failing over, or the work lost a race for a lock.
func IsTransient(err error) bool {
	if errors.Is(err, driver.ErrBadConn) || errors.As(err, new(connectError)) || errors.As(err, new(*net.OpError)) {
		return true
	}
	server := pq.As(err)
	if server == nil {
		return false
	}
	switch server.Code {
	case "55P03", // lock timeout
		"25006",                   // read-only: this is the standby now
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

// IsRefused reports whether the server answered a connection attempt with a no
// that waiting will not change: a wrong password, database name or certificate.
func IsRefused(err error) bool {
	failed, ok := errors.AsType[connectError](err)
	return ok && !IsTransient(failed.error) && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF)
}

// isStalePlan matches a prepared statement whose columns a migration changed.
func isStalePlan(err error) bool {
	server := pq.As(err, "0A000")
	return server != nil && server.Routine == "RevalidateCachedQuery"
}
