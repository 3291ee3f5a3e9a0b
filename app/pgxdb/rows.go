package pgxdb

import (
	"bytes"
	"errors"
	"math"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// rows is a result that has been read to its end. pgx's own rows read from the connection as they go,
// so they could keep the transaction from committing, or use the connection when it is another's.
type rows struct {
	handle  Handle
	types   *pgtype.Map
	fields  []pgconn.FieldDescription
	unread  [][][]byte
	current [][]byte
	tag     pgconn.CommandTag
	err     error
}

const allRows = math.MaxInt

// read keeps the first rows of a result. If the query failed on the way, there are none.
func (h Handle) read(from pgx.Rows, keep int) *rows {
	defer from.Close()
	r := &rows{handle: h, types: from.TypeMap(), fields: slices.Clone(from.FieldDescriptions())}
	if h.pool != nil { // The connection's own map goes back to the pool with it.
		r.types = pgtype.NewMap()
	}
	for len(r.unread) < keep && from.Next() {
		values := slices.Clone(from.RawValues())
		for i, value := range values {
			values[i] = bytes.Clone(value)
		}
		r.unread = append(r.unread, values)
	}
	from.Close()
	r.tag = from.CommandTag()
	r.fail(from.Err())
	return r
}

func (r *rows) Err() error                                   { return r.err }
func (r *rows) CommandTag() pgconn.CommandTag                { return r.tag }
func (r *rows) FieldDescriptions() []pgconn.FieldDescription { return r.fields }
func (r *rows) RawValues() [][]byte                          { return r.current }
func (r *rows) TypeMap() *pgtype.Map                         { return r.types }
func (r *rows) Conn() *pgx.Conn                              { return nil }

func (r *rows) Close() {
	r.unread = nil
	r.current = nil
}

func (r *rows) fail(err error) {
	if err != nil {
		r.err = err
		r.Close()
	}
}

func (r *rows) Next() bool {
	if len(r.unread) == 0 {
		r.Close()
		return false
	}
	r.current, r.unread = r.unread[0], r.unread[1:]
	return true
}

func (r *rows) Scan(dest ...any) error {
	if len(dest) == 1 {
		if scanner, ok := dest[0].(pgx.RowScanner); ok {
			r.fail(scanner.ScanRow(r))
			return r.err
		}
	}
	return r.decode(func() error { return pgx.ScanRow(r.types, r.fields, r.current, dest...) })
}

func (r *rows) Values() ([]any, error) {
	values := make([]any, len(r.fields))
	err := r.decode(func() (err error) {
		for i, field := range r.fields {
			known, isKnown := r.types.TypeForOID(field.DataTypeOID)
			switch raw := r.current[i]; {
			case raw == nil:
			case isKnown:
				if values[i], err = known.Codec.DecodeValue(r.types, field.DataTypeOID, field.Format, raw); err != nil {
					return err
				}
			case field.Format == pgx.TextFormatCode:
				values[i] = string(raw)
			default:
				values[i] = raw
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return values, nil
}

// decode borrows the connection, because its map of types is not safe to share with its next user.
func (r *rows) decode(run func() error) error {
	switch {
	case r.err != nil:
	case len(r.current) != len(r.fields):
		r.fail(errors.New("there is no row to read; call Next first"))
	case r.handle.pool != nil:
		r.fail(run())
	default:
		r.fail(r.handle.borrow(func(*conn) error { return run() }))
	}
	return r.err
}

// row is the first of them.
type row struct{ rows *rows }

func (r row) Scan(dest ...any) error {
	defer r.rows.Close()
	if r.rows.Next() {
		return r.rows.Scan(dest...)
	}
	if r.rows.err != nil {
		return r.rows.err
	}
	return pgx.ErrNoRows
}
