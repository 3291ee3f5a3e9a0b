package connect

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"time"

	"example.com/millrace/internal/postgres"
)

var isolations = map[sql.IsolationLevel]string{
	sql.LevelDefault:         "",
	sql.LevelReadUncommitted: " ISOLATION LEVEL READ UNCOMMITTED",
	sql.LevelReadCommitted:   " ISOLATION LEVEL READ COMMITTED",
	sql.LevelRepeatableRead:  " ISOLATION LEVEL REPEATABLE READ",
	sql.LevelSerializable:    " ISOLATION LEVEL SERIALIZABLE",
}

type tx struct {
	driver    driver.Tx
	conn      *conn
	timeout   time.Duration
	readOnly  bool
	migrating bool
}

func (c *conn) Begin() (driver.Tx, error) { return c.BeginTx(context.Background(), driver.TxOptions{}) }

// BeginTx sends BEGIN and whatever settings the session lacks as one text.
func (c *conn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	isolation, known := isolations[sql.IsolationLevel(opts.Isolation)]
	if !known {
		return nil, fmt.Errorf("PostgreSQL has no isolation level %s", sql.IsolationLevel(opts.Isolation))
	}
	access := " READ WRITE" // A standby refuses this at once.
	if opts.ReadOnly {
		access = " READ ONLY"
	}
	t := &tx{conn: c, timeout: c.timeout(ctx), readOnly: opts.ReadOnly, migrating: postgres.IsMigrating(ctx)}
	text := "BEGIN" + isolation + access
	if c.shared || t.timeout != c.pool.options.Timeout {
		text += ";" + c.setLocal + postgres.SetTimeouts("SET LOCAL", t.timeout)
	}
	c.allow(ctx, postgres.Promptly)
	// The driver must not cancel the commit. Package sql still rolls back if ctx ends before that begins.
	var err error
	if t.driver, err = c.driver.BeginWith(context.WithoutCancel(ctx), text); err != nil {
		c.retired = true
		if postgres.HasCode(err, "57P01") || postgres.Code(err) == "" {
			c.pool.era.Add(1) // The server may have restarted, and each idle connection would then fail one use.
		}
		return nil, c.note(err)
	}
	c.tx = t
	return t, nil
}

// setTimeouts is for a statement outside a transaction. A transaction of a migration soon gives up on a lock, since consumers
// queue behind it and it can be tried again. A statement outside one waits, since giving up would leave it half done.
func (c *conn) setTimeouts(ctx context.Context, set string) string {
	timeouts := postgres.SetTimeouts(set, c.timeout(ctx))
	if postgres.IsMigrating(ctx) {
		timeouts += set + " lock_timeout = 0;"
	}
	return timeouts
}

func (t *tx) Commit() error { return t.end(t.timeout+postgres.ServerGrace, t.driver.Commit) }

func (t *tx) Rollback() error { return t.end(postgres.Promptly, t.driver.Rollback) }

func (t *tx) end(limit time.Duration, send func() error) error {
	t.conn.tx = nil
	t.conn.allow(context.Background(), limit)
	return t.conn.note(send())
}
