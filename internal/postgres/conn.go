package postgres

import (
	"context"
	"database/sql/driver"
	"errors"
	"maps"
	"net"
	"os"
	"strings"
	"time"

	"github.com/lib/pq"
)

// This file wraps lib/pq's connection for three reasons. A cancelled context does
// not interrupt its read on a network that went silent, so every call gets a
// socket deadline. It spends two round trips on a query with arguments, so
// statements are prepared once per connection. And it cancels a commit when the
// context ends, so that a commit which no standby has would pass for a success.

const (
	promptly      = 5 * time.Second // for what a healthy server answers at once
	cancelGrace   = 2 * time.Second // for the server to report a cancelled statement
	maxStatements = 256             // per connection; further ones run unprepared
	maxArguments  = 100             // A statement with more lists its rows, so its text is large and seldom comes again.
)

type pqConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.Tx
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
	pipeline *pipeline
	era      int64
	prepared map[string]pqStmt
	timeout  time.Duration // what the session's settings are made for
	limit    time.Duration // for one statement
	inTx     bool
	readOnly bool // The transaction asked to be.

	serverInTx func() bool
	usedAt     time.Time // when it last came back to its budget
	lost       bool      // The server or the network has ended it.

	shared     bool // A pooler is in between.
	citus      bool
	committing bool
	settings   settings
	setLocal   []string // makes those that each transaction must make itself
	ownSchema  bool     // The URL's search path is not the one that a shared session starts with.

	// incomplete is set when a commit has not reached a standby or a worker. The server says so only in a warning.
	incomplete error
}

// allow sets the socket deadline: d from now, or just after ctx's if that is sooner.
func (c *conn) allow(ctx context.Context, d time.Duration) {
	deadline := time.Now().Add(d)
	if own, ok := ctx.Deadline(); ok && own.Before(deadline) {
		deadline = own
	}
	_ = c.socket.SetDeadline(deadline.Add(cancelGrace)) // on a closed socket the call itself fails next
}

// hear gets the server's notices and warnings.
func (c *conn) hear(notice *pq.Error) {
	isWarning := notice.Code != "00000" // Its severity would be in the server's language.
	switch {
	case notice.Routine == "SyncRepWaitForLSN":
		c.incomplete = errUnreplicated
	case c.citus && c.committing && isWarning && strings.HasPrefix(notice.File, "remote_"):
		c.incomplete = errHalfCommitted
	}
}

// note returns a call's real result, and retires the pool's connections if that shows them to be of no use.
func (c *conn) note(err error) error {
	if incomplete := c.incomplete; incomplete != nil {
		c.incomplete = nil
		return incomplete
	}
	if err == nil {
		return nil
	}
	if c.readOnly && isForbiddenWrite(err) {
		return errors.New(err.Error()) // Without its code, it is not taken for a server that has become a standby.
	}
	if errors.Is(err, os.ErrDeadlineExceeded) || isStalePlan(err) || isReadOnly(err) {
		c.pool.era.Add(1)
	}
	c.lost = c.lost || errors.Is(err, driver.ErrBadConn) || errors.As(err, new(*net.OpError))
	return err
}

func (c *conn) IsValid() bool {
	return c.era == c.pool.era.Load() && c.pqConn.IsValid() && !c.pipeline.failed && !c.serverInTx()
}

func (c *conn) Ping(ctx context.Context) error {
	c.allow(ctx, c.limit)
	return c.note(c.pqConn.Ping(ctx))
}

func (c *conn) planSetLocal() {
	switch {
	case c.shared:
		c.setLocal = c.settings.statements("SET LOCAL")
	case c.citus: // Only a SET LOCAL reaches the workers.
		forWorkers := settings{"lock_timeout": c.settings["lock_timeout"], "synchronous_commit": c.settings["synchronous_commit"]}
		c.setLocal = forWorkers.statements("SET LOCAL")
	}
}

// setTimeout readies the connection for another user of its budget.
func (c *conn) setTimeout(ctx context.Context, timeout time.Duration) error {
	if timeout = orDefault(timeout); timeout == c.timeout {
		return nil
	}
	maps.Copy(c.settings, serverTimeouts(timeout))
	c.planSetLocal()
	if !c.shared {
		c.allow(ctx, promptly)
		if _, err := c.pqConn.ExecContext(ctx, script(serverTimeouts(timeout).statements("SET")), nil); err != nil {
			return c.note(err)
		}
	}
	c.timeout = timeout
	c.limit = timeout + serverGrace
	return nil
}

func (c *conn) ResetSession(context.Context) error {
	if !c.IsValid() {
		return driver.ErrBadConn
	}
	return nil
}

func (c *conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (result driver.Result, err error) {
	stmt, err := c.prepare(ctx, query, args)
	switch {
	case err != nil:
	case c.mayHold(ctx, query, args):
		var name string
		if stmt != nil {
			name = nameOf(stmt)
		}
		c.pipeline.hold(query, name, args)
		result = driver.ResultNoRows
	case stmt != nil:
		result, err = stmt.ExecContext(forDriver(ctx), args)
	case c.betweenSessions():
		result, err = c.execAlone(ctx, query, args)
	default:
		result, err = c.pqConn.ExecContext(ctx, query, args)
	}
	return result, c.note(err)
}

func (c *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (rows driver.Rows, err error) {
	stmt, err := c.prepare(ctx, query, args)
	switch {
	case err != nil:
	case stmt != nil:
		rows, err = stmt.QueryContext(forDriver(ctx), args)
	case c.betweenSessions():
		rows, err = c.queryAlone(ctx, query, args)
	default:
		rows, err = c.pqConn.QueryContext(ctx, query, args)
	}
	return rows, c.note(err)
}

// prepare readies the connection for query, and returns its prepared form,
// or nil if it should run unprepared.
func (c *conn) prepare(ctx context.Context, query string, args []driver.NamedValue) (pqStmt, error) {
	c.allow(ctx, c.limit)
	if stmt, ok := c.prepared[query]; ok {
		return stmt, nil
	}
	if len(args) == 0 {
		return nil, c.refuseEnd(query)
	}
	if c.shared || len(c.prepared) >= maxStatements || len(args) > maxArguments {
		return nil, nil
	}
	stmt, err := c.pqConn.PrepareContext(ctx, query)
	if err != nil {
		return nil, err
	}
	c.prepared[query] = stmt.(pqStmt)
	return c.prepared[query], nil
}
