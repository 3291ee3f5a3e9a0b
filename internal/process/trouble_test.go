package process_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/operator"
	"example.com/millrace/handlers"
	"example.com/millrace/handlers/provider"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

// sendNth publishes the nth event of each key.
func (f *fleet) sendNth(n int, keys ...string) {
	var msgs []*message.Message
	for _, key := range keys {
		msg := message.NewMessage("", f.nextBody(key, n))
		msg.Metadata[event.Key] = key
		msgs = append(msgs, msg)
	}
	testenv.Await(f.t, func() error { return f.broker.Publish("in", msgs...) })
}

func keysOf(tenant string, count int) (keys []string) {
	for n := range count {
		keys = append(keys, fmt.Sprint(tenant, n))
	}
	return keys
}

func (f *fleet) count(table string) int {
	return testenv.Value[int](f.t, f.db, `SELECT count(*) FROM `+table)
}

func (r replica) replayAll(t *testing.T) map[string]int64 {
	action, err := r.Operator.RunBulk(t.Context(), operator.Bulk{})
	require.NoError(t, err)
	return action.Outcomes
}

func TestABadBuildParksAHandfulAndKeepsEveryKeyInOrder(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		f := newFleet(t, url)
		f.settings.MaxAttempts = 5
		f.before = func(ctx context.Context, tx *handlers.Tx, _ Counted) error {
			_, err := tx.ExecContext(ctx, `SELECT misspelt FROM log`)
			return err
		}
		bad := f.start()
		keys := keysOf("k", 200)
		pace := time.Tick(100 * time.Millisecond) // That is 100 messages a second.
		for step := range testenv.Long(40, 300) {
			<-pace
			f.sendNth(step/20, keys[step%20*10:][:10]...)
		}
		bad.awaitStatus(t, hasProblem(`column "misspelt" does not exist`))
		bad.stop()
		t.Logf("of %d, %d are parked and %d stored", f.sent, f.count("millrace_dead_letters"), f.count("millrace_waiting_messages"))
		assert.Less(t, f.count("millrace_dead_letters"), 5)

		f.before = nil
		f.start().replayAll(t)
		f.awaitOnceInOrder()
	})
}

func TestAHandlerThatWorksDoesNotHideOneThatFails(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	p := newPayouts(t, "sql://")
	var mended atomic.Bool
	r := p.with(handlers.Group("pay", "payouts",
		handlers.On(pay[Payout], handlers.OrderedBy(func(e Payout) string { return e.ID })),
		handlers.On(func(ctx context.Context, tx *handlers.Tx, e Transfer) error {
			if !mended.Load() {
				return errors.New("a bug")
			}
			return pay(ctx, tx, e)
		}, handlers.OrderedBy(func(e Transfer) string { return e.ID })))).start()
	for n := range 30 {
		p.publish(fmt.Sprint("p", n), "Payout", fmt.Sprintf(`"id":"%d"`, n))
		p.publish(fmt.Sprint("t", n), "Transfer", fmt.Sprintf(`"id":"%d"`, n))
		testenv.AwaitValue(t, p.db, n+1, `SELECT count(*) FROM paid`)
	}
	r.awaitStatus(t, hasProblem("a bug"))
	mended.Store(true)
	testenv.AwaitValue(t, p.db, 60, `SELECT (SELECT count(*) FROM paid) + (SELECT count(*) FROM millrace_dead_letters)`)
	assert.Less(t, p.count("millrace_dead_letters"), 5)
}

// callProvider makes the fleet's only consumer one that calls a provider, which answers as told.
func (f *fleet) callProvider(answer func(key string) (status int, retryAfter string)) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		status, retryAfter := answer(r.URL.Path[1:])
		w.Header().Set("Retry-After", retryAfter)
		w.WriteHeader(status)
	}))
	f.t.Cleanup(server.Close)
	f.alone = true
	f.extra.Consumers = []handlers.Consumer{handlers.External("first", "in", func(ctx context.Context, key string, e Counted) error {
		_, err := provider.Post(ctx, provider.Provider{Name: "the bank", URL: server.URL + "/" + e.Key}, key, e)
		return err
	})}
}

