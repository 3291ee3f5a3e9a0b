package process_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

func TestAProvidersOutageLeavesTheTopicOnTheBroker(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		f := newFleet(t, url)
		f.fail.Store(new(handlers.Outage(errors.New("the provider is down"))))
		var calls atomic.Int64
		f.before = func(context.Context, *handlers.Tx, Counted) error {
			calls.Add(1)
			return nil
		}
		f.send(testenv.Long(300, 1500))
		r := f.start()
		r.awaitStatus(t, func(c consumerStatus) bool {
			backlog := c.Backlogs[0].Messages
			return strings.Contains(c.Problem, "the provider is down") && backlog != nil && *backlog+c.Waiting == f.sent
		})
		before := calls.Load()
		testenv.AwaitValue(t, f.db, true, `SELECT sum(count) >= $1 FROM millrace_consumer_activity WHERE outcome = 'waited'`, before+6)
		assert.Zero(t, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_waiting_messages`))

		f.fail.Store(nil)
		f.awaitOnceInOrder()
	})
}

// failKeys makes the first consumer fail for the keys below n, until mend is called.
func (f *fleet) failKeys(n int, err error) (mend func()) {
	var mended atomic.Bool
	f.before = func(_ context.Context, _ *handlers.Tx, e Counted) error {
		if key, _ := strconv.Atoi(e.Key); key < n && !mended.Load() {
			return err
		}
		return nil
	}
	return func() { mended.Store(true) }
}

func TestBadKeysDoNotStopTheOthers(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	mend := f.failKeys(10, handlers.Outage(errors.New("this account is locked")))
	f.start()
	f.send(10) // These open the breaker, and the next healthy key closes it.
	testenv.AwaitValue(t, f.db, true, `SELECT coalesce(sum(count), 0) >= 10 FROM millrace_consumer_activity WHERE outcome = 'waited'`)
	f.send(490)
	f.awaitProgress(400)
	testenv.AwaitValue(t, f.db, 100, `SELECT count(*) FROM millrace_waiting_messages`)
	mend()
	f.awaitOnceInOrder()
}

func TestWhatMayWaitIsBounded(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.options.MaxWaiting = 3
	mend := f.failKeys(1, handlers.RetryAfter(1100*time.Millisecond, nil))
	f.send(500)
	f.start().awaitStatus(t, hasProblem("too much is waiting"))
	assert.Equal(t, 3, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_waiting_messages`))
	mend()
	f.awaitOnceInOrder()
}

func TestAttemptsSurviveARestart(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.options = handlers.Options{MaxAttempts: 3, Retry: handlers.Retry{First: time.Hour}}
	f.fail.Store(new(errors.New("a bug")))
	f.send(1)
	for attempt := 1; attempt < 3; attempt++ {
		r := f.start()
		testenv.AwaitValue(t, f.db, attempt, `SELECT coalesce(max(attempts), 0) FROM millrace_waiting_messages`)
		testenv.AwaitValue(t, f.db, 1, `SELECT max(position) FROM millrace_broker_offsets`) // It will not be delivered again.
		r.stop()
		testenv.Exec(t, f.db, `UPDATE millrace_waiting_keys SET due_at = now()`)
	}
	f.start()
	testenv.AwaitValue(t, f.db, 3, `SELECT coalesce(max(attempts), 0) FROM millrace_dead_letters`)
	testenv.AwaitValue(t, f.db, 0, `SELECT count(*) FROM millrace_waiting_messages`)
}

