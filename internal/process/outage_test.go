package process_test

import (
	"bytes"
	"context"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

func (f *fleet) proxyDatabase() *embedded.Proxy {
	proxy, err := embedded.NewProxy(f.settings.DatabaseURL)
	require.NoError(f.t, err)
	f.t.Cleanup(proxy.Close)
	f.settings.DatabaseURL = proxy.URL
	return proxy
}

func TestADatabaseOutageOfOverTwentyTriesDropsNothing(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.URL(t, "rabbitmq"))
	database := f.proxyDatabase()
	r := f.start()
	f.send(1) // A consumer needs the database to subscribe.
	f.awaitOnce()
	database.SetDown(true)
	f.send(1)
	awaitPage(t, r.api+"/readyz", "database does not answer")
	awaitWaits(t, r, 21)
	database.SetDown(false)
	f.awaitOnce()
}

func TestTheServiceWaitsForItsDatabaseAtStart(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	database := f.proxyDatabase()
	database.SetDown(true)
	r := f.launch()
	awaitPage(t, r.api+"/healthz", "200")
	assert.Contains(t, fetch(t, "GET", r.api+"/readyz"), "503")
	f.send(10)
	database.SetDown(false)
	f.awaitOnce()
}

func TestABrokerCrashesAndGoesSilent(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	for _, name := range []string{"kafka", "apache-kafka", "rabbitmq"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testenv.Own(t, func(ctx context.Context) (*embedded.Server, error) { return embedded.Broker(ctx, name) })
			network, err := server.Proxy(t.Context())
			require.NoError(t, err)
			t.Cleanup(network.Close)
			f := newFleet(t, network.URL)
			r := f.start()

			backlog := testenv.Long(300, 1000)
			f.send(backlog)
			f.awaitProgress(backlog / 10)
			network.Silence()
			f.awaitOnceInOrder()

			// The crash comes second: RabbitMQ does not recover a queue that it has only just created.
			f.broker = f.declare(network.URL) // the test's own connection went silent too
			f.send(backlog)
			f.awaitProgress(backlog + backlog/10)
			server.Crash()
			awaitPage(t, r.admin+"/metrics", `_dependency_up{dependency="current broker"} 0`)
			assert.Contains(t, fetch(t, "GET", r.api+"/readyz"), "200")
			awaitPage(t, f.launch().api+"/readyz", "200")
			require.NoError(t, server.Restart(t.Context()))
			f.awaitOnceInOrder()
		})
	}
}

func TestAMillionMarkersArePrunedUnderLoad(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	for part := range 10 {
		testenv.Exec(t, f.db, `
			INSERT INTO processed_messages (consumer, message_id, processed_at)
			SELECT 'first', 'old_' || n, now() - interval '30 days' + n * interval '1 second' FROM generate_series($1::int + 1, $1 + 100000) n`, part*100_000)
	}
	f.start()
	f.start()
	rounds := 0
	for ; testenv.Value[bool](t, f.db, `SELECT min(greatest(processed_at, occurred_at)) < now() - interval '1 day' FROM processed_messages WHERE NOT forever`); rounds++ {
		require.Less(t, rounds, 5000, "pruning does not end")
		f.send(20)
		f.awaitProgress(f.sent)
	}
	assert.Greater(t, rounds, 1, "nothing was consumed while markers were being pruned")
	f.awaitOnceInOrder()
	assert.Equal(t, 2*f.sent, testenv.Value[int](t, f.db, `SELECT count(*) FROM processed_messages`))
}

func TestTheSQLBackendGoesOnAfterADumpAndRestore(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	old, restored := testenv.Own(t, embedded.Postgres), testenv.Own(t, embedded.Postgres)
	f := newFleetOn(t, old.URL, "sql://", "moved")
	r := f.start()
	// This takes the transaction ids far past a new cluster's.
	testenv.Exec(t, f.db, `DO $$ BEGIN FOR n IN 1..10000 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$`)
	f.send(100)
	f.awaitOnce()
	r.stop()
	f.send(100)

	bin, err := embedded.PostgresBin(t.Context())
	require.NoError(t, err)
	dump, err := exec.Command(filepath.Join(bin, "pg_dump"), old.URL).Output()
	require.NoError(t, err)
	restore := exec.Command(filepath.Join(bin, "psql"), "-v", "ON_ERROR_STOP=1", restored.URL)
	restore.Stdin = bytes.NewReader(dump)
	output, err := restore.CombinedOutput()
	require.NoError(t, err, "%s", output)

	moved := newFleetOn(t, restored.URL, "sql://", "moved")
	moved.sent = f.sent
	moved.start()
	moved.send(100)
	moved.awaitOnceInOrder()
}