func TestWrongCredentialsAreTheConsumersTrouble(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	var status atomic.Int64
	status.Store(http.StatusUnauthorized)
	f.callProvider(func(string) (int, string) { return int(status.Load()), "" })
	r := f.start()
	f.sendNth(0, keysOf("k", 100)...)
	r.awaitStatus(t, hasProblem("the bank answered 401"))
	status.Store(http.StatusOK)
	testenv.AwaitValue(t, f.db, 100, `SELECT (SELECT count(*) FROM processed_messages) + (SELECT count(*) FROM millrace_dead_letters)`)
	assert.Less(t, f.count("millrace_dead_letters"), 5)
}

func TestMarkersThatCannotBeWrittenAreTheConsumersTrouble(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	if testenv.HasCitus(t, f.db) {
		t.Skip("Citus allows no trigger on a spread table")
	}
	r := f.start()
	testenv.Exec(t, f.db, `
		CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE insufficient_privilege; END $$;
		CREATE TRIGGER refuse BEFORE INSERT ON processed_messages EXECUTE FUNCTION refuse()`)
	f.send(200)
	r.awaitStatus(t, hasProblem("insufficient_privilege"))
	assert.Less(t, f.count("millrace_dead_letters"), 5)
	testenv.Exec(t, f.db, `DROP TRIGGER refuse ON processed_messages`)
	r.replayAll(t)
	f.awaitOnceInOrder()
}

func TestOneTenantsKeysDoNotHoldUpTheOthers(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	for name, refusal := range map[string]struct {
		status     int
		retryAfter string
	}{"429": {http.StatusTooManyRequests, "600"}, "503": {http.StatusServiceUnavailable, ""}} {
		t.Run(name, func(t *testing.T) {
			testenv.EachBroker(t, func(t *testing.T, url string) {
				f := newFleet(t, url)
				f.callProvider(func(key string) (int, string) {
					if strings.HasPrefix(key, "refused") {
						return refusal.status, refusal.retryAfter
					}
					return http.StatusOK, ""
				})
				r := f.start()
				f.sendNth(0, keysOf("refused", 100)...)
				r.awaitStatus(t, hasProblem("the bank answered"))
				assert.Less(t, f.count("millrace_waiting_messages"), 50, "while all is refused, the topic stays on the broker")

				began := time.Now()
				f.sendNth(0, keysOf("healthy", 20)...)
				testenv.AwaitValue(t, f.db, 20, `SELECT count(*) FROM processed_messages`)
				t.Log("the healthy keys took", time.Since(began))
				assert.Zero(t, f.count("millrace_dead_letters"))
			})
		})
	}
}

func TestBadMessagesWithNoKeyDoNotStopTheirQueue(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.options.FailureThreshold = 3
	f.before = func(_ context.Context, _ *handlers.Tx, e Counted) error {
		if e.N < 5 {
			return errors.New("a bad message")
		}
		return nil
	}
	f.sendKeyless("stream", 0, 0, 25)
	f.start().awaitStatus(t, hasProblem("a bad message"))
	f.awaitProgress(20)
	assert.Equal(t, 5, f.count("millrace_dead_letters"))
}

func TestAReplicaTakesNoMoreThanItsWindow(t *testing.T) {
	testenv.EachBroker(t, func(t *testing.T, url string) {
		testenv.Slow(t)
		f := newFleet(t, url)
		f.options.Window = 3
		var inside, most atomic.Int64
		f.before = func(ctx context.Context, tx *handlers.Tx, _ Counted) error {
			if n := inside.Add(1); n > most.Load() {
				most.Store(n)
			}
			defer inside.Add(-1)
			_, err := tx.ExecContext(ctx, `SELECT pg_sleep(0.02)`)
			return err
		}
		f.send(60)
		f.start()
		f.awaitOnceInOrder()
		assert.LessOrEqual(t, most.Load(), int64(3))
	})
}

