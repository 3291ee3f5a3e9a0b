package pgxdb_test

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// This file has the shape of what sqlc generates for pgx, with one query of each kind.

type DBTX interface {
	Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
	Query(context.Context, string, ...any) (pgx.Rows, error)
	QueryRow(context.Context, string, ...any) pgx.Row
	CopyFrom(ctx context.Context, tableName pgx.Identifier, columnNames []string, rowSrc pgx.CopyFromSource) (int64, error)
	SendBatch(context.Context, *pgx.Batch) pgx.BatchResults
}

type Queries struct{ db DBTX }

func New(db DBTX) *Queries { return &Queries{db} }

type Charge struct {
	OrderID string
	Cents   pgtype.Int8
}

// Charge is :exec.
func (q *Queries) Charge(ctx context.Context, orderID string) error {
	_, err := q.db.Exec(ctx, "-- name: Charge :exec\nINSERT INTO charges VALUES ($1, 100)", orderID)
	return err
}

// GetCharge is :one.
func (q *Queries) GetCharge(ctx context.Context, orderID string) (c Charge, err error) {
	err = q.db.QueryRow(ctx, `SELECT order_id, cents FROM charges WHERE order_id = $1`, orderID).Scan(&c.OrderID, &c.Cents)
	return c, err
}

// ListCharges is :many.
func (q *Queries) ListCharges(ctx context.Context, orderIDs []string) (all []Charge, _ error) {
	rows, err := q.db.Query(ctx, `SELECT order_id, cents FROM charges WHERE order_id = ANY($1::text[]) ORDER BY 1`, orderIDs)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var c Charge
		if err := rows.Scan(&c.OrderID, &c.Cents); err != nil {
			return nil, err
		}
		all = append(all, c)
	}
	return all, rows.Err()
}

// AddCharges is :copyfrom.
func (q *Queries) AddCharges(ctx context.Context, all []Charge) (int64, error) {
	return q.db.CopyFrom(ctx, []string{"charges"}, []string{"order_id", "cents"},
		pgx.CopyFromSlice(len(all), func(i int) ([]any, error) { return []any{all[i].OrderID, all[i].Cents}, nil }))
}

// DoubleCharges is :batchone.
func (q *Queries) DoubleCharges(ctx context.Context, orderIDs []string, each func(int, pgtype.Int8, error)) {
	batch := &pgx.Batch{}
	for _, id := range orderIDs {
		batch.Queue(`UPDATE charges SET cents = cents * 2 WHERE order_id = $1 RETURNING cents`, id)
	}
	results := q.db.SendBatch(ctx, batch)
	defer results.Close()
	for i := range orderIDs {
		var cents pgtype.Int8
		err := results.QueryRow().Scan(&cents)
		each(i, cents, err)
	}
}
