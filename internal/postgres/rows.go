package postgres

import (
	"context"
	"database/sql"
	"errors"
)

// Execer is a [DB] or a transaction, for writing.
type Execer interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
}

// SQL is database/sql without commit and rollback. A [DB] is not one: it
// must know when a query's rows have been read, to commit and to free its slot.
type SQL interface {
	Execer
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
}

// Querier is a [DB] or an [SQL], to give to [Select] and [QueryRow].
type Querier interface{ Execer }

func runOn(ctx context.Context, q Querier, statement func(context.Context, SQL) error) error {
	if db, ok := q.(*DB); ok {
		return db.alone(ctx, statement)
	}
	return statement(ctx, q.(SQL))
}

// Row is a query that runs when it is scanned.
type Row func(columns ...any) error

// Scan is that of [sql.Row].
func (r Row) Scan(columns ...any) error { return r(columns...) }

// QueryRow returns the first row of a query.
func QueryRow(ctx context.Context, q Querier, query string, args ...any) Row {
	return func(columns ...any) error {
		var found bool
		err := runOn(ctx, q, func(ctx context.Context, s SQL) error {
			err := s.QueryRowContext(ctx, query, args...).Scan(columns...)
			if found = !errors.Is(err, sql.ErrNoRows); !found { // It may have written all the same, which must commit.
				return nil
			}
			return err
		})
		if err == nil && !found {
			return sql.ErrNoRows
		}
		return err
	}
}

// Select returns every row of a query. columns lists where in a T each column goes.
func Select[T any](ctx context.Context, q Querier, columns func(*T) []any, query string, args ...any) ([]T, error) {
	var all []T
	err := runOn(ctx, q, func(ctx context.Context, s SQL) error {
		rows, err := s.QueryContext(ctx, query, args...)
		if err != nil {
			return err
		}
		defer rows.Close()
		all = []T{}
		for rows.Next() {
			var row T
			if err := rows.Scan(columns(&row)...); err != nil {
				return err
			}
			all = append(all, row)
		}
		return rows.Err()
	})
	if err != nil {
		return nil, err
	}
	return all, nil
}