func TestWorkThatOutlastsTheDrainIsCutOffAndComesAgain(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.settings.HandlerTimeout, f.settings.DrainTimeout = time.Hour, 100*time.Millisecond
	entered := make(chan struct{}, 1)
	f.before = func(ctx context.Context, _ *handlers.Tx, _ Counted) error {
		entered <- struct{}{}
		<-ctx.Done()
		return ctx.Err()
	}
	r := f.start()
	f.send(1)
	testenv.Receive(t, entered)
	r.stop()
	f.before = nil
	f.start()
	f.awaitOnce()
}

// failFirstOf makes the first event of one key fail, until mend is called.
func (f *fleet) failFirstOf(key string, err error) (mend func()) {
	var mended atomic.Bool
	f.before = func(_ context.Context, _ *handlers.Tx, e Counted) error {
		if e.Key == key && e.N == 0 && !mended.Load() {
			return err
		}
		return nil
	}
	return func() { mended.Store(true) }
}

func TestAMessageThatMayYetBeAppliedHoldsItsKey(t *testing.T) {
	t.Parallel()
	bug := errors.New("a bug")
	for name, c := range map[string]struct {
		options handlers.Options
		err     error
		held    int
	}{
		"by default":      {err: bug, held: 3},
		"with SkipParked": {err: bug, options: handlers.Options{SkipParked: true}},
		"Permanent":       {err: handlers.Permanent(bug)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFleet(t, "sql://")
			f.options = c.options
			mend := f.failFirstOf("0", c.err)
			r := f.start()
			f.send(200)
			f.awaitProgress(199 - c.held)
			testenv.AwaitValue(t, f.db, fmt.Sprint("1 ", c.held),
				`SELECT (SELECT count(*) FROM millrace_dead_letters) || ' ' || (SELECT count(*) FROM millrace_waiting_messages)`)
			mend()
			r.replayAll(t)
			if f.awaitOnce(); c.held > 0 {
				f.awaitOnceInOrder()
			}
		})
	}
}

func TestAReplayKeepsEachKeysOrder(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.options.Retry.First = time.Hour
	mend := f.failFirstOf("0", errors.New("a bug"))
	r := f.start()
	f.send(150)
	testenv.AwaitValue(t, f.db, 3, `SELECT count(*) FROM millrace_waiting_messages`)
	_, err := r.Operator.CancelKey(t.Context(), "first", "0")
	require.NoError(t, err)
	letters, err := r.Operator.DeadLetters(t.Context(), operator.Filter{Limit: 3})
	require.NoError(t, err)
	assert.Contains(t, letters[0].Reason, "a bug")

	assert.Equal(t, map[string]int64{"failed": 3}, r.replayAll(t))
	_, err = r.Operator.Replay(t.Context(), letters[2].ID, false)
	require.ErrorContains(t, err, fmt.Sprintf("dead letter %d comes before it", letters[0].ID))
	mend()
	assert.Equal(t, map[string]int64{"applied": 3}, r.replayAll(t))
	f.awaitOnceInOrder()
}

