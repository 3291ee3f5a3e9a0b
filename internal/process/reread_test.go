package process_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/app/history"
	"example.com/millrace/app/operator"
	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/process"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/manage"
	"example.com/millrace/pubsub/sqlbroker"
)

func eachBrokerWithHistory(t *testing.T, test func(t *testing.T, f *fleet)) {
	t.Parallel()
	for _, name := range []string{"apache-kafka", "sql"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newFleet(t, testenv.URL(t, name)))
		})
	}
}

// asReadModel lets the first consumer be rebuilt.
func (f *fleet) asReadModel() *fleet {
	f.options.Reset = func(ctx context.Context, tx *handlers.Tx) error {
		_, err := tx.ExecContext(ctx, `DELETE FROM log WHERE consumer = 'first'`)
		return err
	}
	return f
}

// operator stands for a command, which has a process of its own.
func (f *fleet) operator() *operator.Operator {
	s := f.build(f.settings)
	f.t.Cleanup(s.Close)
	return s.Operator
}

func (f *fleet) runKey(key string) {
	_, err := f.operator().RunKey(f.t.Context(), "first", key)
	require.NoError(f.t, err)
}

func discard(t *testing.T, o *operator.Operator, letter int64) {
	t.Helper()
	_, err := o.Discard(t.Context(), letter)
	require.NoError(t, err)
}

func quietly(string) {}

func rebuild(ctx context.Context, o *operator.Operator) (string, error) {
	a, err := history.New(o).Rebuild(ctx, history.Rebuild{Consumer: "first", Tell: quietly})
	return a.Result, err
}

func (f *fleet) mustRebuild() string {
	f.t.Helper()
	result, err := rebuild(f.t.Context(), f.operator())
	require.NoError(f.t, err)
	return result
}

func (f *fleet) pruneMarkers() {
	_, err := idempotency.Prune(f.t.Context(), f.db, 0)
	require.NoError(f.t, err)
	require.Zero(f.t, f.count("processed_messages"))
}

func (f *fleet) caughtUp() bool {
	caughtUp, err := handlers.CaughtUp(f.t.Context(), f.db, "first")
	require.NoError(f.t, err)
	return caughtUp
}

// emitted counts the rows that the outbox has ever had.
func (f *fleet) emitted() int {
	return testenv.Value[int](f.t, f.db, `SELECT coalesce(pg_sequence_last_value(pg_get_serial_sequence('millrace_outbox', 'id')), 0)`)
}

func TestReprocessingAppliesWhatWasIgnored(t *testing.T) {
	eachBrokerWithHistory(t, func(t *testing.T, f *fleet) {
		var ignoring atomic.Bool
		f.options.Middleware = []message.HandlerMiddleware{func(next message.HandlerFunc) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				if ignoring.Load() {
					return nil, nil
				}
				return next(msg)
			}
		}}
		r := f.start()
		f.send(100)
		f.awaitOnce()
		ignoring.Store(true)
		f.send(200)
		r.awaitStatus(t, func(c consumerStatus) bool { return c.Ignored == 200 && isDrained(c) })
		ignoring.Store(false)
		_, err := r.Operator.Pause(t.Context(), "first")
		require.NoError(t, err)

		since := time.Now().Add(-time.Hour)
		result, err := reprocess(t.Context(), f.operator(), "first", since)
		require.NoError(t, err)
		assert.Equal(t, "200 applied, 100 applied already", result)
		f.awaitOnceInOrder()
		result, err = reprocess(t.Context(), f.operator(), "first", f.nextMillisecond())
		require.NoError(t, err)
		assert.Equal(t, "0 applied", result)

		f.pruneMarkers()
		const skipped = "0 applied, 300 skipped as older than the markers that are left"
		_, err = reprocess(t.Context(), f.operator(), "first", since)
		require.ErrorContains(t, err, "not all of that period could be checked: "+skipped)
		result, err = reprocess(t.Context(), f.operator(), "first", time.Time{})
		require.NoError(t, err)
		assert.Equal(t, skipped, result)
		f.awaitOnceInOrder()
	})
}

