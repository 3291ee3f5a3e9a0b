package testenv

import (
	"context"
	"database/sql"
	"errors"
	"io"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"example.com/millrace/app/citus"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/embedded"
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

// HasCitus reports whether the server has loaded Citus.
func HasCitus(t testing.TB, db *sql.DB) bool {
	t.Helper()
	return Value[bool](t, db, `SELECT current_setting('citus.version', true) IS NOT NULL`)
}

// Distribute spreads the markers and the modules' tables, if the database has Citus and has been migrated.
func Distribute(t testing.TB, db *sql.DB, modules ...handlers.Module) {
	t.Helper()
	if HasCitus(t, db) && Value[bool](t, db, `SELECT to_regclass('millrace_idempotency_keys') IS NOT NULL`) {
		require.NoError(t, citus.Distribute(t.Context(), db, append([]handlers.Module{citus.Module()}, modules...), io.Discard))
	}
}
