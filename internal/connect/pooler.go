package connect

import (
	"context"
	"database/sql/driver"
	"fmt"

	"example.com/millrace/internal/postgres"
)

// Behind a pooler, each transaction may run in another session, which other clients use too. So a shared
// connection keeps nothing in its session and relies on nothing there. It prepares no statement
// under a name, and makes its settings in each transaction. A statement outside any gets
// one of its own, which also holds one session for the two steps in which a driver sends its arguments.

func (c *conn) settingsAlone(ctx context.Context) string {
	return c.setLocal + c.setTimeouts(ctx, "SET LOCAL")
}

func (c *conn) execAlone(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	if len(args) > 0 {
		end, err := c.beginAlone(ctx)
		if err != nil {
			return nil, err
		}
		result, err := c.driver.ExecContext(ctx, query, args)
		return result, end(err)
	}
	result, err := c.driver.ExecContext(ctx, c.settingsAlone(ctx)+query, nil) // Statements that are sent together are one transaction.
	if refusesTransaction := postgres.HasCode(err, "25001", "2D000"); !refusesTransaction {
		return result, err
	}
	if c.ownSchema {
		return nil, fmt.Errorf("%w, and a pooler keeps the URL's search_path only in one; "+
			"remove it from the URL, and run ALTER ROLE ... SET search_path instead", err)
	}
	return c.driver.ExecContext(ctx, query, nil)
}

func (c *conn) queryAlone(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	end, err := c.beginAlone(ctx)
	if err != nil {
		return nil, err
	}
	result, err := c.driver.QueryContext(ctx, query, args)
	if err != nil {
		return nil, end(err)
	}
	return &rows{driverRows: result.(driverRows), conn: c, end: end}, nil
}

// beginAlone starts a transaction for one statement. Give end that statement's error.
func (c *conn) beginAlone(ctx context.Context) (end func(error) error, err error) {
	begun, err := c.driver.BeginWith(context.WithoutCancel(ctx), "BEGIN;"+c.settingsAlone(ctx))
	if err != nil {
		c.retired = true
		return nil, err
	}
	return func(failure error) error {
		c.allow(context.Background(), c.limit(ctx))
		if failure == nil {
			return begun.Commit()
		}
		failure = c.note(failure) // This closes a connection that could not read the reply.
		_ = begun.Rollback()
		return failure
	}, nil
}
