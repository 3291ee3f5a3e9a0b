package process_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/app/history"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/manage"
)

// kafkaClient is another team's client of the fleet's first topic.
func (f *fleet) kafkaClient(options ...kgo.Opt) *kgo.Client {
	options = append(options, kgo.SeedBrokers(strings.TrimPrefix(f.settings.BrokerURL, "kafka://")), kgo.DefaultProduceTopic(f.topic()))
	client, err := kgo.NewClient(options...)
	require.NoError(f.t, err)
	f.t.Cleanup(client.Close)
	return client
}

// produce is send from such a client, whose clock shows the given time.
func (f *fleet) produce(client *kgo.Client, n int, at time.Time) {
	records := make([]*kgo.Record, n)
	for i := range records {
		key := fmt.Sprint(f.sent % 50)
		body := fmt.Appendf(nil, `{"eventId":"evt_%d","type":"Counted","key":%q,"n":%d}`, f.sent, key, f.sent/50)
		records[i] = &kgo.Record{Key: []byte(key), Value: body, Timestamp: at}
		f.sent++
	}
	require.NoError(f.t, client.ProduceSync(f.t.Context(), records...).FirstErr())
}

func (f *fleet) configureTopic(settings map[string]string) {
	var changes []kadm.AlterConfig
	for name, value := range settings {
		changes = append(changes, kadm.AlterConfig{Name: name, Value: &value})
	}
	kafka := kadm.NewClient(f.kafkaClient())
	answers, err := kafka.AlterTopicConfigs(f.t.Context(), changes, f.topic())
	require.NoError(f.t, err)
	require.NoError(f.t, answers[0].Err)
	testenv.Await(f.t, func() error {
		described, err := kafka.DescribeTopicConfigs(f.t.Context(), f.topic())
		if err != nil {
			return err
		}
		for _, config := range described[0].Configs {
			if want, set := settings[config.Key]; set && want != config.MaybeValue() {
				return errors.New("the broker has yet to hear of " + config.Key)
			}
		}
		return nil
	})
}

// consumeAll runs a replica until all that was sent is applied in order, and passed on the broker.
func (f *fleet) consumeAll(t *testing.T) {
	r := f.start()
	f.awaitOnceInOrder()
	r.awaitStatus(t, isDrained)
	r.stop()
}

// mustRefuseToRebuild also checks that the model keeps its very rows.
func (f *fleet) mustRefuseToRebuild(why string) {
	f.t.Helper()
	const rows = `SELECT count(*) || ' rows from ' || coalesce(min(id), 0) FROM log WHERE consumer = 'first'`
	before := testenv.Value[string](f.t, f.db, rows)
	_, err := rebuild(f.t.Context(), f.operator())
	assert.Equal(f.t, before, testenv.Value[string](f.t, f.db, rows))
	require.ErrorContains(f.t, err, why)
	assert.True(f.t, f.caughtUp())
}

func TestARebuildRefusesACompactedTopic(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.URL(t, "apache-kafka")).asReadModel()
	f.send(200)
	f.consumeAll(t)
	f.configureTopic(map[string]string{"cleanup.policy": "compact"})
	f.mustRefuseToRebuild("the topic is compacted")
}

func TestARebuildRefusesATopicThatWasOnceCompacted(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.URL(t, "apache-kafka")).asReadModel()
	f.send(200)
	f.consumeAll(t)
	f.configureTopic(map[string]string{"cleanup.policy": "compact", "segment.ms": "1", "min.cleanable.dirty.ratio": "0.01"})
	f.send(50) // These close the segments.
	f.consumeAll(t)
	testenv.Await(t, func() error {
		span, err := manage.Of(f.broker).Span(t.Context(), "in", "", time.Time{})
		if err != nil {
			return err
		}
		left := 0
		if err := manage.Of(f.broker).Read(t.Context(), "in", span, func(backend.Record) { left++ }); err != nil || left < f.sent {
			return err
		}
		return errors.New("nothing is compacted yet")
	})
	f.configureTopic(map[string]string{"cleanup.policy": "delete"})
	f.pruneMarkers()
	f.mustRefuseToRebuild("removed from within the topic")
}

