package process_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

// newReplicatedFleet reaches its database at an address that can move.
func newReplicatedFleet(t *testing.T) (f *fleet, address *embedded.Proxy, primary, standby *embedded.Server) {
	t.Parallel()
	brokerURL := testenv.URL(t, "apache-kafka")
	primary, standby = testenv.Replicated(t)
	f = newFleetOn(t, primary.URL, brokerURL, testenv.Name())
	f.settings.DatabasePool = 24
	return f, f.proxyDatabase(), primary, standby
}

func TestNothingIsAckedThatAFailoverWouldLose(t *testing.T) {
	f, address, primary, standby := newReplicatedFleet(t)
	const waiting = `SELECT count(*) >= 8 FROM pg_stat_activity WHERE wait_event = 'SyncRep'`
	r := f.start()
	standby.Crash()
	f.send(8)
	testenv.AwaitValue(t, f.db, true, waiting)
	f.start() // The rebalance takes the messages away while their commits wait.

	// After a restart the primary shows those commits, though the standby still lacks them.
	require.NoError(t, primary.Restart(t.Context()))
	r.awaitStatus(t, func(c consumerStatus) bool { return hasProblem("standby")(c) || isDrained(c) })
	backlog, err := f.broker.Backlog(t.Context(), "in", f.bareGroup())
	require.NoError(t, err)
	require.EqualValues(t, 8, backlog, "messages were acked on the word of the primary alone")

	primary.Crash()
	require.NoError(t, standby.Restart(t.Context()))
	require.NoError(t, standby.Promote(t.Context()))
	require.NoError(t, primary.Follow(t.Context(), standby))
	address.Redirect(standby)
	f.db = testenv.Open(t, standby.URL)
	f.awaitOnceInOrder()
}

func TestAReadOnlyNodeIsAnOutageThatEnds(t *testing.T) {
	f, address, primary, standby := newReplicatedFleet(t)
	running := f.start()
	f.send(1)
	f.awaitOnce() // It has its partitions.
	address.Redirect(standby)
	address.Cut()
	starting := f.launch()
	f.send(20)
	awaitWaits(t, running, 20)
	awaitPage(t, running.api+"/readyz", "takes no writes")
	awaitPage(t, running.admin+"/metrics", `_consumer_problem{consumer="first"} 1`)
	output, err := f.check()
	require.Error(t, err)
	assert.Contains(t, output, "read-only")

	address.Redirect(primary) // The connections to the standby stay open.
	awaitPage(t, starting.api+"/readyz", "200")
	f.awaitOnceInOrder()
}

func TestCheckFindsWhatWouldBreakAGuarantee(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	server := testenv.Own(t, embedded.Postgres)
	f := newFleetOn(t, server.URL, "sql://", "checked")
	output, err := f.check()
	require.NoError(t, err, output)

	for _, statement := range []string{
		`CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0`, `CREATE USER reader PASSWORD 'reader'`,
		`INSERT INTO log (n) VALUES (1), (1)`, `ALTER SYSTEM SET fsync = off`, `SELECT pg_reload_conf()`,
	} {
		testenv.Exec(t, f.db, statement)
	}
	_, err = f.db.ExecContext(t.Context(), `CREATE UNIQUE INDEX CONCURRENTLY half_built ON log (n)`)
	require.Error(t, err)
	testenv.AwaitValue(t, f.db, "off", `SHOW fsync`)
	_, host, _ := strings.Cut(server.URL, "@")
	for url, fault := range map[string]string{
		server.URL:                                              `(?s)fsync is off.*half_built is invalid`,
		server.URL + "&synchronous_commit=off":                  "synchronous_commit is off",
		server.URL + "&search_path=missing":                     "no schema",
		strings.Replace(server.URL, "/postgres?", "/latin?", 1): "LATIN1",
		"postgres://reader:reader@" + host:                      "lacks SELECT.* on the table millrace_outbox",

		server.URL + "&default_transaction_read_only=on": "read-only",
	} {
		f.settings.DatabaseURL = url
		output, err := f.check()
		require.Error(t, err, fault)
		assert.Regexp(t, fault, output)
	}
}
