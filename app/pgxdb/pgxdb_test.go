package pgxdb_test

import (
	"context"
	"database/sql"
	"log/slog"
	"testing"
	"testing/fstest"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/pgxdb"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	_ "example.com/millrace/pubsub/sqlbroker"
)

type OrderPlaced struct {
	OrderID string `json:"orderId"`
}

func (e OrderPlaced) Validate() error { return handlers.CheckID("orderId", e.OrderID) }

// billing has a table that takes duplicates.
func billing(consumers ...handlers.Consumer) handlers.Module {
	return handlers.Module{
		Name:       "billing",
		Migrations: fstest.MapFS{"migrations/001_charges.sql": {Data: []byte("-- +goose Up\nCREATE TABLE charges (order_id text, cents int);")}},
		Consumers:  consumers,
	}
}

func ownersPool(t *testing.T, url string) *pgxpool.Pool {
	pool, err := pgxpool.New(t.Context(), url+"&pool_max_conns=8")
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

// run runs a service on db until the test ends.
func run(t *testing.T, db *sql.DB, modules ...handlers.Module) *service.Service {
	log := slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	svc, err := service.New(service.Config{Name: "billing", Modules: modules, DB: db, BrokerURL: "sql://", Log: log, MaxAttempts: 1})
	require.NoError(t, err)
	require.NoError(t, svc.Migrate(t.Context()))
	ended := make(chan error, 1)
	go func() { ended <- svc.Run(t.Context()) }()
	t.Cleanup(func() { assert.NoError(t, testenv.Receive(t, ended)) })
	return svc
}

func TestAnEventInAPgxTransactionIsPublishedOnlyIfThatCommits(t *testing.T) {
	t.Parallel()
	url, db := testenv.DirectDatabase(t)
	pool := ownersPool(t, url)
	svc := run(t, pgxdb.FromPool(pool), billing(handlers.Plain("charge", "orders", charge)))

	place := func(orderID string, end func(pgx.Tx, context.Context) error) {
		tx, err := pool.Begin(t.Context())
		require.NoError(t, err)
		require.NoError(t, pgxdb.Emit(t.Context(), svc, tx, "orders", "one key", OrderPlaced{orderID}))
		require.NoError(t, end(tx, t.Context()))
	}
	place("first", pgx.Tx.Commit)
	place("rolled back", pgx.Tx.Rollback)
	place("last", pgx.Tx.Commit)
	testenv.AwaitValue(t, db, "first,last", `SELECT coalesce(string_agg(order_id, ',' ORDER BY order_id), '') FROM charges`)
	assert.Equal(t, 8, svc.Parts().Config.Connections, "the service must not count on more connections than the pool has")
}