func TestAParkedMessageHoldsItsKeyUntilItIsDiscarded(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.options.HoldKey = true
	f.before = func(_ context.Context, _ *handlers.Tx, e Counted) error {
		if e.Key == "0" && e.N < 2 {
			return handlers.Permanent(errors.New("a bug"))
		}
		return nil
	}
	f.start()
	f.send(200)
	for _, behind := range []int{3, 2} {
		testenv.AwaitValue(t, f.db, fmt.Sprint("1 parked, ", behind, " behind it, 0 applied"), `
			SELECT format('%s parked, %s behind it, %s applied', (SELECT count(*) FROM millrace_dead_letters),
				(SELECT count(*) FROM millrace_waiting_messages), (SELECT count(*) FROM log WHERE key = '0'))`)
		discard(t, f.operator(), testenv.Value[int64](t, f.db, `SELECT id FROM millrace_dead_letters`))
	}
	testenv.AwaitValue(t, f.db, "2 3", `SELECT coalesce(string_agg(n::text, ' ' ORDER BY id), '') FROM log WHERE key = '0' AND consumer = 'first'`)
}

// The later event's marker would be pruned at once, which would put the horizon past the waiting one's date.
func TestAMessageDoesNotBecomeTooOldByWaiting(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.settings.Retention = time.Second
	mend := f.failKeys(1, handlers.RetryAfter(4*time.Second, nil))
	f.start()
	f.send(1)
	testenv.AwaitValue(t, f.db, 1, `SELECT count(*) FROM millrace_waiting_messages`)
	f.send(1)
	mend()
	f.awaitOnceInOrder()
}

func TestTimersAndTicksTakeEffectOnceAcrossReplicas(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		f := newFleet(t, url)
		f.before = func(_ context.Context, tx *handlers.Tx, e Counted) error {
			return tx.Schedule(fmt.Sprint(e), time.Now().Add(time.Second), "due", e.Key, e)
		}
		record := func(ctx context.Context, tx *handlers.Tx, what string) error {
			_, err := tx.ExecContext(ctx, `INSERT INTO effects VALUES ($1)`, what)
			return err
		}
		testenv.Exec(t, f.db, `CREATE TABLE effects (what text)`)
		f.extra.Consumers = []handlers.Consumer{
			handlers.Plain("fired", "due", func(ctx context.Context, tx *handlers.Tx, e Counted) error {
				return record(ctx, tx, fmt.Sprint("timer ", e))
			}),
			handlers.Cron("ticked", "* * * * * *", func(ctx context.Context, tx *handlers.Tx, tick time.Time) error {
				return record(ctx, tx, fmt.Sprint("tick ", tick.Unix()))
			}),
		}
		replicas := []replica{f.start(), f.start()}
		f.send(200)
		f.awaitProgress(100)
		for _, r := range replicas {
			r.stop()
		}
		testenv.AwaitValue(t, f.db, true, `SELECT now() > tick + interval '3 s' FROM millrace_cron_ticks`)
		f.start()
		f.start()
		testenv.AwaitValue(t, f.db, 200, `SELECT count(DISTINCT what) FROM effects WHERE what LIKE 'timer%'`)
		testenv.AwaitValue(t, f.db, true, `SELECT count(*) >= 5 AND count(*) = max(second) - min(second) + 1
			FROM (SELECT substr(what, 6)::bigint AS second FROM effects WHERE what LIKE 'tick%') ticks`)
		assert.Zero(t, testenv.Value[int](t, f.db, `SELECT count(*) - count(DISTINCT what) FROM effects`))
	})
}

func TestATimerOfAFailedTransactionIsNotSet(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.before = func(_ context.Context, tx *handlers.Tx, e Counted) error {
		return tx.Schedule("timer", time.Now().Add(time.Hour), "due", "", e)
	}
	f.fail.Store(new(handlers.Permanent(errors.New("a bug"))))
	r := f.start()
	f.send(1)
	testenv.AwaitValue(t, f.db, 1, `SELECT count(*) FROM millrace_dead_letters`)
	awaitPage(t, r.admin+"/metrics", "_timers 0")

	f.fail.Store(nil)
	f.send(1)
	awaitPage(t, r.admin+"/metrics", "_timers 1")
	awaitPage(t, r.admin+"/?id=timer", "scheduled</b> for <b>due</b>")
}
