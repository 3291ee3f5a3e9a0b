package connect

import (
	"database/sql/driver"
	"errors"
	"io"

	"example.com/millrace/internal/postgres"
)

// driverRows is what the rows of both drivers have.
type driverRows interface {
	driver.RowsColumnTypeDatabaseTypeName
	driver.RowsColumnTypeLength
	driver.RowsColumnTypePrecisionScale
	driver.RowsColumnTypeScanType
}

// rows passes the errors that come in the middle of a result to their connection.
type rows struct {
	driverRows
	conn   *conn
	end    func(error) error // is set if they have a transaction of their own
	failed error
}

func (r *rows) Next(dest []driver.Value) error {
	err := r.driverRows.Next(dest)
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	r.failed = r.conn.note(err)
	return r.failed
}

func (r *rows) Close() error {
	var err error
	if !errors.Is(r.failed, postgres.ErrOversized) { // lib/pq would read on, from the middle of that error.
		err = r.driverRows.Close()
	}
	if r.failed != nil {
		err = r.failed
	}
	if r.end != nil {
		err = r.end(err)
	}
	return r.conn.note(err)
}

func (r *rows) HasNextResultSet() bool {
	sets, ok := r.driverRows.(driver.RowsNextResultSet)
	return ok && sets.HasNextResultSet()
}

func (r *rows) NextResultSet() error {
	if sets, ok := r.driverRows.(driver.RowsNextResultSet); ok {
		return sets.NextResultSet()
	}
	return io.EOF
}