func TestAbortedTransactionsAreNoHolesInARebuild(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.URL(t, "apache-kafka")).asReadModel()
	producer := f.kafkaClient(kgo.TransactionalID(f.topic()))
	for _, end := range []kgo.TransactionEndTry{kgo.TryCommit, kgo.TryAbort, kgo.TryCommit} {
		require.NoError(t, producer.BeginTransaction())
		f.produce(producer, 50, time.Now())
		require.NoError(t, producer.EndTransaction(t.Context(), end))
		if end == kgo.TryAbort {
			f.sent -= 50
		}
	}
	f.consumeAll(t)
	assert.Equal(t, "100 applied", f.mustRebuild())
	f.awaitOnceInOrder()
}

func TestARebuildRefusesKeysThatAddedPartitionsHaveSplit(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.URL(t, "apache-kafka")).asReadModel()
	f.send(100)
	f.consumeAll(t)
	grown, err := kadm.NewClient(f.kafkaClient()).UpdatePartitions(t.Context(), 6, f.topic())
	require.NoError(t, errors.Join(err, grown.Error()))
	testenv.Await(t, func() error {
		if span, err := manage.Of(f.broker).Span(t.Context(), "in", "", time.Time{}); err != nil || len(span.Parts) < 6 {
			return errors.Join(err, errors.New("the partitions are not there yet"))
		}
		return nil
	})
	assert.Equal(t, "100 applied", f.mustRebuild(), "no key has moved yet")

	f.produce(f.kafkaClient(), 100, time.Now())
	f.consumeAll(t)
	f.mustRefuseToRebuild("more than one partition")
	_, err = history.New(f.operator()).Rebuild(t.Context(), history.Rebuild{Consumer: "first", Partial: true, Tell: quietly})
	require.ErrorContains(t, err, "add --unordered")
	_, err = history.New(f.operator()).Rebuild(t.Context(), history.Rebuild{Consumer: "first", Unordered: true, Tell: quietly})
	require.NoError(t, err)
	f.awaitOnce()
}

func TestARebuildRefusesABuildThatCannotReadWhatWasApplied(t *testing.T) {
	eachBrokerWithHistory(t, func(t *testing.T, f *fleet) {
		f.asReadModel()
		for n := range 5 {
			f.sendNth(n, f.settings.ServiceName)
		}
		f.consumeAll(t)
		invalidKeys.Store(f.settings.ServiceName, true)
		f.mustRefuseToRebuild("5 messages that the consumer has had cannot be read")
		result, err := reprocess(t.Context(), f.operator(), "first", time.Time{})
		require.NoError(t, err)
		assert.Equal(t, "0 applied, 5 applied already", result)

		f.pruneMarkers()
		_, err = reprocess(t.Context(), f.operator(), "first", time.Time{})
		require.NoError(t, err)
		f.mustRefuseToRebuild("5 messages that the consumer has had cannot be read")
	})
}

func TestACopyThatWasSetAsideDoesNotHideAnAppliedMessageFromARebuild(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://").asReadModel()
	key := f.settings.ServiceName
	f.sendNth(0, key)
	f.consumeAll(t)
	invalidKeys.Store(key, true)
	f.sendNth(0, key)
	r := f.start()
	testenv.AwaitValue(t, f.db, 1, `SELECT count(*) FROM millrace_dead_letters`)
	f.mustRefuseToRebuild("discarded or unreadable")

	invalidKeys.Delete(key)
	discard(t, r.Operator, testenv.Value[int64](t, f.db, `SELECT id FROM millrace_dead_letters`))
	f.mustRefuseToRebuild("discarded or unreadable")
}

