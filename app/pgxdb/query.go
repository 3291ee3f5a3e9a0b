package pgxdb

import (
	"cmp"
	"context"
	"database/sql/driver"
	"errors"
	"io"
	"reflect"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/stdlib"
)

// A query can go with what is held, and save a round trip. But pgx's stdlib cannot read the result of a batch, and
// asks for most types as text where a batch gets them in binary. So this is done only for a query
// that stdlib has run before, and whose columns have types that read the same both ways.

var readAlike = []string{
	"BOOL", "INT2", "INT4", "INT8", "FLOAT8", "TEXT", "VARCHAR", "BYTEA", "UUID", "JSONB", "NUMERIC", "DATE", "TIMESTAMP", "TIMESTAMPTZ",
}

// columns is what stdlib has said of a result.
type columns struct {
	names []string
	types []columnType
}

type columnType struct {
	name                     string
	scan                     reflect.Type
	length, precision, scale int64
	hasLength, hasPrecision  bool
}

// columnsOf returns nil unless all of them read alike.
func columnsOf(rows *stdlib.Rows) *columns {
	found := &columns{names: slices.Clone(rows.Columns())}
	for i := range found.names {
		t := columnType{name: rows.ColumnTypeDatabaseTypeName(i), scan: rows.ColumnTypeScanType(i)}
		t.length, t.hasLength = rows.ColumnTypeLength(i)
		t.precision, t.scale, t.hasPrecision = rows.ColumnTypePrecisionScale(i)
		if !slices.Contains(readAlike, t.name) {
			return nil
		}
		found.types = append(found.types, t)
	}
	return found
}

func (c *columns) Columns() []string                       { return slices.Clone(c.names) }
func (c *columns) ColumnTypeDatabaseTypeName(i int) string { return c.types[i].name }
func (c *columns) ColumnTypeScanType(i int) reflect.Type   { return c.types[i].scan }

func (c *columns) ColumnTypeLength(i int) (int64, bool) {
	return c.types[i].length, c.types[i].hasLength
}

func (c *columns) ColumnTypePrecisionScale(i int) (precision, scale int64, ok bool) {
	return c.types[i].precision, c.types[i].scale, c.types[i].hasPrecision
}

func (c *conn) mayGoWithHeld(query string, args []driver.NamedValue) bool {
	known := c.known[query]
	if !c.held.isDue() || known == nil || known.columns == nil || known.rounds {
		return false
	}
	return len(args) == 0 || len(args) <= maxArguments && !isOption(args[0].Value)
}

var errColumnsChanged = errors.New("the columns of a query have changed since it last ran")

// queryWithHeld calls done when its rows are closed, unless it fails.
func (c *conn) queryWithHeld(ctx context.Context, query string, args []driver.NamedValue, done func()) (driver.Rows, error) {
	queued := &pgx.QueuedQuery{SQL: query, Arguments: make([]any, len(args))}
	for i, arg := range args {
		queued.Arguments[i] = arg.Value
	}
	sent, err := c.sendHeldWith(ctx, queued)
	if err != nil {
		return nil, err
	}
	r := &batchRows{columns: c.known[query].columns, sent: sent, done: done}
	r.from, _ = sent.Query() // The rows have its error too.
	r.more = r.from.Next()
	if err = r.from.Err(); err == nil && !r.findCodecs() {
		delete(c.known, query)
		c.held.failure, err = errColumnsChanged, errColumnsChanged // It has run, so it must not be committed.
	}
	if err != nil {
		r.from.Close()
		_ = sent.Close() // It has the same error.
		return nil, err
	}
	return r, nil
}

// batchRows is a batch's last result, for package sql. It is one row ahead, so that a query's own error comes from the query.
type batchRows struct {
	*columns
	sent   pgx.BatchResults
	from   pgx.Rows
	fields []pgconn.FieldDescription
	codecs []pgtype.Codec
	more   bool
	first  bool // has been given out
	done   func()
}

// findCodecs reports whether the columns are those that were expected.
func (r *batchRows) findCodecs() bool {
	r.fields = r.from.FieldDescriptions()
	if len(r.fields) != len(r.names) {
		return false
	}
	for i, field := range r.fields {
		t, ok := r.from.TypeMap().TypeForOID(field.DataTypeOID)
		if !ok || field.Name != r.names[i] || !strings.EqualFold(t.Name, r.types[i].name) {
			return false
		}
		r.codecs = append(r.codecs, t.Codec)
	}
	return true
}

func (r *batchRows) Next(dest []driver.Value) (err error) {
	if r.first {
		r.more = r.from.Next()
	}
	r.first = true
	if !r.more {
		return cmp.Or(r.from.Err(), io.EOF)
	}
	for i, raw := range r.from.RawValues() {
		if dest[i], err = r.codecs[i].DecodeDatabaseSQLValue(r.from.TypeMap(), r.fields[i].DataTypeOID, r.fields[i].Format, raw); err != nil {
			return err
		}
	}
	return nil
}

func (r *batchRows) Close() error {
	defer r.done()
	r.from.Close()
	return r.sent.Close()
}
