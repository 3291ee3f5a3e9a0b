package postgres

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"
)

// warmFor is how long after its last use a connection is taken to be alive. Any other sends its
// BEGIN at once, because package sql tries another connection if that fails, and not if a statement does.
const warmFor = time.Second

func (c *conn) BeginTx(ctx context.Context, opts driver.TxOptions) (driver.Tx, error) {
	setLocal, limit := c.setLocal, c.limit
	if c.pool.migrating {
		setLocal = append(slices.Clip(setLocal), "SET LOCAL lock_timeout = "+milliseconds(maxLockWait))
	}
	if timeout, ok := ctx.Value(timeoutKey{}).(time.Duration); ok {
		setLocal = slices.Concat(c.setLocal, serverTimeouts(timeout).statements("SET LOCAL"))
		limit = timeout + serverGrace
	}
	usual := driver.TxOptions{Isolation: driver.IsolationLevel(sql.LevelReadCommitted)}
	if ctx.Value(beginLaterKey{}) != nil && opts == usual && time.Since(c.usedAt) < warmFor {
		c.holdBegin("BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE", setLocal)
	} else {
		c.allow(ctx, promptly)
		// database/sql still rolls the transaction back if ctx ends before the commit begins.
		if _, err := c.pqConn.BeginTx(context.WithoutCancel(ctx), opts); err != nil {
			return nil, c.note(err)
		}
		c.holdAll(setLocal)
	}
	c.inTx = true
	c.readOnly = opts.ReadOnly
	c.limit = limit
	return tx{c}, nil
}

func (c *conn) holdBegin(begin string, setLocal []string) {
	c.pipeline.hold(begin, "", nil)
	c.pipeline.begins = true
	c.holdAll(setLocal)
}

func (c *conn) holdAll(statements []string) {
	for _, statement := range statements {
		c.pipeline.hold(statement, "", nil)
	}
}

// mayHold reports whether a statement travels with the next. While BEGIN is held, nothing else that is held writes.
func (c *conn) mayHold(ctx context.Context, query string, args []driver.NamedValue) bool {
	if c.pipeline.begins {
		return len(args) == 0 && strings.HasPrefix(query, "SET LOCAL ") && !strings.Contains(query, ";")
	}
	return c.inTx && ctx.Value(laterKey{}) != nil && canHold(args)
}

var endsTransaction = regexp.MustCompile(`(?i)^\s*(COMMIT|END|ABORT|ROLLBACK)(\s+(WORK|TRANSACTION))?\s*(;|$)`)

// refuseEnd keeps a handler from committing half of its work with the marker by a statement.
func (c *conn) refuseEnd(query string) error {
	if c.inTx && !c.pool.migrating && endsTransaction.MatchString(query) {
		return errors.New("a statement may not end the transaction that it runs in")
	}
	return nil
}

type tx struct{ conn *conn }

func (t tx) Commit() error {
	defer t.end()
	if t.conn.pipeline.begins {
		return nil
	}
	if t.conn.citus && !t.conn.readOnly {
		t.conn.pipeline.hold(inTwoPhases, "", nil)
	}
	t.conn.committing = true
	t.conn.allow(context.Background(), t.conn.limit)
	return t.conn.note(t.conn.Commit())
}

func (t tx) Rollback() error {
	defer t.end()
	if neverBegan := t.conn.pipeline.drop(); neverBegan {
		return nil
	}
	t.conn.allow(context.Background(), promptly)
	return t.conn.note(t.conn.Rollback())
}

func (t tx) end() {
	t.conn.pipeline.drop()
	t.conn.inTx = false
	t.conn.committing = false
	t.conn.readOnly = false
	t.conn.limit = t.conn.timeout + serverGrace
}
