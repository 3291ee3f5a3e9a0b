package main

import (
	"context"

	"github.com/jackc/pgx/v5/pgconn"
)

// OrderPlaced comes from another service, through Watermill's cqrs.EventBus.
type OrderPlaced struct {
	OrderID string `json:"order_id"`
	Cents   int64  `json:"cents"`
}

// database is what sqlc's code for pgx takes: a pool, a transaction, or the handle of pgxdb.Tx.
type database interface {
	Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error)
}

func charge(ctx context.Context, db database, e OrderPlaced) error {
	_, err := db.Exec(ctx, `INSERT INTO charges VALUES ($1, $2)`, e.OrderID, e.Cents)
	return err
}

func reward(ctx context.Context, db database, e OrderPlaced) error {
	_, err := db.Exec(ctx, `INSERT INTO rewards VALUES ($1, $2)`, e.OrderID, e.Cents/100)
	return err
}
