// Package postgres opens connection pools that survive outages, tells an outage
// from a mistake, and applies migrations.
package postgres

import (
	"cmp"
	"context"
	"database/sql"
	"time"
)

// Options shape a pool.
type Options struct {
	// Size is the most connections that the pool opens. Default 4.
	Size int

	// Timeout is the longest that a caller spends in one transaction. Default
	// 10 s. The server ends a statement, or an idle transaction, 5 s after
	// that, which frees the locks of a frozen process.
	Timeout time.Duration

	// Pooler keeps no state in the session, and so plans each statement anew. A pooler
	// such as PgBouncer is noticed without it. It is for one that passes for the server.
	Pooler bool

	// Primary connects only to a host that takes writes. While none of the URL's
	// hosts does, every call fails with an error that [IsTransient] accepts.
	Primary bool
}

const (
	maxLockWait = 5 * time.Second
	serverGrace = 5 * time.Second // how much longer than its caller the server waits
)

type timeoutKey struct{}

// WithTimeout returns a context whose transactions have this timeout in place of [Options.Timeout].
func WithTimeout(ctx context.Context, timeout time.Duration) context.Context {
	return context.WithValue(ctx, timeoutKey{}, timeout)
}

type unwatchedKey struct{}

// Unwatched returns a context whose end does not interrupt a running statement. That spares the driver a
// goroutine for each statement. Set a statement_timeout instead. A context that adds a deadline is watched again.
func Unwatched(ctx context.Context) context.Context {
	return context.WithValue(ctx, unwatchedKey{}, ctx.Done())
}

func forDriver(ctx context.Context) context.Context {
	if done, ok := ctx.Value(unwatchedKey{}).(<-chan struct{}); ok && done == ctx.Done() {
		return context.Background()
	}
	return ctx
}

// Open returns a pool. It does not connect.
func Open(url string, o Options) (*sql.DB, error) {
	c, err := newConnector(url, o)
	if err != nil {
		return nil, err
	}
	return c.open(cmp.Or(o.Size, 4)), nil
}

func newConnector(url string, o Options) (*connector, error) {
	address, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	timeout := orDefault(o.Timeout)
	c := &connector{address: address, primary: o.Primary, timeout: timeout, timeouts: serverTimeouts(timeout)}
	c.pooler = c.pooler || o.Pooler
	return c, nil
}

func orDefault(timeout time.Duration) time.Duration { return cmp.Or(timeout, 10*time.Second) }

func (c *connector) open(size int) *sql.DB {
	db := sql.OpenDB(c)
	db.SetMaxOpenConns(size)
	db.SetMaxIdleConns(size)
	db.SetConnMaxIdleTime(maxIdleTime)
	return db
}
