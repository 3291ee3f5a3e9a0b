package process_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"

	"example.com/millrace/app/history"
	"example.com/millrace/app/operator"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

func reprocess(ctx context.Context, o *operator.Operator, consumer string, since time.Time) (string, error) {
	a, err := history.New(o).Reprocess(ctx, history.Reprocess{Consumer: consumer, Since: since, Tell: quietly})
	return a.Result, err
}

// nextMillisecond returns a time that lies between what was sent before and what is sent afterwards.
func (f *fleet) nextMillisecond() time.Time {
	at := time.Now().Add(time.Millisecond)
	testenv.AwaitValue(f.t, f.db, true, `SELECT now() > $1`, at.Add(time.Millisecond))
	return at
}

// forgetWork does to the database what a restore from before the first message would.
func (f *fleet) forgetWork() {
	testenv.Exec(f.t, f.db, `DELETE FROM processed_messages WHERE consumer <> 'second'`)
	testenv.Exec(f.t, f.db, `DELETE FROM log WHERE consumer = 'first'`)
}

// addCaller gives the fleet a consumer that calls a provider.
func (f *fleet) addCaller(call func(Counted) error) {
	f.extra.Consumers = []handlers.Consumer{handlers.Call("caller", "in",
		func(_ context.Context, _ string, e Counted) (bool, error) { return true, call(e) },
		func(context.Context, *handlers.Tx, Counted, bool) error { return nil })}
}

func (f *fleet) awaitCalled() {
	testenv.AwaitValue(f.t, f.db, f.sent, `SELECT count(*) FROM processed_messages WHERE consumer = 'caller'`)
}

func TestReprocessingLeavesTheBacklogToTheConsumer(t *testing.T) {
	eachBrokerWithHistory(t, func(t *testing.T, f *fleet) {
		f.send(50)
		f.consumeAll(t)
		o := f.operator()
		_, err := o.Pause(t.Context(), "first")
		require.NoError(t, err)
		f.start()
		f.send(50)
		since := f.nextMillisecond()
		f.send(50)

		result, err := reprocess(t.Context(), o, "first", since)
		require.NoError(t, err)
		assert.Equal(t, "0 applied; 50 more are in its backlog, and are left to it", result)
		_, err = o.Resume(t.Context(), "first")
		require.NoError(t, err)
		f.awaitOnceInOrder()
	})
}

func TestReprocessingBesideAReplicaCallsNoProviderTwice(t *testing.T) {
	eachBrokerWithHistory(t, func(t *testing.T, f *fleet) {
		var calls atomic.Int64
		calling, answer := make(chan struct{}), make(chan struct{})
		f.addCaller(func(Counted) error {
			if calls.Add(1) == 1 {
				close(calling)
				<-answer
			}
			return nil
		})
		f.start()
		f.send(1)
		testenv.Receive(t, calling)
		_, err := reprocess(t.Context(), f.operator(), "caller", time.Now().Add(-time.Hour))
		close(answer)
		require.NoError(t, err)
		f.awaitCalled()
		assert.EqualValues(t, 1, calls.Load())
	})
}

func TestTwoReprocessingsAtOnceCallNoProviderTwice(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	var calls atomic.Int64
	f.addCaller(func(Counted) error {
		calls.Add(1)
		time.Sleep(100 * time.Millisecond) // The provider's own time.
		return nil
	})
	r := f.start()
	f.send(20)
	f.awaitCalled()
	r.awaitStatusOf(t, 2, isDrained)
	f.forgetWork()
	calls.Store(0)

	var commands sync.WaitGroup
	for _, o := range []*operator.Operator{f.operator(), f.operator()} {
		commands.Go(func() {
			_, err := reprocess(t.Context(), o, "caller", time.Now().Add(-time.Hour))
			assert.NoError(t, err)
		})
	}
	commands.Wait()
	assert.EqualValues(t, 20, calls.Load())
}

func TestReprocessingDoesNotRunWhatIsParked(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	var calls atomic.Int64
	f.addCaller(func(Counted) error { return handlers.Permanent(fmt.Errorf("call %d is refused", calls.Add(1))) })
	r := f.start()
	f.send(1)
	testenv.AwaitValue(t, f.db, 1, `SELECT count(*) FROM millrace_dead_letters`)
	r.awaitStatusOf(t, 2, isDrained)
	result, err := reprocess(t.Context(), f.operator(), "caller", time.Now().Add(-time.Hour))
	require.NoError(t, err)
	assert.EqualValues(t, 1, calls.Load())
	assert.Equal(t, "0 applied, 1 left waiting or parked", result)
}

