package pqdb

import (
	"context"
	"database/sql/driver"
	"slices"
	"time"

	"example.com/millrace/internal/postgres"
)

const (
	maxStatements = 256 // per connection; further ones run unprepared
	maxArguments  = 100 // A statement with more lists its rows, so its text is large and seldom comes again.
)

type pqConn interface {
	driver.Conn
	driver.Tx
	driver.ConnPrepareContext
	driver.ExecerContext
	driver.QueryerContext
	driver.NamedValueChecker
	driver.Validator
}

type pqStmt interface {
	driver.Stmt
	driver.StmtExecContext
	driver.StmtQueryContext
}

// conn prepares each statement once, since lib/pq spends two round trips on a query with arguments.
type conn struct {
	pqConn
	shared   bool
	prepared map[string]pqStmt // nil for one that must run unprepared
}

func (c *conn) Raw() driver.Conn { return c.pqConn }

func (c *conn) BeginWith(ctx context.Context, text string) (driver.Tx, error) {
	if _, err := c.pqConn.ExecContext(ctx, text, nil); err != nil {
		return nil, err
	}
	return c.pqConn, nil
}

func (c *conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	stmt, err := c.prepare(ctx, query, args)
	if err != nil {
		return nil, err
	}
	if stmt == nil {
		return c.pqConn.ExecContext(ctx, query, args)
	}
	result, err := stmt.ExecContext(ctx, args)
	c.forgetIfStale(query, err)
	return result, err
}

func (c *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	stmt, err := c.prepare(ctx, query, args)
	if err != nil {
		return nil, err
	}
	if stmt == nil {
		return c.pqConn.QueryContext(ctx, query, args)
	}
	rows, err := stmt.QueryContext(ctx, args)
	c.forgetIfStale(query, err)
	return rows, err
}

// prepare returns a query's prepared form, or nil if it should run unprepared.
func (c *conn) prepare(ctx context.Context, query string, args []driver.NamedValue) (pqStmt, error) {
	if stmt, ok := c.prepared[query]; ok {
		return stmt, nil
	}
	if len(args) == 0 {
		for command := range postgres.Commands(query) {
			if command.Is("DEALLOCATE") || command.Is("DISCARD") {
				clear(c.prepared)
			}
		}
	}
	if len(args) == 0 || len(args) > maxArguments || c.shared || len(c.prepared) >= maxStatements {
		return nil, nil
	}
	opened, err := c.PrepareContext(ctx, query)
	if err != nil {
		return nil, err
	}
	stmt, _ := opened.(pqStmt)
	rounds, err := c.roundsArguments(ctx, query, args)
	if err != nil {
		return nil, err
	}
	if rounds {
		stmt, err = nil, opened.Close()
	}
	c.prepared[query] = stmt
	return stmt, err
}

// roundsArguments reports whether a statement has a parameter whose type takes a number or a time by cutting it short.
// It would go on doing so after its column had been widened, and no error would tell.
func (c *conn) roundsArguments(ctx context.Context, query string, args []driver.NamedValue) (bool, error) {
	if !slices.ContainsFunc(args, isNumberOrTime) {
		return false, nil
	}
	result, err := c.pqConn.ExecContext(ctx, `
		SELECT FROM pg_prepared_statements WHERE statement = $1 AND parameter_types && '{real,date,time,timestamp}'`,
		[]driver.NamedValue{{Ordinal: 1, Value: query}})
	if err != nil {
		return false, err
	}
	rows, err := result.RowsAffected()
	return rows > 0, err
}

func isNumberOrTime(arg driver.NamedValue) bool {
	switch arg.Value.(type) {
	case float64, time.Time:
		return true
	}
	return false
}

// forgetIfStale lets the next run of a statement prepare it anew.
func (c *conn) forgetIfStale(query string, err error) {
	if !postgres.MayBeStale(err) {
		return
	}
	_ = c.prepared[query].Close() // If that fails, the connection is no longer valid.
	delete(c.prepared, query)
	if postgres.HasCode(err, "26000") { // A function has deallocated it, and the others with it.
		clear(c.prepared)
	}
}
