// Package pgxdb runs a service on pgx in place of lib/pq, and lets its handlers use code that was written for pgx.
//
// Give the service your pool:
//
//	svc, err := service.New(service.Config{DB: pgxdb.FromPool(pool), ...})
//
// With app.Run, add driver=pgx to DATABASE_URL instead. A handler then passes its transaction to what sqlc has generated:
//
//	err := queries.New(pgxdb.Tx(tx)).Charge(ctx, e.WalletID)
package pgxdb

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
)

// FromPool returns pool in the form that [service.Config] takes. It borrows a connection for each
// transaction, and keeps none. Closing it leaves pool open.
//
// The service may use all of pool's connections, unless its Config.Connections is lower.
func FromPool(pool *pgxpool.Pool) *sql.DB {
	db := sql.OpenDB(poolConnector{stdlib.GetPoolConnector(pool)})
	db.SetMaxIdleConns(0)
	db.SetMaxOpenConns(int(pool.Stat().MaxConns())) // The service shares out as many as it finds here.
	return db
}

type poolConnector struct{ driver.Connector }

func (c poolConnector) Connect(ctx context.Context) (driver.Conn, error) {
	borrowed, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return newConn(borrowed), nil
}

// Emit is [service.Service.Emit] for a transaction of pgx's.
func Emit(ctx context.Context, svc *service.Service, tx pgx.Tx, topic, key string, e handlers.Event) error {
	if tx == nil {
		return errors.New("emit: the transaction is nil")
	}
	return svc.EmitThrough(ctx, execer{tx}, topic, key, e)
}

type execer struct{ tx pgx.Tx }

func (e execer) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	tag, err := e.tx.Exec(ctx, query, args...)
	return driver.RowsAffected(tag.RowsAffected()), err
}