func TestReprocessingDoesNotTrustAProducersClock(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.URL(t, "apache-kafka"))
	producer := f.kafkaClient()
	f.produce(producer, 50, time.Now().Add(-2*time.Hour))
	f.produce(producer, 50, time.Now())
	f.consumeAll(t)
	o, since := f.operator(), time.Now().Add(-time.Hour)
	result, err := reprocess(t.Context(), o, "first", since)
	require.NoError(t, err, "while all have markers, their times do not matter")
	assert.Equal(t, "0 applied, 50 applied already", result)

	f.forgetWork()
	_, err = reprocess(t.Context(), o, "first", since)
	require.ErrorContains(t, err, "50 messages with no marker are dated earlier")
	assert.Zero(t, f.count("log WHERE consumer = 'first'"))

	a, err := history.New(o).Reprocess(t.Context(), history.Reprocess{Consumer: "first", Since: since, ByProducerTime: true, Tell: quietly})
	require.NoError(t, err)
	assert.Equal(t, "50 applied", a.Result)

	f.forgetWork()
	result, err = reprocess(t.Context(), o, "first", time.Time{})
	require.NoError(t, err)
	assert.Equal(t, "100 applied", result)
	f.start()
	f.awaitOnceInOrder()
}

func TestACancelledKeyIsHeldUntilAllItsLettersAreGone(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	mend := f.failFirstOf("k", handlers.RetryAfter(time.Hour, nil))
	for n := range 4 {
		f.sendNth(n, "k")
	}
	r := f.start()
	testenv.AwaitValue(t, f.db, 4, `SELECT count(*) FROM millrace_waiting_messages`)
	_, err := r.Operator.CancelKey(t.Context(), "first", "k")
	require.NoError(t, err)
	mend()
	f.sendNth(1, "k") // A copy.
	f.sendNth(4, "k")
	r.awaitStatus(t, isDrained)
	const applied = `SELECT coalesce(string_agg(n::text, ' ' ORDER BY id), '') FROM log WHERE consumer = 'first'`
	require.Empty(t, testenv.Value[string](t, f.db, applied))
	assert.Equal(t, 1, f.count("millrace_waiting_messages"))

	for _, end := range []string{"max", "min"} {
		discard(t, r.Operator, testenv.Value[int64](t, f.db, `SELECT `+end+`(id) FROM millrace_dead_letters`))
		assert.Equal(t, 1, f.count("millrace_waiting_keys WHERE held_by = (SELECT min(id) FROM millrace_dead_letters)"))
	}
	assert.Equal(t, map[string]int64{"applied": 2}, r.replayAll(t))
	testenv.AwaitValue(t, f.db, "1 2 4", applied)
}

func TestACancelHoldsNoKeyOfAConsumerThatSkipsWhatIsParked(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.options.SkipParked = true
	f.failFirstOf("k", handlers.RetryAfter(time.Hour, nil))
	f.sendNth(0, "k")
	r := f.start()
	testenv.AwaitValue(t, f.db, 1, `SELECT count(*) FROM millrace_waiting_messages`)
	_, err := r.Operator.CancelKey(t.Context(), "first", "k")
	require.NoError(t, err)
	f.sendNth(1, "k")
	f.awaitProgress(1)
}

func TestACancelledMessageIsFoundByItsFlow(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.failFirstOf("k", handlers.RetryAfter(time.Hour, nil))
	msg := counted("k", 0)
	middleware.SetCorrelationID("ticket/7", msg)
	require.NoError(t, f.broker.Publish("in", msg))
	r := f.start()
	testenv.AwaitValue(t, f.db, 1, `SELECT count(*) FROM millrace_waiting_messages`)
	_, err := r.Operator.CancelKey(t.Context(), "first", "k")
	require.NoError(t, err)
	found, err := r.Operator.Lookup(t.Context(), "ticket/7")
	require.NoError(t, err)
	require.Len(t, found.Parked, 1)

	discard(t, r.Operator, found.Parked[0].ID)
	found, err = r.Operator.Lookup(t.Context(), "ticket/7")
	require.NoError(t, err)
	assert.Len(t, found.Discarded, 1)
}

func TestRestoredWorkThatTheBrokerHasDroppedFailsAReprocessing(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.URL(t, "apache-kafka"))
	f.send(50)
	f.consumeAll(t)
	kafka := kadm.NewClient(f.kafkaClient())
	ends, err := kafka.ListEndOffsets(t.Context(), f.topic())
	require.NoError(t, err)
	_, err = kafka.DeleteRecords(t.Context(), ends.Offsets())
	require.NoError(t, err)
	result, err := reprocess(t.Context(), f.operator(), "first", time.Time{})
	require.NoError(t, err)
	assert.Contains(t, result, "the broker had dropped what came before")

	f.forgetWork()
	testenv.Exec(t, f.db, `UPDATE millrace_broker_positions SET position = 0`)
	_, err = reprocess(t.Context(), f.operator(), "first", time.Time{})
	require.ErrorContains(t, err, "beyond where this database last saw the consumer")
}

