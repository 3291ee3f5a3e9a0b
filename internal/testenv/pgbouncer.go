package testenv

import (
	"context"
	"net/url"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
)

// RefuseNothing makes [PgBouncer] drop the start-up parameters that it would otherwise refuse.
const RefuseNothing = "ignore_startup_parameters = " +
	"statement_timeout,idle_in_transaction_session_timeout,lock_timeout,search_path,synchronous_commit,options"

// PgBouncer puts PgBouncer before a database, and returns the URL through it.
// It is in transaction mode, unless the further settings say otherwise.
func PgBouncer(t testing.TB, databaseURL string, settings ...string) string {
	t.Helper()
	Slow(t)
	return Own(t, func(ctx context.Context) (*embedded.Server, error) {
		return embedded.PgBouncer(ctx, databaseURL, settings...)
	}).URL
}

// sharedPgBouncer gives each transaction another session, and has enough for tests that hold many open.
var sharedPgBouncer = sync.OnceValues(func() (*embedded.Server, error) {
	database, err := servers["postgres"]()
	if err != nil {
		return nil, err
	}
	return embedded.PgBouncer(context.Background(), database.URL, "server_round_robin = 1", "default_pool_size = 90", "max_client_conn = 900")
})

// pooledIfAsked returns a URL of the shared database, which with TEST_PGBOUNCER set goes through PgBouncer.
func pooledIfAsked(t testing.TB, direct string) string {
	t.Helper()
	if os.Getenv("TEST_PGBOUNCER") == "" {
		return direct
	}
	bouncer, err := sharedPgBouncer()
	require.NoError(t, err, "TEST_PGBOUNCER is set") // That is no reason to skip.
	through, err := url.Parse(bouncer.URL)
	require.NoError(t, err)
	pooled, err := url.Parse(direct)
	require.NoError(t, err)
	pooled.Host = through.Host
	return pooled.String()
}
