package connect

import (
	"context"
	"database/sql/driver"
	"errors"
	"io"
	"net"
	"time"

	"example.com/millrace/internal/postgres"
)

// cancelGrace is for the server to report a cancelled statement.
const cancelGrace = 2 * time.Second

// conn wraps a driver's connection. A cancelled context need not interrupt a read on a network that
// went silent, so every call gets a socket deadline. It also knows when it is of no more use.
type conn struct {
	driver  Conn
	pool    *connector
	socket  net.Conn
	era     int64
	retired bool // It is closed when it comes back to the pool.

	tx       *tx  // nil unless BeginTx has started one
	inTextTx bool // A statement has started a transaction.

	shared    bool   // A pooler is in between.
	setLocal  string // makes the settings that each of its transactions needs
	ownSchema bool   // The URL's search path is not the one that a shared session starts with.

	// unconfirmed is set when a commit has not reached a standby or a worker. The server says so only in a warning.
	unconfirmed error
}

// Raw is for app/pgxdb, which needs its driver's own connection.
func (c *conn) Raw() driver.Conn {
	c.allow(context.Background(), c.limit(context.Background()))
	return c.driver.Raw()
}

func (c *conn) Close() error {
	c.allow(context.Background(), 0)
	return c.driver.Close()
}

func (c *conn) CheckNamedValue(v *driver.NamedValue) error { return c.driver.CheckNamedValue(v) }

func (c *conn) IsValid() bool {
	if v, ok := c.driver.(driver.Validator); ok && !v.IsValid() {
		return false
	}
	return !c.retired && !c.inTextTx && c.era == c.pool.era.Load()
}

func (c *conn) ResetSession(context.Context) error {
	if !c.IsValid() {
		return driver.ErrBadConn
	}
	return nil
}

func (c *conn) Ping(ctx context.Context) error {
	c.allow(ctx, postgres.Promptly)
	if _, err := c.driver.ExecContext(ctx, ";", nil); c.note(err) != nil {
		return driver.ErrBadConn
	}
	return nil
}

func (c *conn) timeout(ctx context.Context) time.Duration {
	switch {
	case c.tx != nil:
		return c.tx.timeout
	case postgres.TimeoutOf(ctx) != 0:
		return postgres.TimeoutOf(ctx)
	}
	return c.pool.options.Timeout
}

// limit is how long one statement may take.
func (c *conn) limit(ctx context.Context) time.Duration { return c.timeout(ctx) + postgres.ServerGrace }

// allow sets the socket deadline: d from now, or just after ctx's if that is sooner.
func (c *conn) allow(ctx context.Context, d time.Duration) {
	deadline := time.Now().Add(d)
	if own, ok := ctx.Deadline(); ok && own.Before(deadline) {
		deadline = own
	}
	_ = c.socket.SetDeadline(deadline.Add(cancelGrace)) // on a closed socket the call itself fails next
}

// hear gets the server's notices and warnings. Those from the middle of a transaction are not about its commit.
func (c *conn) hear(code, file, routine string) {
	if err := postgres.Unconfirmed(code, file, routine); err != nil && c.tx == nil {
		c.unconfirmed = err
	}
}

// note returns a call's real result, and retires connections if that shows them to be of no use.
func (c *conn) note(err error) error {
	if unconfirmed := c.unconfirmed; unconfirmed != nil {
		c.unconfirmed = nil
		return unconfirmed
	}
	if err == nil {
		return nil
	}
	forbidden := postgres.HasCode(err, "25006")
	switch {
	case postgres.IsOversized(err):
		c.retired = true
		c.socket.Close()
		return postgres.ErrOversized
	case forbidden && c.tx != nil && c.tx.readOnly:
		return errors.New(err.Error()) // Without its code, it is not taken for a server that has become a standby.
	case forbidden, errors.As(err, new(*net.OpError)), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, postgres.ErrNotBegun),
		postgres.HasCode(err, "0A000") && postgres.IsTransient(err): // a standby, or a plan from before a migration
		c.pool.era.Add(1)
	}
	return err
}

