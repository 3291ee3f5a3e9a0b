package process_test

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/operator"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

func TestADiscardedEventStaysDiscarded(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		f := newFleet(t, url)
		r := f.start()
		f.parkSome(1, "a bug")
		discard(t, r.Operator, 1)
		r.stop()

		r = f.start()
		f.sent = 0
		f.send(51) // The first is a copy, and the last has its key.
		f.awaitProgress(50)
		testenv.AwaitValue(t, f.db, "1", `SELECT coalesce(string_agg(n::text, ' '), '') FROM log WHERE consumer = 'first' AND key = '0'`)
		assert.Zero(t, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_dead_letters`))
		assert.Equal(t, "discarded in first", story(t, r, "evt_0"))
	})
}

func TestActionsThatRaceHaveOneWinner(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	var calls atomic.Int64
	var holding atomic.Bool
	entered, release := make(chan struct{}), make(chan struct{})
	f.before = func(context.Context, *handlers.Tx, Counted) error {
		calls.Add(1)
		if holding.CompareAndSwap(true, false) {
			close(entered)
			<-release
		}
		return nil
	}
	r := f.start()
	f.parkSome(11, "a bug")

	holding.Store(true)
	first := make(chan string, 1)
	go func() { first <- fetch(t, "POST", r.admin+"/dead-letters/1/replay") }()
	testenv.Receive(t, entered)
	for _, action := range []string{"replay", "discard"} {
		assert.Regexp(t, "(?s)^409.*someone else is replaying", fetch(t, "POST", r.admin+"/dead-letters/1/"+action))
	}
	close(release)
	assert.Contains(t, testenv.Receive(t, first), "it was applied")
	assert.Regexp(t, `(?s)^404.*1 was replayed \(applied\)`, fetch(t, "POST", r.admin+"/dead-letters/1/discard"))

	for id := int64(2); id <= 11; id++ {
		calls.Store(0)
		errs := make([]error, 6)
		var racing sync.WaitGroup
		for i := range errs {
			racing.Go(func() {
				if i%2 == 0 {
					_, errs[i] = r.Operator.Replay(t.Context(), id, false)
				} else {
					_, errs[i] = r.Operator.Discard(t.Context(), id)
				}
			})
		}
		racing.Wait()
		winner := slices.Index(errs, nil)
		require.GreaterOrEqual(t, winner, 0, errs)
		assert.EqualValues(t, 1-winner%2, calls.Load())
		for _, err := range slices.Delete(errs, winner, winner+1) {
			assert.Regexp(t, []string{"is replaying|was replayed", "was discarded"}[winner%2], err)
		}
	}
}

func story(t *testing.T, r replica, id string) string {
	found, err := r.Operator.Lookup(t.Context(), id)
	require.NoError(t, err)
	var lines []string
	for _, e := range found.Story() {
		lines = append(lines, e.State+" in "+e.Where)
	}
	return strings.Join(lines, ", ")
}

func TestALookupTellsWhatBecameOfAnything(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.reading = append(f.reading, handlers.KeyedBy(func(e Counted) string { return e.Key }))
	release := make(chan struct{})
	defer close(release)
	f.before = func(ctx context.Context, _ *handlers.Tx, e Counted) error {
		switch {
		case e.Key == "bad":
			return handlers.Permanent(errors.New("a bug"))
		case e.Key == "late":
			return handlers.RetryAfter(time.Hour, errors.New("not yet"))
		case e.Key == "flaky" && handlers.MetaOf(ctx).Attempt == 1:
			return errors.New("a hiccup")
		case e.Key == "flaky":
			<-release
		}
		return nil
	}
	for i, body := range []string{
		`{"eventId":"e1","type":"Counted","key":"good"}`,
		`{"eventId":"e2","type":"Counted","key":"good","n":2}`,
		`{"eventId":"e3","type":"Counted","key":"bad"}`,
		`{"eventId":"e4","type":"Counted","key":"late"}`,
		`{"eventId":"e5","type":"Unheard"}`,
		`{"specversion":"1.0","id":"e6","source":"/shop","type":"Counted","data":{"key":"cloud"}}`,
		`{"eventId":"e7","type":"Counted","key":"flaky"}`,
	} {
		msg := message.NewMessage("", []byte(body))
		msg.Metadata[event.Key] = fmt.Sprint("lane", max(i, 1))
		require.NoError(t, f.broker.Publish("in", msg))
	}
	f.addTimers(1, `now() + interval '1 day'`)
	f.options.Ignore = []string{"Unheard"}
	r := f.start()
	for id, want := range map[string]string{
		"e1":           "applied in first, applied in second",
		"\u00a0\"e1\"": "applied in first, applied in second",
		"good":         "applied in first, (parked in first, applied in second|applied in second, parked in first)",
		"e2":           "parked in first",
		"bad":          "parked in first",
		"lane2":        "parked in first",
		"e4":           "waiting in first",
		"late":         "waiting in first",
		"lane3":        "waiting in first",
		"e5":           "ignored in first",
		"e6":           "applied in first",
		"e7":           "retried in first",
		"timer 1":      "scheduled in out",
		"1":            "scheduled in out",
		"\x00\xff":     "",
	} {
		testenv.Await(t, func() error {
			if got := story(t, r, id); !regexp.MustCompile("^" + want + "$").MatchString(got) {
				return fmt.Errorf("%q: got %q, want %q", id, got, want)
			}
			return nil
		})
	}
	assert.Contains(t, fetch(t, "GET", r.admin+"/?id=other"), "its marker was pruned")
}

func TestABulkReplayIsCountedAndCanBeStopped(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	r := f.start()
	f.parkSome(250, "a bug")
	commandLine := f.build(f.settings)
	defer commandLine.Close()

	b := operator.Bulk{Filter: operator.Filter{Cause: "a bug"}}
	b.Each = func(letter int64, _ string, _ error) {
		if letter != 10 {
			return
		}
		_, err := r.Operator.RunBulk(t.Context(), operator.Bulk{Filter: b.Filter, Discard: true})
		assert.ErrorContains(t, err, "action 1 is still working")
		assert.Regexp(t, "^200", fetch(t, "POST", r.admin+"/actions/1/stop"))
		// One heartbeat reads the request to stop. More follow, since this letter is still at work.
		for range 2 {
			now := testenv.Value[time.Time](t, f.db, `SELECT now()`)
			testenv.AwaitValue(t, f.db, true, `SELECT alive_at > $1 FROM millrace_operator_actions WHERE id = 1`, now)
		}
		done := 250 - testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_dead_letters`) // Some ran beside this one.
		assert.Less(t, done, 20)
		awaitPage(t, r.admin+"/actions/1", fmt.Sprint(done, " of 250"))
	}
	stopped, err := commandLine.Operator.RunBulk(t.Context(), b)
	require.EqualError(t, err, "stopped")
	assert.Equal(t, 250-int(stopped.Done()), testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_dead_letters`))

	b.Each = nil
	rest, err := commandLine.Operator.RunBulk(t.Context(), b)
	require.NoError(t, err)
	assert.Equal(t, fmt.Sprintf("finished, %d applied", 250-stopped.Done()), rest.Summary())
	f.awaitOnce()
	status, err := r.Operator.Status(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 250, status.Consumers[0].Applied)
}

func TestAProvidersOutageShowsWhatIsLeftSinceWhenAndWhy(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.URL(t, "rabbitmq"))
	f.fail.Store(new(handlers.Outage(errors.New("the provider answered 503"))))
	r := f.start()
	f.send(1500)
	awaitPage(t, r.admin, `Left to do <b class="bad">1500</b>`)
	assert.Regexp(t, `first: .*the provider answered 503</span>\s*<small>since 20`, fetch(t, "GET", r.admin))
}

func TestABulkReplayThatWasKilledAgreesWithItsList(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	r := f.start()
	testenv.Exec(t, f.db, `
		INSERT INTO millrace_operator_actions (action, subject, total, alive_at, outcomes) VALUES ('replay', 'all', 9, now() - interval '1 minute', '{"applied": 1}');
		INSERT INTO millrace_operator_actions (action, subject, part_of, result) SELECT 'replay', 'one', 1, unnest('{applied,applied,applied,"failed: a bug",""}'::text[])`)
	assert.Contains(t, fetch(t, "GET", r.admin+"/actions/1"), "5 of 9: <b>interrupted, 3 applied, 1 failed, 1 with no result")
}

func TestALookupOfAnOrderFollowsItsFlowToWhatWaitsOrWasDiscarded(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.reading = append(f.reading, handlers.KeyedBy(func(e Counted) string { return fmt.Sprint("order_", e.N) }))
	f.extra.Consumers = []handlers.Consumer{handlers.Plain("receipt", "out", func(_ context.Context, _ *handlers.Tx, e Counted) error {
		if e.N == 1 {
			return errBug
		}
		return handlers.RetryAfter(time.Hour, errors.New("not yet"))
	})}
	r := f.start()
	require.NoError(t, f.broker.Publish("in", counted("a", 1), counted("b", 2)))
	testenv.Await(t, func() error {
		_, err := r.Operator.Discard(t.Context(), 1)
		return err
	})
	testenv.AwaitValue(t, f.db, 1, `SELECT count(*) FROM millrace_waiting_messages`)
	assert.Regexp(t, "^applied in first.*discarded in receipt", story(t, r, "order_1"))
	assert.Regexp(t, "^applied in first.*waiting in receipt", story(t, r, "order_2"))
	assert.NotContains(t, story(t, r, "order_2"), "discarded")
}

func TestABulkReplayRunsOnlyLettersOfDifferentKeysSideBySide(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	var both sync.WaitGroup
	both.Add(2)
	f.before = func(_ context.Context, _ *handlers.Tx, e Counted) error {
		if e.N == 0 && e.Key != "none" { // Neither goes on without the other.
			both.Done()
			both.Wait()
		}
		return nil
	}
	r := f.start()
	testenv.Exec(t, f.db, `
		INSERT INTO millrace_dead_letters (consumer, reason, key, headers, body)
		SELECT 'first', 'a bug', nullif(key, 'none'), coalesce('_key=' || nullif(key, 'none'), ''),
		       convert_to(format('{"eventId":"%1$s%2$s","type":"Counted","key":"%1$s","n":%2$s}', key, n), 'UTF8')
		FROM generate_series(0, 19) n, unnest('{a,b,none}'::text[]) key ORDER BY key = 'none', n, key`)
	done, err := r.Operator.RunBulk(t.Context(), operator.Bulk{})
	require.NoError(t, err)
	assert.Equal(t, "finished, 60 applied", done.Summary())
	assert.Zero(t, testenv.Value[int](t, f.db, `
		SELECT count(*) FROM (SELECT n - lag(n) OVER (PARTITION BY key ORDER BY id) AS step FROM log WHERE consumer = 'first') steps WHERE step <> 1`))
}

func TestALookupFindsTheLatestMarkersOfAKeyOrAFlowHoweverOld(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	r := f.start()
	testenv.Exec(t, f.db, `
		INSERT INTO processed_messages (consumer, message_id, processed_at, key, correlation, forever)
		SELECT 'first', 'e' || n, now() - n * interval '25 hours', CASE WHEN n % 2 = 0 THEN 'busy' END, 'flow ' || n / 3, true
		FROM generate_series(1, 400) n;
		-- The indexes cannot tell these from the others.
		INSERT INTO processed_messages (consumer, message_id, key, correlation)
		SELECT 'first', name, name, name FROM (SELECT 'other ' || generate_series(1, 300000) AS name) names
		WHERE hashtext(name) & 65535 IN (hashtext('busy') & 65535, hashtext('flow 100') & 65535)`)
	require.Greater(t, testenv.Value[int](t, f.db, `SELECT count(*) FROM processed_messages`), 402)

	found, err := r.Operator.Lookup(t.Context(), "busy")
	require.NoError(t, err)
	require.Len(t, found.Processed, 100)
	assert.True(t, found.More)
	assert.Equal(t, []string{"e200", "e2"}, []string{found.Processed[0].EventID, found.Processed[99].EventID})
	assert.Equal(t, "applied in first, applied in first, applied in first", story(t, r, "flow 100"))
}