// Each round sends more, obstructs or frees a key, and runs two commands at once. Any of them may refuse.
func TestAnyMixOfAnOperatorsActionsKeepsEachKeysOrder(t *testing.T) {
	testenv.Slow(t)
	eachBrokerWithHistory(t, func(t *testing.T, f *fleet) {
		f.asReadModel().options.HoldKey = true
		keys := keysOf("k", 4)
		var obstacles sync.Map
		f.before = func(_ context.Context, _ *handlers.Tx, e Counted) error {
			if obstacle, found := obstacles.Load(e); found {
				return obstacle.(error)
			}
			return nil
		}
		r := f.start()
		commands := []func(o *operator.Operator, key string){
			func(o *operator.Operator, _ string) { _, _ = rebuild(t.Context(), o) },
			func(o *operator.Operator, _ string) {
				_, _ = reprocess(t.Context(), o, "first", time.Now().Add(-time.Hour))
			},
			func(o *operator.Operator, _ string) { _, _ = o.RunBulk(t.Context(), operator.Bulk{}) },
			func(o *operator.Operator, key string) { _, _ = o.CancelKey(t.Context(), "first", key) },
			func(o *operator.Operator, key string) { _, _ = o.RunKey(t.Context(), "first", key) },
		}
		operators := []*operator.Operator{f.operator(), f.operator()}
		random := rand.New(rand.NewPCG(28, 0))
		for n := range testenv.Long(16, 150) {
			if random.IntN(4) == 0 {
				obstacles.Clear()
			}
			obstacle := []error{handlers.RetryAfter(time.Hour, nil), handlers.Permanent(errors.New("a bug"))}[random.IntN(2)]
			obstacles.Store(Counted{keys[random.IntN(len(keys))], max(n-random.IntN(3), 0)}, obstacle)
			f.sendNth(n, keys...)
			var running sync.WaitGroup
			for _, o := range operators {
				command, key := commands[random.IntN(len(commands))], keys[random.IntN(len(keys))]
				running.Go(func() { command(o, key) })
			}
			running.Wait()
			require.Zero(t, f.count(`(SELECT n, row_number() OVER (PARTITION BY key ORDER BY id) - 1 AS place
				FROM log WHERE consumer = 'first') events WHERE n <> place`), "out of order in round %d", n)
		}
		obstacles.Clear()
		testenv.Await(t, func() error {
			r.replayAll(t)
			testenv.Exec(t, f.db, `UPDATE millrace_waiting_keys SET due_at = now() WHERE lease IS NULL`)
			if left := f.sent - f.count("log WHERE consumer = 'first'") + f.count("millrace_dead_letters") + f.count("millrace_waiting_keys"); left > 0 {
				return fmt.Errorf("%d are left", left)
			}
			return nil
		})
		f.awaitOnceInOrder()
		assert.True(t, f.caughtUp())
	})
}

func TestStartAtJudgesEachRecordByItsOwnTime(t *testing.T) {
	t.Parallel()
	for _, client := range []string{"", "client=watermill"} {
		t.Run(client, func(t *testing.T) {
			t.Parallel()
			f := newFleet(t, testenv.URL(t, "apache-kafka")).asReadModel()
			producer, start := f.kafkaClient(), time.Now()
			f.produce(producer, 1, start.Add(10*time.Minute))
			f.produce(producer, 149, start.Add(-time.Minute))
			f.produce(producer, 50, start.Add(time.Millisecond))
			if f.options.StartAt = start; client != "" {
				f.settings.BrokerURL = testenv.WithOption(f.settings.BrokerURL, client)
			}
			for range 2 { // The second replica finds a group that has begun.
				r := f.start()
				r.awaitStatus(t, isDrained)
				r.stop()
				require.Equal(t, 51, f.count("log WHERE consumer = 'first'"))
				f.produce(producer, 1, start.Add(-time.Minute))
			}
			assert.Equal(t, "51 applied", f.mustRebuild())
		})
	}
}

func TestStartAtChangesNothingForAConsumerThatHasAPosition(t *testing.T) {
	eachBrokerWithHistory(t, func(t *testing.T, f *fleet) {
		f.asReadModel().send(50)
		f.consumeAll(t)
		f.send(50)
		f.options.StartAt = time.Now().Add(time.Hour)
		f.consumeAll(t)
		f.mustRefuseToRebuild("100 messages that the consumer has applied")
	})
}