func TestABusyKeyThatHasWaitedCatchesUp(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.options.SharedTx = true
	mend := f.failFirstOf("hot", handlers.RetryAfter(1500*time.Millisecond, nil))
	f.start()
	sendMore := func() {
		var msgs []*message.Message
		for range 10 {
			msgs = append(msgs, message.NewMessage("", f.nextBody("hot", f.sent)))
			msgs[len(msgs)-1].Metadata[event.Key] = "hot"
		}
		require.NoError(t, f.broker.Publish("in", msgs...))
	}
	for _, waits := range []bool{true, false} { // The key is never idle until it has caught up.
		testenv.Await(t, func() error {
			if sendMore(); f.count("millrace_waiting_keys") > 0 != waits {
				return errors.New("not yet")
			}
			return nil
		})
		if waits {
			mend()
			sendMore()
			testenv.AwaitValue(t, f.db, true, `SELECT count(*) >= 10 FROM millrace_waiting_messages`)
			assert.True(t, testenv.Value[bool](t, f.db, `SELECT count(DISTINCT xmin::text) < count(*) / 2 FROM millrace_waiting_messages`),
				"they were stored one by one")
		}
	}
	testenv.AwaitValue(t, f.db, f.sent, `SELECT count(*) FROM log WHERE consumer = 'first'`)
	assert.True(t, testenv.Value[bool](t, f.db, `SELECT count(DISTINCT xmin::text) < count(*) / 2 FROM log WHERE consumer = 'first'`),
		"they were applied one by one")
	f.awaitOnceInOrder()
}

func TestAWaitingMessageKeepsOnlyItsOwnMarkerFromPruning(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.settings.Retention = 2 * time.Second
	var mended atomic.Bool
	f.before = func(_ context.Context, _ *handlers.Tx, e Counted) error {
		if e.Key == "slow" && e.N == 1 && !mended.Load() {
			return handlers.RetryAfter(time.Hour, nil)
		}
		return nil
	}
	f.sendNth(0, "slow")
	f.sendNth(1, "slow")
	f.sendNth(0, "slow", "other") // The first of these is a copy, and waits too.
	f.sent--
	r := f.start()
	f.awaitProgress(2)
	testenv.AwaitValue(t, f.db, 2, `SELECT count(*) FROM millrace_waiting_messages`)
	testenv.AwaitValue(t, f.db, "slow-0", `SELECT coalesce(string_agg(message_id, ' '), '') FROM processed_messages`)

	mended.Store(true)
	_, err := r.Operator.RunKey(t.Context(), "first", "slow")
	require.NoError(t, err)
	testenv.AwaitValue(t, f.db, 0, `SELECT count(*) FROM millrace_waiting_messages`)
	f.awaitOnceInOrder()
}

func TestACallIsNotRepeatedUnderAKeyThatMayBeForgotten(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		status     int
		retryAfter string
		unknown    bool
	}{
		"it may have taken effect":        {http.StatusGatewayTimeout, "", true},
		"it failed, and asked for a wait": {http.StatusBadGateway, "60", true},
		"it was refused":                  {http.StatusTooManyRequests, "", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFleet(t, "sql://")
			var mended atomic.Bool
			var accepted atomic.Int64
			f.callProvider(func(string) (int, string) {
				if !mended.Load() {
					return c.status, c.retryAfter
				}
				accepted.Add(1)
				return http.StatusOK, ""
			})
			r := f.start()
			f.sendNth(0, "k")
			f.sendNth(1, "k")
			testenv.AwaitValue(t, f.db, 2, `SELECT count(*) FROM millrace_waiting_messages`)
			r.stop()

			testenv.Exec(t, f.db, `UPDATE millrace_provider_calls SET first_at = first_at - interval '2 days'; UPDATE millrace_waiting_keys SET due_at = now()`)
			mended.Store(true)
			r = f.start()
			if c.unknown {
				testenv.AwaitValue(t, f.db, true, `SELECT EXISTS (SELECT FROM millrace_waiting_keys WHERE held_by IS NOT NULL)`)
				letter := testenv.Value[int64](t, f.db, `SELECT id FROM millrace_dead_letters`)
				_, err := r.Operator.Replay(t.Context(), letter, false)
				require.ErrorContains(t, err, "outcome unknown")
				assert.Zero(t, accepted.Load())
				_, err = r.Operator.Replay(t.Context(), letter, true)
				require.NoError(t, err)
			}
			testenv.AwaitValue(t, f.db, 2, `SELECT count(*) FROM processed_messages`)
			assert.Zero(t, f.count("millrace_provider_calls"))
		})
	}
}