func TestARebuildEmitsOnlyForWhatWasNeverApplied(t *testing.T) {
	eachBrokerWithHistory(t, func(t *testing.T, f *fleet) {
		r := f.asReadModel().start()
		f.send(100)
		f.awaitOnce()
		f.pruneMarkers()
		f.send(100)
		f.awaitOnce()

		f.fail.Store(new(handlers.Permanent(errors.New("a bug"))))
		f.send(3)
		testenv.AwaitValue(t, f.db, 3, `SELECT count(*) FROM millrace_dead_letters`)
		f.fail.Store(new(handlers.RetryAfter(time.Hour, nil)))
		f.send(4)
		testenv.AwaitValue(t, f.db, 4, `SELECT count(*) FROM millrace_waiting_messages`)
		r.awaitStatus(t, isDrained)
		r.stop()
		f.fail.Store(nil)
		f.send(5)

		assert.Equal(t, "212 applied", f.mustRebuild())
		assert.Equal(t, 212, f.emitted())
		assert.Equal(t, "212 applied", f.mustRebuild())
		assert.Equal(t, 212, f.emitted())
		f.start().awaitStatus(t, isDrained)
		f.awaitOnceInOrder()
		assert.Zero(t, f.count("millrace_waiting_keys"))
	})
}

func TestWhatFailsInARebuildHoldsItsKeyAndEmitsNothingLater(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://").asReadModel()
	var broken atomic.Bool
	f.before = func(_ context.Context, _ *handlers.Tx, e Counted) error {
		if broken.Load() && e.Key == "7" && e.N == 1 {
			return errors.New("a bug")
		}
		return nil
	}
	r := f.start()
	f.send(200)
	f.awaitOnce()
	r.awaitStatus(t, isDrained)
	f.pruneMarkers()
	broken.Store(true)
	_, err := rebuild(t.Context(), f.operator())
	require.ErrorContains(t, err, "197 applied, 1 parked, 2 stored to wait. The model lacks 3 messages")

	broken.Store(false)
	_, err = r.Operator.Replay(t.Context(), testenv.Value[int64](t, f.db, `SELECT id FROM millrace_dead_letters`), false)
	require.NoError(t, err)
	f.awaitOnceInOrder()
	assert.Equal(t, 200, f.emitted())
}

func TestALetterFromBeforeARebuildDoesNotOvertakeWhatTheRebuildParked(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://").asReadModel()
	var failsAt atomic.Int64
	failsAt.Store(3)
	f.before = func(_ context.Context, _ *handlers.Tx, e Counted) error {
		if e.Key == "7" && int64(e.N) == failsAt.Load() {
			return errors.New("a bug")
		}
		return nil
	}
	r := f.start()
	f.send(200)
	testenv.AwaitValue(t, f.db, true, `SELECT EXISTS (SELECT FROM millrace_waiting_keys WHERE held_by IS NOT NULL)`)
	r.awaitStatus(t, isDrained)
	failsAt.Store(1)
	_, err := rebuild(t.Context(), f.operator())
	require.ErrorContains(t, err, "The model lacks 2 messages")
	failsAt.Store(-1)
	assert.Equal(t, map[string]int64{"applied": 1}, r.replayAll(t))
	f.awaitOnceInOrder()
}

// A replica that froze after the gate must not write into the new model when it wakes.
func TestNoWorkIsCarriedAcrossARebuild(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://").asReadModel()
	command := f.operator()
	frozen, thaw, woke := make(chan struct{}), make(chan struct{}), make(chan struct{})
	var first atomic.Bool
	f.options.Middleware = []message.HandlerMiddleware{func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			if handlers.MetaOf(msg.Context()).ID == "evt_50" && first.CompareAndSwap(false, true) {
				close(frozen)
				<-thaw
				defer close(woke)
				msg.SetContext(context.WithoutCancel(msg.Context())) // It has noticed nothing.
			}
			return next(msg)
		}
	}}
	r := f.start()
	f.send(51)
	testenv.Receive(t, frozen)
	f.awaitProgress(50)

	// This rebuild empties the model, and is interrupted at its first message.
	interrupted, interrupt := context.WithCancel(t.Context())
	f.options.Middleware = []message.HandlerMiddleware{func(message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			interrupt()
			<-msg.Context().Done()
			return nil, msg.Context().Err()
		}
	}}
	_, err := rebuild(interrupted, f.operator())
	require.ErrorIs(t, err, context.Canceled)
	close(thaw)
	testenv.Receive(t, woke)
	assert.Zero(t, f.count("log WHERE consumer = 'first'"))
	assert.False(t, f.caughtUp())

	testenv.Exec(t, f.db, `UPDATE millrace_consumer_rebuilds SET running_until = now()`) // as if its command had died
	r.awaitStatus(t, hasProblem("its rebuild was interrupted"))
	assert.False(t, f.caughtUp())
	_, err = reprocess(t.Context(), command, "first", time.Now())
	require.ErrorContains(t, err, "must end first")

	_, err = rebuild(t.Context(), command)
	require.NoError(t, err)
	assert.True(t, f.caughtUp())
	f.send(100)
	f.awaitOnceInOrder()
}

