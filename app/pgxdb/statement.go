package pgxdb

import (
	"context"
	"database/sql/driver"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"example.com/millrace/internal/postgres"
)

const (
	maxStatements = 512  // as many as pgx keeps prepared
	maxArguments  = 100  // A statement with more lists its rows, so its text is large and seldom comes again.
	maxLiteral    = 4096 // So does a longer text that has no arguments.
)

// statement is what a connection knows of a text that it has run.
type statement struct {
	rounds  bool // It must not stay prepared.
	isWrite bool // It may be held.

	// A query may go with what is held if it has columns. They are looked at the first time that it runs.
	columns      *columns
	needsColumns bool
}

// statements are by their text.
type statements map[string]*statement

// statementsOf keeps them with pgx's connection, which an owner's pool lends anew for each transaction.
func statementsOf(native *pgx.Conn) statements {
	const key = "millrace: statements"
	data := native.PgConn().CustomData()
	if data[key] == nil {
		data[key] = statements{}
	}
	return data[key].(statements)
}

// meet gets to know a statement, and reports whether it must run unprepared. Nothing may be held.
func (c *conn) meet(ctx context.Context, query string, firstArgument any, arguments int) (unprepared bool, err error) {
	if isOption(firstArgument) {
		return false, nil // The owner has chosen how it runs, or this is not yet the text that will be sent.
	}
	if arguments > maxArguments {
		return c.keepsStatements, nil
	}
	if arguments == 0 && len(query) > maxLiteral {
		return false, nil
	}
	if known := c.known[query]; known != nil {
		return known.rounds, nil
	}
	met := &statement{isWrite: isOne(query, isHoldable)}
	met.needsColumns = met.isWrite || isOne(query, func(c postgres.Command) bool { return c.Is("SELECT") })
	if c.keepsStatements && arguments > 0 {
		if met.rounds, err = c.roundsArguments(ctx, query); err != nil {
			return false, err
		}
	}
	if len(c.known) == maxStatements {
		clear(c.known)
	}
	c.known[query] = met
	return met.rounds, nil
}

func isOption(argument any) bool {
	switch argument.(type) {
	case pgx.QueryExecMode, pgx.QueryRewriter, pgx.QueryResultFormats, pgx.QueryResultFormatsByOID:
		return true
	}
	return false
}

// isOne reports whether a text has one statement, and that is of a kind.
func isOne(text string, ofKind func(postgres.Command) bool) bool {
	commands := slices.DeleteFunc(slices.Collect(postgres.Commands(text)), func(c postgres.Command) bool { return c == postgres.Command{} })
	return len(commands) == 1 && ofKind(commands[0])
}

var roundingTypes = []uint32{pgtype.Float4OID, pgtype.DateOID, pgtype.TimeOID, pgtype.TimestampOID}

// roundsArguments reports whether a statement has a parameter whose type takes a number or a time by cutting it short.
// If it stayed prepared, it would go on doing so after its column had been widened, and no error would tell.
func (c *conn) roundsArguments(ctx context.Context, query string) (bool, error) {
	described, err := c.native.PgConn().Prepare(ctx, "", query, nil)
	if err != nil {
		return false, err
	}
	return slices.ContainsFunc(described.ParamOIDs, func(oid uint32) bool { return slices.Contains(roundingTypes, oid) }), nil
}

// withMode puts pgx's option for running a statement unprepared in front of its arguments, if it needs that.
func (c *conn) withMode(ctx context.Context, query string, args []any) ([]any, error) {
	if len(args) == 0 {
		return args, nil
	}
	unprepared, err := c.meet(ctx, query, args[0], len(args))
	if unprepared {
		args = slices.Concat([]any{pgx.QueryExecModeDescribeExec}, args)
	}
	return args, err
}

// withModeNamed is [conn.withMode] for the arguments of package sql.
func (c *conn) withModeNamed(ctx context.Context, query string, args []driver.NamedValue) ([]driver.NamedValue, error) {
	var first any
	if len(args) > 0 {
		first = args[0].Value
	}
	unprepared, err := c.meet(ctx, query, first, len(args))
	if unprepared {
		args = slices.Concat([]driver.NamedValue{{Value: pgx.QueryExecModeDescribeExec}}, args)
	}
	return args, err
}

// forgetDeallocated empties pgx's list of prepared statements after a text that has dropped the server's.
func (c *conn) forgetDeallocated(ctx context.Context, query string) error {
	for command := range postgres.Commands(query) {
		ofAll := slices.ContainsFunc(command[1:], func(word string) bool { return strings.EqualFold(word, "ALL") })
		if ofAll && (command.Is("DEALLOCATE") || command.Is("DISCARD")) {
			return c.native.DeallocateAll(ctx)
		}
	}
	return nil
}
