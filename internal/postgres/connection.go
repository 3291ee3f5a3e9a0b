package postgres

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"sync/atomic"
	"time"
)

var (
	errSilent       = fmt.Errorf("the database did not answer in time: %w", driver.ErrBadConn)
	errNoConnection = fmt.Errorf("the pool gave no connection in %s, so all are in use or the server is away: %w", DefaultTimeout, driver.ErrBadConn)
)

// connection is one that has been taken from the pool for a transaction.
//
// When a network goes silent, a read waits for as long as TCP does. Our own pools have deadlines on their sockets.
// On an owner's pool a watchdog drops the connection: pgx gives up once its context ends, and lib/pq once it is closed.
type connection struct {
	*sql.Conn
	timeout time.Duration
	release func() // It may be called twice.

	work    context.Context // the caller's, which also ends when the connection is dropped
	session context.Context // the transaction's, which ends with work until detach is called
	detach  func() bool
	attach  func() // undoes that
	cancel  func()

	watchdog *time.Timer // nil on our own pools
	pq       driver.Conn // lib/pq's, on an owner's pool

	silent    atomic.Bool
	oversized atomic.Bool
	released  atomic.Bool
	dropped   atomic.Bool
}

func (db *DB) connect(ctx context.Context, k kind) (*connection, error) {
	free, err := db.share.take(ctx, k)
	if err != nil {
		return nil, err
	}
	conn, err := db.takeConn(ctx)
	if err != nil {
		free()
		return nil, err
	}
	c := &connection{Conn: conn, timeout: db.timeoutIn(ctx)}
	work, endWork := context.WithCancel(ctx)
	session, endSession := context.WithCancel(WithTimeout(context.WithoutCancel(ctx), c.timeout))
	c.work, c.session = work, session
	c.detach = context.AfterFunc(ctx, endSession)
	c.attach = func() {
		c.detach()
		c.detach = context.AfterFunc(ctx, endSession)
	}
	c.cancel = func() {
		endSession()
		endWork()
	}
	if !db.own {
		c.watch()
	}
	c.release = sync.OnceFunc(func() {
		c.close()
		free()
	})
	return c, nil
}

// takeConn does not wait for an owner's pool for ever, since lib/pq ignores the context while it logs in.
func (db *DB) takeConn(ctx context.Context) (*sql.Conn, error) {
	if db.own {
		return db.pool.Conn(ctx)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, DefaultTimeout, errNoConnection)
	defer cancel()
	type result struct {
		conn *sql.Conn
		err  error
	}
	taken := make(chan result)
	over := make(chan struct{})
	go func() {
		defer close(over)
		conn, err := db.pool.Conn(ctx)
		if err != nil && ctx.Err() != nil {
			return
		}
		select {
		case taken <- result{conn, err}:
		case <-ctx.Done():
			if err == nil {
				conn.Close()
			}
		}
	}()
	select {
	case r := <-taken:
		return r.conn, r.err
	case <-ctx.Done():
	}
	select { // On a sound network, the pool has its connection back before the caller goes on.
	case <-over:
	case <-time.After(time.Second):
	}
	return nil, context.Cause(ctx)
}

func (c *connection) watch() {
	_ = c.raw(func(driverConn any) error {
		if reflect.Indirect(reflect.ValueOf(driverConn)).Type().PkgPath() == "github.com/lib/pq" {
			c.pq, _ = driverConn.(driver.Conn)
		}
		return nil
	})
	c.watchdog = time.AfterFunc(Promptly, func() {
		if !c.released.Load() { // A handler that was left behind can set it again.
			c.silent.Store(true)
			c.drop()
		}
	})
}

// limit is how long a statement may go unanswered. By then the server would have ended it, and said so.
func (c *connection) limit() time.Duration { return c.timeout + ServerGrace + Promptly }

func (c *connection) expectReply(within time.Duration) {
	if c.watchdog != nil {
		c.watchdog.Reset(within)
	}
}

// drop interrupts whatever the connection is doing, and keeps it from being used again.
func (c *connection) drop() {
	if c.dropped.Swap(true) {
		return
	}
	if c.pq != nil {
		c.pq.Close()
	}
	c.cancel()
}

// dropAfter drops an owner's connection to a server that has become a standby, so that the pool looks for the primary.
// It also drops one whose driver counts on statements that are gone.
func (c *connection) dropAfter(err error) {
	if c.watchdog != nil && (isReadOnly(err) || HasCode(err, noSuchStatement)) {
		c.drop()
	}
	c.dropIfOversized(err)
}

// dropIfOversized must come before the next statement, even ROLLBACK.
// lib/pq would take the rest of that error for a reply of any length.
func (c *connection) dropIfOversized(err error) {
	if IsOversized(err) {
		c.oversized.Store(true)
		c.drop()
	}
}

// explain replaces an error that says nothing of its cause.
func (c *connection) explain(err error) error {
	switch {
	case c.oversized.Load():
		return ErrOversized
	case c.silent.Load():
		return errSilent
	case isReadOnly(err) && !errors.Is(err, ErrReadOnly):
		return fmt.Errorf("%w (%w)", ErrReadOnly, err)
	}
	return err
}

func (c *connection) close() {
	c.detach()
	c.released.Store(true)
	if c.watchdog != nil && !c.watchdog.Stop() {
		c.dropped.Store(true) // The watchdog may be about to close it, so nobody else must get it.
	}
	if c.dropped.Load() {
		_ = c.Raw(func(any) error { return driver.ErrBadConn }) // This is how package sql is told not to use it again.
	}
	c.Close()
	c.cancel()
}

// raw gives use the driver's own connection, from under any wrapper that can be asked for it, as otelsql's and ours can.
// Package sql would close the connection after a panic or an ErrBadConn, and wait for the transaction for ever.
func (c *connection) raw(use func(driverConn any) error) (err error) {
	var panicked any
	if closed := c.Raw(func(driverConn any) error {
		defer func() { panicked = recover() }()
		if wrapper, ok := driverConn.(interface{ Raw() driver.Conn }); ok {
			driverConn = wrapper.Raw()
		}
		err = use(driverConn)
		return nil
	}); closed != nil {
		return sql.ErrTxDone
	}
	if panicked != nil {
		panic(panicked)
	}
	return err
}