func TestOfTwoRebuildsTheLaterOneWins(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://").asReadModel()
	f.start()
	f.send(200)
	f.awaitOnce()
	later := f.operator()

	begun := make(chan struct{})
	begin := sync.OnceFunc(func() { close(begun) })
	f.options.Middleware = []message.HandlerMiddleware{func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			if handlers.MetaOf(msg.Context()).ID == "evt_100" {
				begin()
				<-msg.Context().Done()
			}
			return next(msg)
		}
	}}
	earlier, ended := f.operator(), make(chan error)
	go func() {
		_, err := rebuild(t.Context(), earlier)
		ended <- err
	}()
	testenv.Receive(t, begun)
	_, err := rebuild(t.Context(), later)
	require.NoError(t, err)
	require.ErrorContains(t, testenv.Receive(t, ended), "taken the consumer over")
	f.awaitOnceInOrder()
}

func TestARebuildRefusesATopicThatLacksItsStart(t *testing.T) {
	eachBrokerWithHistory(t, func(t *testing.T, f *fleet) {
		r := f.asReadModel().start()
		f.send(100)
		f.awaitOnce()
		r.awaitStatus(t, isDrained)
		if host, isKafka := strings.CutPrefix(f.settings.BrokerURL, "kafka://"); isKafka {
			kafka, err := kadm.NewOptClient(kgo.SeedBrokers(host))
			require.NoError(t, err)
			defer kafka.Close()
			ends, err := kafka.ListEndOffsets(t.Context(), f.topic())
			require.NoError(t, err)
			_, err = kafka.DeleteRecords(t.Context(), ends.Offsets())
			require.NoError(t, err)
		} else {
			require.NoError(t, sqlbroker.Prune(t.Context(), postgres.New(f.db), 0))
		}
		f.send(50)
		f.awaitOnce()

		_, err := rebuild(t.Context(), f.operator())
		require.ErrorContains(t, err, "no longer has the start of the topic in: it has dropped")
		f.awaitOnceInOrder()
		assert.True(t, f.caughtUp())

		a, err := history.New(f.operator()).Rebuild(t.Context(), history.Rebuild{Consumer: "first", Partial: true, Tell: quietly})
		require.NoError(t, err)
		assert.Equal(t, "50 applied", a.Result)

		_, err = reprocess(t.Context(), f.operator(), "first", time.Now().Add(-time.Hour))
		require.ErrorContains(t, err, "the broker had dropped what came before")
	})
}

func TestARebuildThatCouldNotBeRightDeletesNothing(t *testing.T) {
	t.Parallel()
	for cause, prepare := range map[string]func(*fleet, replica){
		"has no option Reset":     func(*fleet, replica) {},
		"deploy this build first": func(f *fleet, _ replica) { f.asReadModel() },
		"on another broker": func(f *fleet, r replica) {
			r.stop()
			f.asReadModel().settings.BrokerURL = testenv.URL(f.t, "kafka")
		},
		"were not found in the topic": func(f *fleet, r replica) {
			r.stop()
			require.NoError(f.t, manage.Of(f.asReadModel().broker).Delete(f.t.Context(), "in"))
		},
		"empty the model: a bug": func(f *fleet, r replica) {
			r.stop()
			empty := f.asReadModel().options.Reset
			f.options.Reset = func(ctx context.Context, tx *handlers.Tx) error {
				return errors.Join(empty(ctx, tx), errors.New("empty the model: a bug"))
			}
		},
	} {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			f := newFleet(t, "sql://")
			r := f.start()
			f.send(10)
			f.awaitOnce()
			r.awaitStatus(t, isDrained)
			prepare(f, r)
			_, err := rebuild(t.Context(), f.operator())
			require.ErrorContains(t, err, cause)
			f.awaitOnceInOrder()
			assert.True(t, f.caughtUp())
		})
	}
}

