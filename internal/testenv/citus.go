package testenv

import (
	"context"
	"database/sql"
	"errors"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
)

// A few shards are enough to find what Citus refuses, and are quicker to make.
const shards = 4

// sharedCluster keeps the workers reachable. The collector would otherwise close their pipes, which ends them.
var sharedCluster *embedded.Citus

// startDatabase starts the shared database, which with TEST_CITUS is a cluster.
func startDatabase(ctx context.Context) (*embedded.Server, error) {
	if os.Getenv("TEST_CITUS") == "" {
		return embedded.Postgres(ctx)
	}
	var err error
	sharedCluster, err = embedded.StartCitus(ctx, embedded.CitusOptions{Workers: 2, Shards: shards})
	if err != nil {
		return nil, errors.New("TEST_CITUS is set, but " + err.Error()) // That is no reason to skip.
	}
	return sharedCluster.Coordinator, nil
}

// Citus starts a cluster that the test may crash. Without the extension it skips the test, in CI too.
func Citus(t testing.TB) *embedded.Citus {
	t.Helper()
	Slow(t)
	cluster, err := embedded.StartCitus(t.Context(), embedded.CitusOptions{Workers: 2, Shards: shards, Proxied: true})
	if errors.Is(err, embedded.ErrNotInstalled) {
		t.Skip(err)
	}
	require.NoError(t, err)
	t.Cleanup(cluster.Stop)
	return cluster
}

// Distribute spreads those of the tables that exist, if the database has Citus.
func Distribute(t testing.TB, url string, db *sql.DB, tables ...postgres.Table) {
	t.Helper()
	require.NoError(t, db.PingContext(t.Context()))
	if !postgres.HasCitus(db) {
		return
	}
	tables = slices.DeleteFunc(slices.Clone(tables), func(table postgres.Table) bool {
		return slices.Contains(postgres.CoreTables, table) && Value[bool](t, db, `SELECT to_regclass($1) IS NULL`, table.Name)
	})
	require.NoError(t, postgres.Distribute(t.Context(), db, tables, func(postgres.Table) {}))
}
