package pgxdb

import (
	"context"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"example.com/millrace/internal/contain"
)

// CopyFrom is [pgx.Conn.CopyFrom]. The source must not use the transaction.
func (h Handle) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, source pgx.CopyFromSource) (copied int64, err error) {
	ctx, cancel := h.within(ctx)
	defer cancel()
	guarded := &guardedSource{ctx: ctx, source: source}
	err = h.send(ctx, nil, func(ctx context.Context, c *conn) error {
		if err != nil { // The transaction is being run again, but the source cannot be read twice.
			return err
		}
		if err := c.forgetChangedColumns(ctx, table, columns); err != nil {
			return err
		}
		copied, err = c.native.CopyFrom(ctx, table, columns, guarded)
		return err
	})
	if guarded.err != nil {
		return 0, guarded.err // pgx would give only its text.
	}
	return copied, err
}

// guardedSource keeps an owner's source from ending the process by a panic, since pgx reads it in a goroutine
// of its own, and from holding the connection for ever by not returning.
type guardedSource struct {
	ctx    context.Context
	source pgx.CopyFromSource
	values []any
	err    error
}

func (s *guardedSource) Next() bool {
	type next struct {
		values []any
		exists bool
	}
	var row next
	row, s.err = contain.Call(s.ctx, func() (next, error) {
		if !s.source.Next() {
			return next{}, s.source.Err()
		}
		values, err := s.source.Values()
		return next{values, true}, err
	})
	s.values = row.values
	return row.exists && s.err == nil
}

func (s *guardedSource) Values() ([]any, error) { return s.values, nil }
func (s *guardedSource) Err() error             { return s.err }

// forgetChangedColumns makes pgx look up the columns' types again if a migration has changed them.
//
// It sends rows in binary, as the types that it found the first time, and the server reads them as the present ones.
// It keeps those types under the text of a query, and forgets a query only when that fails. One argument too many
// makes it fail without reaching the server.
func (c *conn) forgetChangedColumns(ctx context.Context, table pgx.Identifier, columns []string) error {
	quoted := make([]string, len(columns))
	for i, column := range columns {
		quoted[i] = pgx.Identifier{column}.Sanitize()
	}
	query := "select " + strings.Join(quoted, ", ") + " from " + table.Sanitize()
	described, err := c.native.PgConn().Prepare(ctx, "", query, nil)
	if err != nil {
		return err
	}
	var types []uint32
	for _, field := range described.Fields {
		types = append(types, field.DataTypeOID)
	}
	remembered, key := c.native.PgConn().CustomData(), "millrace: "+query
	if before, ok := remembered[key].([]uint32); ok && !slices.Equal(before, types) {
		_ = c.native.QueryRow(ctx, query, "one too many").Scan()
		if _, err := c.native.Exec(ctx, ";"); err != nil { // It does its forgetting before the next statement.
			return err
		}
	}
	remembered[key] = types
	return nil
}
