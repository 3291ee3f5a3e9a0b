package postgres

import (
	"cmp"
	"context"
	"database/sql/driver"
	"fmt"
	"slices"
	"strings"

	"github.com/lib/pq"
)

// Behind a pooler, each transaction may run in another session, which other clients use too. So a shared
// connection keeps nothing in its session and relies on nothing there. It prepares no statement
// under a name, and makes its settings in each transaction. A statement outside any gets
// one of its own, which also holds one session for the two steps in which the driver sends its arguments.

// betweenSessions reports whether the pooler is free to give the next message to any session.
func (c *conn) betweenSessions() bool { return c.shared && !c.inTx && !c.serverInTx() }

// setLocalInText makes the settings in front of another statement, in one text. Citus must
// not pass these on, because it would send its workers the whole text.
func (c *conn) setLocalInText() string {
	return script(slices.DeleteFunc(slices.Clone(c.setLocal), func(set string) bool { return strings.Contains(set, passOnSettings) }))
}

func (c *conn) execAlone(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	if len(args) > 0 {
		c.holdBegin("BEGIN", c.setLocal)
		result, err := c.pqConn.ExecContext(ctx, query, args)
		return result, c.endAlone(err)
	}
	result, err := c.pqConn.ExecContext(ctx, c.setLocalInText()+query, nil) // Statements that are sent together are one transaction.
	refusesTransaction := pq.As(err, "25001", "2D000") != nil
	if !refusesTransaction {
		return result, err
	}
	if c.ownSchema {
		return nil, fmt.Errorf("%w, and a pooler keeps the URL's search_path only in one; "+
			"remove it from the URL, and run ALTER ROLE ... SET search_path instead", err)
	}
	return c.pqConn.ExecContext(ctx, query, nil)
}

func (c *conn) queryAlone(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	if len(args) == 0 {
		return c.pqConn.QueryContext(ctx, c.setLocalInText()+query, nil)
	}
	c.holdBegin("BEGIN", c.setLocal)
	rows, err := c.pqConn.QueryContext(ctx, query, args)
	if err != nil {
		return nil, c.endAlone(err)
	}
	return committingRows{rows.(pqRows), c}, nil
}

func (c *conn) endAlone(failure error) error {
	if c.pipeline.drop() {
		return failure
	}
	end := "COMMIT"
	if failure != nil {
		end = "ROLLBACK"
	}
	c.allow(context.Background(), c.limit)
	_, err := c.pqConn.ExecContext(context.Background(), end, nil)
	return cmp.Or(failure, err)
}

type pqRows interface {
	driver.RowsNextResultSet
	driver.RowsColumnTypeDatabaseTypeName
	driver.RowsColumnTypeLength
	driver.RowsColumnTypePrecisionScale
	driver.RowsColumnTypeScanType
}

// committingRows ends its query's transaction when it is closed.
type committingRows struct {
	pqRows
	conn *conn
}

func (r committingRows) Close() error { return r.conn.note(r.conn.endAlone(r.pqRows.Close())) }