func TestARebuildRefusesToSkipWhatWasDiscardedAsTooOld(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://").asReadModel()
	publish := func() {
		body := `{"eventId":"e","type":"Counted","key":"k","n":0,"occurredAt":"2020-01-01T00:00:00Z"}`
		require.NoError(t, f.broker.Publish("in", message.NewMessage("", []byte(body))))
	}
	publish()
	f.sent++
	f.consumeAll(t)
	f.pruneMarkers()
	publish()
	r := f.start()
	testenv.AwaitValue(t, f.db, 1, `SELECT count(*) FROM millrace_dead_letters`)
	discard(t, r.Operator, testenv.Value[int64](t, f.db, `SELECT id FROM millrace_dead_letters`))
	f.mustRefuseToRebuild("discarded as too old")
}

func TestAMessageThatWasAlwaysInvalidDoesNotStopARebuild(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://").asReadModel()
	invalidKeys.Store(f.settings.ServiceName, true)
	f.sendNth(0, f.settings.ServiceName)
	f.sendNth(1, f.settings.ServiceName)
	f.sendNth(0, "valid")
	r := f.start()
	testenv.AwaitValue(t, f.db, 2, `SELECT count(*) FROM millrace_dead_letters`)
	r.awaitStatus(t, isDrained)
	discard(t, r.Operator, testenv.Value[int64](t, f.db, `SELECT min(id) FROM millrace_dead_letters`))
	assert.Equal(t, "1 applied, 1 discarded, 1 parked", f.mustRebuild())
	assert.True(t, f.caughtUp())
}

func TestAModelIsNotCaughtUpWhileARebuildHasLeftHoles(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://").asReadModel()
	var broken atomic.Bool
	f.before = func(_ context.Context, _ *handlers.Tx, e Counted) error {
		if broken.Load() && e.N == 1 {
			return handlers.Permanent(errors.New("a bug"))
		}
		return nil
	}
	f.send(53)
	f.consumeAll(t)
	broken.Store(true)
	_, err := rebuild(t.Context(), f.operator())
	assert.False(t, f.caughtUp())
	require.ErrorContains(t, err, "lacks 3 messages")

	broken.Store(false)
	assert.Equal(t, map[string]int64{"applied": 3}, f.start().replayAll(t))
	assert.True(t, f.caughtUp())
	f.awaitOnceInOrder()
}

func TestARebuildRefusesATopicThatWasMadeAgain(t *testing.T) {
	t.Parallel()
	for name, why := range map[string]string{"with markers": "10 messages that the consumer has applied", "pruned": "markers were pruned"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFleet(t, "sql://").asReadModel()
			f.send(10)
			f.consumeAll(t)
			if name == "pruned" {
				f.pruneMarkers()
			}
			require.NoError(t, manage.Of(f.broker).Delete(t.Context(), "in"))
			f.send(10)
			f.consumeAll(t)
			f.mustRefuseToRebuild(why)
		})
	}
}

func TestARebuildLeavesWaitingMessagesWaitingAndInOrder(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://").asReadModel()
	var mended atomic.Bool
	f.before = func(_ context.Context, _ *handlers.Tx, e Counted) error {
		if e.N == 1 && !mended.Load() {
			return handlers.RetryAfter(time.Hour, nil)
		}
		return nil
	}
	for n := range 5 {
		f.sendNth(n, "k")
	}
	r := f.start()
	testenv.AwaitValue(t, f.db, 4, `SELECT count(*) FROM millrace_waiting_messages`)
	r.awaitStatus(t, isDrained)
	f.mustRebuild()
	assert.True(t, f.caughtUp())
	require.Equal(t, "4 waiting, 0 parked", fmt.Sprintf("%d waiting, %d parked", f.count("millrace_waiting_messages"), f.count("millrace_dead_letters")))

	mended.Store(true)
	_, err := r.Operator.RunKey(t.Context(), "first", "k")
	require.NoError(t, err)
	f.awaitOnceInOrder()
	assert.Equal(t, 5, f.emitted())
}