func (c *conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	return run(ctx, c, query, func(ctx context.Context, alone bool) (driver.Result, error) {
		if alone {
			return c.execAlone(ctx, query, args)
		}
		return c.driver.ExecContext(ctx, query, args)
	})
}

func (c *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	return run(ctx, c, query, func(ctx context.Context, alone bool) (driver.Rows, error) {
		if alone {
			return c.queryAlone(ctx, query, args)
		}
		result, err := c.driver.QueryContext(ctx, query, args)
		if err != nil {
			return nil, err
		}
		return &rows{driverRows: result.(driverRows), conn: c}, nil
	})
}

// run sends a statement. alone says that a pooler is free to give it to any session.
func run[Result any](ctx context.Context, c *conn, query string, send func(ctx context.Context, alone bool) (Result, error)) (Result, error) {
	var none Result
	outside := c.tx == nil && !c.inTextTx
	repeatable, err := c.read(query)
	if err != nil {
		return none, err
	}
	c.allow(ctx, c.limit(ctx))
	if outside && !c.shared && postgres.IsMigrating(ctx) && !c.retired {
		c.retired = true
		if _, err := c.driver.ExecContext(ctx, c.setTimeouts(ctx, "SET"), nil); err != nil {
			return none, c.note(err)
		}
	}
	if postgres.IsUnwatched(ctx) {
		ctx = context.Background()
	}
	result, err := send(ctx, outside && c.shared)
	if outside && repeatable && !c.shared && postgres.MayBeStale(err) { // The driver has forgotten the statement by now.
		result, err = send(ctx, false)
	}
	if err := c.note(err); err != nil {
		return none, err
	}
	return result, nil
}

// read notes what a text is about to do to the session. It is repeatable if nothing of it stays when it fails.
func (c *conn) read(query string) (repeatable bool, err error) {
	if c.tx != nil && !c.tx.migrating {
		if err := postgres.CheckStatement(query); err != nil {
			return false, err
		}
	}
	repeatable = true
	for command := range postgres.Commands(query) {
		switch {
		case command.Is("BEGIN"), command.Is("START"):
			c.inTextTx = c.tx == nil
		case command.EndsTransaction():
			c.inTextTx = c.inTextTx && command.Chains()
		case command.Is("DISCARD"), command.Is("RESET"), command.Is("DEALLOCATE"):
			c.retired = true // It may have lost its settings, or the driver's statements.
		case !command.Is("CALL") && !command.Is("DO"):
			continue
		}
		repeatable = false
	}
	return repeatable, nil
}

func (c *conn) Prepare(query string) (driver.Stmt, error) {
	return c.PrepareContext(context.Background(), query)
}

// PrepareContext leaves it to the driver's connection whether and when the query is prepared.
// COPY is the exception: lib/pq streams its rows through the statement, and gives it no name.
func (c *conn) PrepareContext(ctx context.Context, query string) (driver.Stmt, error) {
	for command := range postgres.Commands(query) {
		if !command.Is("COPY") {
			break
		}
		if _, err := c.read(query); err != nil {
			return nil, err
		}
		c.allow(ctx, c.limit(ctx))
		return c.driver.PrepareContext(ctx, query)
	}
	return statement{c, query}, nil
}

// statement runs as its query would by itself.
type statement struct {
	conn  *conn
	query string
}

func (s statement) ExecContext(ctx context.Context, args []driver.NamedValue) (driver.Result, error) {
	return s.conn.ExecContext(ctx, s.query, args)
}

func (s statement) QueryContext(ctx context.Context, args []driver.NamedValue) (driver.Rows, error) {
	return s.conn.QueryContext(ctx, s.query, args)
}

func (statement) Close() error  { return nil }
func (statement) NumInput() int { return -1 }

// Package sql calls only the forms with a context.
func (statement) Exec([]driver.Value) (driver.Result, error) { return nil, errors.ErrUnsupported }
func (statement) Query([]driver.Value) (driver.Rows, error)  { return nil, errors.ErrUnsupported }
