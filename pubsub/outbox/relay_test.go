package outbox_test

import (
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store"
	"example.com/millrace/internal/store/due"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
	_ "example.com/millrace/pubsub/all"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/outbox"
	"example.com/millrace/pubsub/sqlbroker"
	"example.com/millrace/pubsub/subscriber"
)

type bench struct {
	t      *testing.T
	url    string
	db     *sql.DB
	broker *pubsub.Broker
	prefix string
}

func newBench(t *testing.T, brokerURL string) *bench {
	b := &bench{t: t, prefix: testenv.Name() + "."}
	b.url, b.db = testenv.Database(t, store.Schema, sqlbroker.Schema)
	var err error
	b.broker, err = pubsub.Open(pubsub.Config{URL: brokerURL, TopicPrefix: b.prefix, DB: b.db})
	require.NoError(t, err)
	t.Cleanup(func() { b.broker.Close() })
	return b
}

func (b *bench) relay(db *postgres.DB, sender outbox.Sender) {
	var running sync.WaitGroup
	relay := outbox.NewRelay(db, 4, sender, slog.New(slog.DiscardHandler))
	running.Go(func() { relay.Run(b.t.Context()) })
	running.Go(func() {
		for pause.For(b.t.Context(), due.Interval) { // as a replica's poll does
			relay.Wake()
		}
	})
	b.t.Cleanup(running.Wait)
}

// add begins a transaction with messages whose key is their id's first letter.
func (b *bench) add(topic string, ids ...string) *sql.Tx {
	tx, err := b.db.BeginTx(b.t.Context(), nil)
	require.NoError(b.t, err)
	for _, id := range ids {
		msg := message.NewMessage(id, nil)
		msg.Metadata = message.Metadata{event.Topic: topic, event.Key: id[:1]}
		require.NoError(b.t, outbox.Add(b.t.Context(), tx, msg))
	}
	return tx
}

// subscribe returns a function that waits for the topic's next id.
func (b *bench) subscribe(topic string) (next func() string) {
	require.NoError(b.t, b.broker.Declare(b.t.Context(), topic, b.prefix+topic))
	sub := subscriber.New(b.broker, b.prefix+topic)
	b.t.Cleanup(func() { sub.Close() })
	messages, err := sub.Subscribe(b.t.Context(), topic)
	require.NoError(b.t, err)
	return func() string {
		msg := testenv.Receive(b.t, messages)
		msg.Ack()
		return msg.UUID
	}
}

func TestARowThatCommitsLateIsPublished(t *testing.T) {
	testenv.EachBroker(t, func(t *testing.T, url string) {
		b := newBench(t, url)
		next := b.subscribe("t")
		b.relay(postgres.New(b.db), b.broker)
		late := b.add("t", "late")
		require.NoError(t, errors.Join(b.add("t", "rolled back").Rollback(), b.add("t", "prompt").Commit()))
		assert.Equal(t, "prompt", next())
		testenv.AwaitValue(t, b.db, 0, `SELECT count(*) FROM millrace_outbox`)

		require.NoError(t, late.Commit())
		assert.Equal(t, "late", next())
	})
}

func TestAnEventWaitsForAQueueToBeBound(t *testing.T) {
	t.Parallel()
	b := newBench(t, testenv.URL(t, "rabbitmq"))
	next := b.subscribe("bound")
	b.relay(postgres.New(b.db), b.broker)
	require.NoError(t, errors.Join(b.add("unbound", "early").Commit(), b.add("bound", "other").Commit()))
	assert.Equal(t, "other", next())
	testenv.AwaitValue(t, b.db, true, `SELECT coalesce(bool_and(coalesce(last_error, '') LIKE 'unroutable%'), false) FROM millrace_outbox`)
	assert.Equal(t, "early", b.subscribe("unbound")())
}

func TestNothingOvertakesARowThatTheBrokerRefuses(t *testing.T) {
	t.Parallel()
	b := newBench(t, "sql://")
	testenv.Exec(t, b.db, `ALTER TABLE millrace_broker_messages ADD CONSTRAINT refuse CHECK (headers NOT LIKE '%a1%')`)
	next, nextOther := b.subscribe("t"), b.subscribe("other")
	require.NoError(t, errors.Join(b.add("t", "a1", "a2").Commit(), b.add("other", "b1").Commit()))
	b.relay(postgres.New(b.db), b.broker)
	assert.Equal(t, "b1", nextOther())
	testenv.AwaitValue(t, b.db, "2 rows, 1 failed", `SELECT format('%s rows, %s failed', count(*), count(last_error)) FROM millrace_outbox`)
	assert.Contains(t, testenv.Value[string](t, b.db, `SELECT min(last_error) FROM millrace_outbox`), "refuse")

	testenv.Exec(t, b.db, `ALTER TABLE millrace_broker_messages DROP CONSTRAINT refuse`)
	assert.Equal(t, "a1 a2", next()+" "+next())
}

// frozen is a replica that stops in the middle of its turn.
type frozen struct {
	entered chan struct{}
	until   context.Context
}

func (f frozen) Send(context.Context, string, []*message.Message) []error {
	close(f.entered)
	<-f.until.Done()
	return []error{f.until.Err()}
}

func TestAFrozenRelayLosesItsTurn(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	b := newBench(t, "sql://")
	next := b.subscribe("t")
	impatient := postgres.New(b.db).Within(postgres.Share{}, time.Second)
	first := frozen{make(chan struct{}), t.Context()}
	b.relay(impatient, first)
	require.NoError(t, b.add("t", "a1").Commit())
	testenv.Receive(t, first.entered)

	b.relay(postgres.New(b.db), b.broker)
	assert.Equal(t, "a1", next())
}

func TestAddRefusesWhatNoBrokerWouldTake(t *testing.T) {
	t.Parallel()
	tx := newBench(t, "sql://").add("t")
	defer tx.Rollback()
	msg := message.NewMessage("1", []byte(strings.Repeat("x", event.MaxSize+1)))
	require.ErrorContains(t, outbox.Add(t.Context(), tx, msg), "topic")
	msg.Metadata[event.Topic] = "t"
	require.ErrorContains(t, outbox.Add(t.Context(), tx, msg), "too large")
}

// recording is a broker that takes everything.
type recording chan string

func (r recording) Send(_ context.Context, _ string, msgs []*message.Message) []error {
	r <- msgs[0].UUID
	return make([]error, len(msgs))
}

func TestNoEventIsSentBeforeTheStandbyHasIt(t *testing.T) {
	t.Parallel()
	primary, standby := testenv.Replicated(t)
	require.NoError(t, testenv.Migrate(t.Context(), primary.URL, false, store.Schema))
	b := &bench{t: t, db: testenv.Open(t, primary.URL)}
	standby.Crash()
	tx := b.add("t", "a1")
	_, err := tx.ExecContext(t.Context(), `SET LOCAL synchronous_commit = local`) // A restart of the primary leaves the same.
	require.NoError(t, errors.Join(err, tx.Commit()))

	sent := make(recording, 10)
	b.relay(postgres.New(b.db), sent)
	testenv.AwaitValue(t, b.db, true, `
		SELECT NOT EXISTS (TABLE millrace_outbox) OR EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep')`)
	require.Empty(t, sent)
	require.NoError(t, standby.Restart(t.Context()))
	assert.Equal(t, "a1", testenv.Receive(t, sent))
}
