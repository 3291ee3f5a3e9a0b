package process_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/citus"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

func newFleetOnCitus(t *testing.T) (*fleet, *embedded.Citus) {
	t.Parallel()
	cluster := testenv.Citus(t)
	return newFleetOn(t, cluster.Coordinator.URL, testenv.URL(t, "apache-kafka"), testenv.Name()), cluster
}

func TestOnCitusNoEventIsSentBeforeItsRowCanBeRead(t *testing.T) {
	f, cluster := newFleetOnCitus(t)
	sawRow := make(chan bool, 10)
	f.extra.Consumers = []handlers.Consumer{
		handlers.Plain("reader", "out", func(ctx context.Context, tx *handlers.Tx, e Counted) error {
			var found bool
			err := tx.QueryRowContext(ctx, `SELECT count(*) > 0 FROM log WHERE key = $1 AND consumer = 'first' AND n = $2`, e.Key, e.N).Scan(&found)
			sawRow <- found
			return err
		}),
	}
	f.start()
	f.send(1) // Every consumer has joined its group once this is through.
	require.True(t, testenv.Receive(t, sawRow))
	f.awaitOnce()
	testenv.AwaitValue(t, f.db, 3, `SELECT count(*) FROM processed_messages`)

	var releases []func()
	for _, toWorker := range cluster.Proxies {
		_, release := toWorker.Hold("COMMIT PREPARED")
		defer release()
		releases = append(releases, release)
	}
	f.send(1)
	testenv.Await(t, func() error {
		const passedOverOften = `SELECT EXISTS (SELECT FROM millrace_outbox WHERE created_at < now() - interval '3 seconds')`
		if len(sawRow) == 0 && !testenv.Value[bool](t, f.db, passedOverOften) {
			return errors.New("the relay has neither sent the event nor kept it")
		}
		return nil
	})
	assert.Equal(t, 1, testenv.Value[int](t, f.db, `SELECT count(*) FROM log WHERE consumer = 'first'`), "the commit is not held")
	for _, release := range releases {
		release()
	}
	assert.True(t, testenv.Receive(t, sawRow), "the event came before its row")
	f.awaitOnceInOrder()
}

func TestOnCitusAMarkerOnOneWorkerCommitsWithItsOutboxRow(t *testing.T) {
	f, cluster := newFleetOnCitus(t)
	f.start()
	for range 12 { // Some of them have their marker and their row on the same worker.
		for _, toWorker := range cluster.Proxies {
			toWorker.LoseReplyTo("COMMIT\x00") // This is a commit in one phase.
		}
		f.send(1)
		f.awaitProgress(f.sent)
	}
	f.awaitOnceInOrder()
}

func TestOnCitusSharedTransactionsOpenNoConnectionsOfTheirOwn(t *testing.T) {
	f, cluster := newFleetOnCitus(t)
	f.options.SharedTx = true
	f.db = testenv.Open(t, testenv.WithOption(f.settings.DatabaseURL, "citus.max_adaptive_executor_pool_size=1")) // The test's own queries must open none either.
	worker := testenv.Open(t, cluster.Workers[0].URL)
	sessions := func() int { return testenv.Value[int](t, worker, `SELECT sum(sessions) FROM pg_stat_database`) }
	before := sessions()
	f.start()
	const rounds = 40
	for range rounds {
		f.sent -= min(f.sent, 10) // These are copies.
		f.send(50)
		f.awaitProgress(f.sent)
	}
	f.awaitOnceInOrder()
	const transactions = `SELECT count(DISTINCT id) FROM (SELECT xmin::text AS id FROM log WHERE consumer = 'first') rows`
	require.Less(t, testenv.Value[int](t, f.db, transactions), f.sent/2, "few transactions were shared")
	assert.Less(t, sessions()-before, rounds)
}

func TestDistributingARunningServiceDoublesAndLosesNothing(t *testing.T) {
	f, _ := newFleetOnCitus(t)
	const markers = 1_000_000
	testenv.Exec(t, f.db, `SELECT undistribute_table(name) FROM unnest('{processed_messages,millrace_idempotency_keys,log}'::regclass[]) name`)
	testenv.Exec(t, f.db, `
		INSERT INTO processed_messages (consumer, message_id, forever) SELECT 'first', 'old_' || n, true FROM generate_series(1, $1) n`, markers)
	f.extra.Distributed = []handlers.Table{{Name: "log", By: "key"}}
	r := f.start()
	f.send(100)
	f.awaitProgress(100)

	distributed := make(chan error, 1)
	distribute := func() error { return citus.Distribute(t.Context(), f.db, r.Parts().Config.Modules, io.Discard) }
	go func() { distributed <- distribute() }()
	for len(distributed) == 0 {
		f.sent -= 25 // Half of them are copies.
		f.send(50)
		f.awaitProgress(f.sent)
	}
	require.NoError(t, <-distributed)
	t.Log(f.sent, "events were sent meanwhile")
	require.NoError(t, distribute())
	assert.Equal(t, 3, testenv.Value[int](t, f.db, `SELECT count(*) FROM citus_tables WHERE citus_table_type = 'distributed'`))

	all := f.sent
	f.sent = 0
	f.send(all + 50)
	f.awaitOnceInOrder()
	r.awaitStatus(t, isDrained)
	assert.Equal(t, markers+2*f.sent, testenv.Value[int](t, f.db, `SELECT count(*) FROM processed_messages`))
}

func TestOnCitusAWorkerThatIsAwayIsAnOutageThatCheckFinds(t *testing.T) {
	f, cluster := newFleetOnCitus(t)
	f.start()
	worker := cluster.Workers[0]
	byHand := testenv.Open(t, worker.URL)
	testenv.Exec(t, byHand, `BEGIN; PREPARE TRANSACTION 'forgotten'`)
	worker.Crash()
	f.send(100)
	awaitFault := func(text string) {
		testenv.Await(t, func() error {
			if output, err := f.check(); err == nil || !strings.Contains(output, text) {
				return errors.New("check printed " + output)
			}
			return nil
		})
	}
	awaitFault(cluster.Proxies[0].Addr() + " does not answer")
	testenv.AwaitValue(t, f.db, true, `SELECT coalesce(sum(count), 0) > 100 FROM millrace_consumer_activity WHERE outcome = 'waited'`)

	require.NoError(t, worker.Restart(t.Context()))
	f.awaitOnceInOrder()
	awaitFault("has a prepared transaction that is stuck, and holds its locks: forgotten")
	testenv.Exec(t, testenv.Open(t, worker.URL), `ROLLBACK PREPARED 'forgotten'`)
	output, err := f.check()
	require.NoError(t, err, output)
}