func TestANewConsumerStartsAtItsTime(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"apache-kafka", "apache-kafka?client=watermill", "sql"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			name, option, _ := strings.Cut(name, "?")
			url := testenv.URL(t, name)
			if option != "" {
				url = testenv.WithOption(url, option)
			}
			f := newFleet(t, url)
			f.send(50)
			at := f.nextMillisecond()
			f.send(50)
			soon := time.Now().Add(4 * time.Second)
			record := func(name string, at time.Time) handlers.Consumer {
				return handlers.Plain(name, "in", func(ctx context.Context, tx *handlers.Tx, e Counted) error {
					_, err := tx.ExecContext(ctx, `INSERT INTO log (consumer, key, n) VALUES ($1, '', $2)`, name, e.N)
					return err
				}).With(handlers.Options{StartAt: at})
			}
			f.extra.Consumers = []handlers.Consumer{record("past", at), record("future", soon)}
			seen := func(want string) {
				t.Helper()
				testenv.AwaitValue(t, f.db, want, `SELECT coalesce(string_agg(format('%s %s from %s', consumer, count, min), ', ' ORDER BY consumer), '')
					FROM (SELECT consumer, count(*), min(n) FROM log WHERE key = '' GROUP BY 1) seen`)
			}
			r := f.start()
			testenv.AwaitValue(t, f.db, true, `SELECT now() > $1`, soon)
			f.send(50)
			seen("future 50 from 2, past 100 from 1")

			// A consumer that has a position keeps it, and reprocessing does not go back past its time.
			_, err := reprocess(t.Context(), r.Operator, "past", at.Add(-time.Hour))
			require.NoError(t, err)
			r.stop()
			f.send(50)
			f.extra.Consumers = []handlers.Consumer{record("past", time.Now()), record("future", soon)}
			f.start()
			seen("future 100 from 2, past 150 from 1")
		})
	}
}

func TestRabbitMQRefusesToReadAgainAndSaysWhatToDo(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.URL(t, "rabbitmq")).asReadModel()
	_, err := reprocess(t.Context(), f.operator(), "first", time.Now())
	require.ErrorContains(t, err, "no history to read again. Have the producers send")
	_, err = rebuild(t.Context(), f.operator())
	require.ErrorContains(t, err, "no history to read again. Fill the model")

	late := handlers.Plain("late", "in", func(context.Context, *handlers.Tx, Counted) error { return nil }).With(handlers.Options{StartAt: time.Now()})
	_, err = process.New(f.settings, []handlers.Module{{Name: "m", Consumers: []handlers.Consumer{late}}}, nil)
	require.ErrorContains(t, err, "Remove the option")
}

func TestALookupFindsAKeysEventsInOrderAndAFlowThroughEveryConsumer(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.options.SharedTx = true
	f.sendNth(0, "other")
	var want []string
	for n := range 60 {
		f.sendNth(n, "k")
		want = append(want, fmt.Sprint("k-", n))
	}
	r := f.start()
	f.awaitOnceInOrder()
	trail := func(id string) (found operator.Lookup, flows map[string][]string) {
		found, err := r.Operator.Lookup(t.Context(), id)
		require.NoError(t, err)
		flows = map[string][]string{}
		for _, p := range found.Processed {
			flows[p.Consumer] = append(flows[p.Consumer], p.CorrelationID)
		}
		return found, flows
	}
	found, flows := trail("k")
	assert.True(t, found.More)
	require.Len(t, found.Processed, 100)
	for _, consumer := range []string{"first", "second"} {
		assert.Equal(t, want[60-len(flows[consumer]):], flows[consumer])
	}
	found, flows = trail(want[7])
	assert.Equal(t, map[string][]string{"first": {want[7]}, "second": {want[7]}}, flows)
	assert.Equal(t, "first", found.Story()[0].Where)
}
