package postgres

import (
	"context"
	"database/sql/driver"
	"errors"
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/lib/pq"
)

// This file wraps lib/pq for two reasons. A cancelled context does not interrupt
// its read on a network that went silent, so every call gets a socket deadline.
// And it spends two round trips on a query with arguments, so statements are
// prepared once per connection.

const (
	promptly      = 5 * time.Second // for what a healthy server answers at once
	cancelGrace   = 2 * time.Second // for the server to report a cancelled statement
	maxStatements = 256             // per connection; further ones run unprepared
)

type connector struct {
	cfg      pq.Config
	pooler   bool
	setLocal string
	limit    time.Duration

	// era grows when a connection proves silent or its statements stale. Older
	// connections are then dropped together, not found out one by one.
	era atomic.Int64
}

func (*connector) Driver() driver.Driver { return pq.Driver{} }

func (c *connector) Connect(ctx context.Context) (driver.Conn, error) {
	inner, err := pq.NewConnectorConfig(c.cfg.Clone())
	if err != nil {
		return nil, err
	}
	d := &dialer{}
	inner.Dialer(d)
	opened, err := inner.Connect(ctx)
	if err != nil {
		return nil, connectError{err}
	}
	d.connected = true
	return &conn{pqConn: opened.(pqConn), pool: c, socket: d.socket, era: c.era.Load(), prepared: map[string]pqStmt{}}, nil
}

// dialer remembers one connection's socket. Later dials are cancel requests.
type dialer struct {
	socket    net.Conn
	connected bool
}

func (d *dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialTimeout(network, address, promptly)
}

func (d *dialer) DialTimeout(network, address string, timeout time.Duration) (net.Conn, error) {
	socket, err := net.DialTimeout(network, address, timeout)
	if err == nil && d.connected {
		time.AfterFunc(cancelGrace, func() { socket.Close() })
	} else if err == nil {
		d.socket = socket
	}
	return socket, err
}

type pqConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.ConnPrepareContext
	driver.ExecerContext
	driver.QueryerContext
	driver.NamedValueChecker
	driver.Pinger
	driver.Validator
}

type pqStmt interface {
	driver.StmtExecContext
	driver.StmtQueryContext
}

type conn struct {
	pqConn
	pool     *connector
	socket   net.Conn
	era      int64
	prepared map[string]pqStmt
}

// allow sets the socket deadline: d from now, or just after ctx's if that is sooner.
func (c *conn) allow(ctx context.Context, d time.Duration) {
	deadline := time.Now().Add(d)
	if own, ok := ctx.Deadline(); ok && own.Before(deadline) {
		deadline = own
	}
	_ = c.socket.SetDeadline(deadline.Add(cancelGrace)) // on a closed socket the call itself fails next
}

func (c *conn) note(err error) error {
	if errors.Is(err, os.ErrDeadlineExceeded) || isStalePlan(err) {
		c.pool.era.Add(1)
	}
	return err
}

func (c *conn) IsValid() bool { return c.era == c.pool.era.Load() && c.pqConn.IsValid() }

func (c *conn) ResetSession(ctx context.Context) error {
	if !c.IsValid() {
		return driver.ErrBadConn
	}
	c.allow(ctx, c.pool.limit)
	return nil
}

func (c *conn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	c.allow(ctx, promptly)
	inner, err := c.pqConn.BeginTx(ctx, opts)
	if err != nil {
		return nil, c.note(err)
	}
	if c.pool.pooler {
		if _, err := c.pqConn.ExecContext(ctx, c.pool.setLocal, nil); err != nil {
			return nil, errors.Join(c.note(err), inner.Rollback())
		}
	}
	return tx{inner, c}, nil
}

func (c *conn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	c.allow(ctx, c.pool.limit)
	return c.pqConn.PrepareContext(ctx, query)
}

func (c *conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (result driver.Result, err error) {
	stmt, err := c.statement(ctx, query, args)
	if stmt != nil {
		result, err = stmt.ExecContext(ctx, args)
	} else if err == nil {
		result, err = c.pqConn.ExecContext(ctx, query, args)
	}
	return result, c.note(err)
}

func (c *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (rows driver.Rows, err error) {
	stmt, err := c.statement(ctx, query, args)
	if stmt != nil {
		rows, err = stmt.QueryContext(ctx, args)
	} else if err == nil {
		rows, err = c.pqConn.QueryContext(ctx, query, args)
	}
	return rows, c.note(err)
}

// statement readies the connection for query, and returns its prepared form,
// or nil if it should run unprepared.
func (c *conn) statement(ctx context.Context, query string, args []driver.NamedValue) (pqStmt, error) {
	c.allow(ctx, c.pool.limit)
	if stmt, ok := c.prepared[query]; ok || len(args) == 0 || c.pool.pooler || len(c.prepared) >= maxStatements {
		return stmt, nil
	}
	stmt, err := c.pqConn.PrepareContext(ctx, query)
	if err != nil {
		return nil, err
	}
	c.prepared[query] = stmt.(pqStmt)
	return c.prepared[query], nil
}

type tx struct {
	driver.Tx
	conn *conn
}

func (t tx) Commit() error {
	t.conn.allow(context.Background(), t.conn.pool.limit)
	return t.conn.note(t.Tx.Commit())
}

func (t tx) Rollback() error {
	t.conn.allow(context.Background(), promptly)
	return t.conn.note(t.Tx.Rollback())
}
