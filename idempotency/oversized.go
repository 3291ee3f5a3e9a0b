package idempotency

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"strings"
	"time"
)

// lib/pq 1.12 leaves an error of over 30,000 bytes half read. It takes the rest for the reply to the next
// statement, even to ROLLBACK, and waits for a gigabyte, whatever its context says. Only closing the connection ends that.

// isOversized matches lib/pq's report of such an error.
func isOversized(err error) bool {
	return err != nil && sqlState(err) == "" && strings.Contains(err.Error(), "pq: server error: ")
}

type pqConnKey struct{}

// withPqConn keeps lib/pq's connection for [execOrHangUp]. Package sql does not hand it out while a statement waits.
func withPqConn(ctx context.Context, conn *sql.Conn) context.Context {
	var pq driver.Conn
	_ = conn.Raw(func(driverConn any) error {
		if fmt.Sprintf("%T", driverConn) == "*pq.conn" {
			pq = driverConn.(driver.Conn)
		}
		return nil
	})
	return context.WithValue(ctx, pqConnKey{}, pq)
}

// promptly is the limit for a statement that a healthy server answers at once.
const promptly = 5 * time.Second

// execOrHangUp runs the first statement after a handler, which may have hidden such an error, as every HTTP handler does.
// Unless the server answers it, the connection is closed.
func execOrHangUp(ctx context.Context, tx *sql.Tx, statement string) error {
	conn, ok := ctx.Value(pqConnKey{}).(driver.Conn)
	if !ok {
		_, err := tx.ExecContext(ctx, statement)
		return err
	}
	watchdog := time.AfterFunc(promptly, func() { conn.Close() })
	defer watchdog.Stop()
	_, err := tx.ExecContext(ctx, statement)
	if err != nil && strings.HasPrefix(err.Error(), "pq: there is already a query") { // So it would wait at the ROLLBACK.
		conn.Close()
	}
	return err
}
