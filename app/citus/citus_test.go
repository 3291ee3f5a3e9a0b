package citus_test

import (
	"context"
	"database/sql"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/citus"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
	_ "example.com/millrace/pubsub/sqlbroker"
)

type OrderPlaced struct{}

func (OrderPlaced) Validate() error { return nil }

func newService(t *testing.T, db *sql.DB, with ...handlers.Module) *service.Service {
	svc, err := service.New(service.Config{Name: "shop", DB: db, BrokerURL: "sql://", Modules: with})
	require.NoError(t, err)
	t.Cleanup(svc.Close)
	require.NoError(t, svc.Migrate(t.Context()))
	return svc
}

// spreadShop returns a service whose table of orders is spread.
func spreadShop(t *testing.T, db *sql.DB) *service.Service {
	all := []handlers.Module{citus.Module(), {Name: "orders", Distributed: []handlers.Table{{Name: "orders", By: "id"}}}}
	svc := newService(t, db, all...)
	testenv.Exec(t, db, `CREATE TABLE orders (id int PRIMARY KEY)`)
	require.NoError(t, citus.Distribute(t.Context(), db, all, io.Discard))
	return svc
}

func TestOnCitusAnOwnersRowCommitsWithItsEvent(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(string) *sql.DB) {
		cluster := testenv.Citus(t)
		db := open(cluster.Coordinator.URL)
		svc := spreadShop(t, db)
		for _, toWorker := range cluster.Proxies {
			toWorker.LoseReplyTo("COMMIT\x00") // This is a commit in one phase.
		}

		tx, err := db.BeginTx(t.Context(), nil)
		require.NoError(t, err)
		defer tx.Rollback()
		_, err = tx.ExecContext(t.Context(), `INSERT INTO orders VALUES (1)`)
		require.NoError(t, err)
		require.NoError(t, svc.Emit(t.Context(), tx, "orders", "1", OrderPlaced{}))
		assert.NoError(t, tx.Commit())
		assert.Equal(t, 1, testenv.Value[int](t, db, `SELECT count(*) FROM orders`))
		assert.Equal(t, 1, testenv.Value[int](t, db, `SELECT count(*) FROM millrace_outbox`))
	})
}

func TestOnCitusATransactionsLimitsReachTheWorkers(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(string) *sql.DB) {
		db := open(testenv.Citus(t).Coordinator.URL)
		spreadShop(t, db)
		testenv.Exec(t, db, `INSERT INTO orders VALUES (1)`)
		var onWorker string
		err := postgres.New(db, modules.TxHooks(citus.Module())...).Transact(t.Context(), func(ctx context.Context, tx *postgres.Tx) error {
			return tx.QueryRowContext(ctx, `SELECT current_setting('lock_timeout' || left(id::text, 0)) FROM orders WHERE id = 1`).Scan(&onWorker)
		})
		require.NoError(t, err)
		assert.Equal(t, "5s", onWorker)
	})
}

func TestOnCitusACoreWithoutTheModuleDoesNotStart(t *testing.T) {
	t.Parallel()
	db := testenv.Open(t, testenv.Citus(t).Coordinator.URL)
	spreadShop(t, db)
	assert.ErrorContains(t, newService(t, db).Run(t.Context()), `import "example.com/millrace/app/citus"`)
}

func TestOnCitusTheSpreadTablesOf500f22bAreTakenOver(t *testing.T) {
	t.Parallel()
	db := testenv.Open(t, testenv.Citus(t).Coordinator.URL)
	require.NoError(t, postgres.Migrate(t.Context(), db, testenv.ReleasedSchemas(t, "500f22b")...))
	testenv.Exec(t, db, `CREATE TABLE two_phases (unused boolean)`) // These are the steps of its distribute command.
	testenv.Exec(t, db, `SELECT citus_add_local_table_to_metadata('two_phases')`)
	testenv.Exec(t, db, `SELECT create_distributed_table('processed_messages', 'message_id'), create_distributed_table('idempotency_keys', 'key')`)
	testenv.Exec(t, db, `INSERT INTO idempotency_keys SELECT n, '', 200, '{}', '' FROM generate_series(1, 50) n`)

	assert.ErrorContains(t, newService(t, db).Run(t.Context()), `import "example.com/millrace/app/citus"`)
	assert.Equal(t, 50, testenv.Value[int](t, db, `SELECT count(*) FROM millrace_idempotency_keys`))
	assert.Equal(t, "millrace_idempotency_keys millrace_two_phases processed_messages",
		testenv.Value[string](t, db, `SELECT string_agg(logicalrelid::text, ' ' ORDER BY logicalrelid::text) FROM pg_dist_partition`))
}

func TestDistributeSaysWhatIsMissing(t *testing.T) {
	t.Parallel()
	db := testenv.Open(t, testenv.Own(t, embedded.Postgres).URL)
	assert.ErrorContains(t, citus.Distribute(t.Context(), db, nil, io.Discard), "add citus.Module()")
	assert.ErrorContains(t, citus.Distribute(t.Context(), db, []handlers.Module{citus.Module()}, io.Discard), "CREATE EXTENSION citus")
}
