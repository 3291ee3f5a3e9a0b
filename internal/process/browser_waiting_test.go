package process_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/internal/testenv/browsertest"
)

func browse(t *testing.T, brokerURL string) *fleet {
	testenv.Slow(t)
	t.Parallel()
	return newFleet(t, brokerURL)
}

func TestASecondClickOrARefreshFiresNoOtherTimer(t *testing.T) {
	f := browse(t, "sql://")
	r := f.start()
	f.addTimers(500, `now() + n * interval '1 day'`)
	page := browsertest.Open(t, r.admin+"/waiting")
	for n, gap := range []time.Duration{150, 200, 250, 300} {
		page.AwaitText("#timers li code", fmt.Sprint("timer ", n+1))
		page.Click("#timers summary")
		page.Click("#timers [open] .run", gap*time.Millisecond)
		page.AwaitText("#notice", fmt.Sprint("Made due the timer timer ", n+1))
		testenv.AwaitValue(t, f.db, n+1, `SELECT count(*) FROM log`)
		page.Visit(r.admin + "/waiting")
	}

	// The row that was opened stays as it was seen, though its timer is set again meanwhile.
	page.Click("#timers summary")
	page.Look("timers")
	testenv.Exec(t, f.db, `UPDATE millrace_timers SET due_at = now() + interval '9 years' WHERE name = 'timer 5'`)
	page.Click("#timers [open] .cancel")
	page.AwaitText("#posted", "or set again")
	page.Reload()
	page.AwaitText("h1", "Actions")
	assert.Equal(t, 496, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_timers`))
	assert.Equal(t, 5, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_operator_actions`))

	page.Visit(r.admin + "/waiting")
	page.Click("#timers [rel=next]")
	page.AwaitText("#timers li code", "timer 31")
	page.Enter("[name=id]", "timer 1")
	page.AwaitText("#lookup", "fired for out")
}

func TestAWaitingKeyShowsItsMessagesAndKeepsTheirOrderThroughACancel(t *testing.T) {
	f := browse(t, "sql://")
	f.options.Retry.First = time.Hour
	mend := f.failFirstOf("0", errors.New("a bug"))
	r := f.start()
	f.send(150)
	testenv.AwaitValue(t, f.db, 3, `SELECT count(*) FROM millrace_waiting_messages`)
	page := browsertest.Open(t, r.admin)
	page.AwaitText("#alerts", "first: the key 0 waits: a bug")
	page.Click("#alerts a")
	page.Click("#keys li a")
	for i, want := range []string{`1. evt_0 fails: a bug .* "n": 0`, `2. evt_50 waits its turn .* "n": 1`, `3. evt_100 waits its turn .* "n": 2`} {
		page.Await(fmt.Sprintf(`/%s/.test(document.querySelectorAll("#line li")[%d].textContent.replace(/\s+/g, " "))`, want, i))
	}
	page.Look("key")
	page.Click("#line li:last-child a")
	page.AwaitText("#lookup", "behind 2 that came earlier")
	page.Await(`!document.querySelector("#lookup").textContent.includes("a bug")`)

	page.Click("#due summary")
	page.Click("#due .cancel")
	page.AwaitText("#notice", "3 parked")
	replayAll := func(want string) {
		page.Visit(r.admin + "/dead-letters")
		page.AwaitText("#dead-letters li", "a bug")
		page.Click("#replay-all")
		page.Click("#confirm-replay")
		page.AwaitText("#progress", want)
	}
	replayAll("finished, 3 failed")
	mend()
	replayAll("finished, 3 applied")
	f.awaitOnceInOrder()
	page.Enter("[name=id]", "0")
	page.AwaitText("#lookup", "applied in first")
	page.Await(`!/failed|waiting|parked/.test(document.querySelector("#lookup ol").textContent)`)
}

func TestAPauseStopsAReplayAndAKeyThatDrains(t *testing.T) {
	f := browse(t, "sql://")
	var slow atomic.Bool
	entered := make(chan struct{}, 1000)
	f.before = func(_ context.Context, _ *handlers.Tx, _ Counted) error {
		if slow.Load() {
			entered <- struct{}{}
			time.Sleep(250 * time.Millisecond) // This is the handler's work.
		}
		return nil
	}
	r := f.start()
	f.parkSome(300, "a bug")
	f.fail.Store(new(handlers.RetryAfter(time.Hour, errors.New("not yet"))))
	for n := range 300 {
		require.NoError(t, f.broker.Publish("in", counted("hot", n)))
	}
	testenv.AwaitValue(t, f.db, 300, `SELECT count(*) FROM millrace_waiting_messages`)
	f.fail.Store(nil)
	slow.Store(true)

	page := browsertest.Open(t, r.admin+"/waiting")
	page.Click("#keys summary")
	page.Click("#keys .run")
	testenv.Receive(t, entered)
	page.Visit(r.admin + "/dead-letters")
	page.Click("#replay-all")
	page.Click("#confirm-replay")
	page.Focus("#stop")
	page.Visit(r.admin)
	page.Click("#consumers button")
	page.AwaitText("#notice", "Paused")

	page.Visit(r.admin + "/actions")
	page.AwaitText("#log", "stopped by a pause")
	page.Visit(r.admin + "/waiting")
	page.AwaitText("#keys", "paused with its consumer")
	page.Await(`!document.querySelector("#keys .run")`)
	assert.Regexp(t, "(?s)^409.*its consumer is paused", fetch(t, "POST", r.admin+"/waiting/run?consumer=first&key=hot"))
	page.Click("#keys summary")
	page.Click("#keys .cancel")
	page.AwaitText("#notice", "Cancelled the waiting key hot")
	assert.Equal(t, 600, testenv.Value[int](t, f.db, `SELECT (SELECT count(*) FROM millrace_dead_letters) + (SELECT count(*) FROM log WHERE consumer = 'first')`))
}

func TestTheHeadlineNamesTheKeysThatWait(t *testing.T) {
	f := browse(t, "sql://")
	f.before = func(_ context.Context, _ *handlers.Tx, e Counted) error {
		if e.Key == "sick" {
			return handlers.Outage(errors.New("the provider answered 500"))
		}
		return nil
	}
	r := f.start()
	require.NoError(t, f.broker.Publish("in", counted("sick", 0)))
	page := browsertest.Open(t, r.admin)
	page.AwaitText("#alerts", "first: the key sick waits: the provider answered 500")
	page.Await(`document.querySelectorAll("#alerts li").length === 1`)

	f.fail.Store(new(handlers.RetryAfter(24*time.Hour, errors.New("the provider answered 429"))))
	f.send(30)
	page.Await(`/the keys sick, \d+, \d+ and 28 more wait/.test(document.querySelector("#alerts").textContent)`)
	page.Click("#alerts a")
	page.Click("#keys [rel=next]")
	page.Await(`document.querySelectorAll("#keys li").length === 6`)
}

func TestWhatRabbitMQHasHandedOverIsBacklog(t *testing.T) {
	f := browse(t, testenv.URL(t, "rabbitmq"))
	database := f.proxyDatabase()
	r := f.start()
	_, err := r.Operator.Pause(t.Context(), "first")
	require.NoError(t, err)
	f.send(800)
	page := browsertest.Open(t, r.admin)
	page.AwaitText("#consumers .backlog", "Backlog 800")
	page.Await(`!document.querySelector('#consumers [href^="/waiting"]')`)

	database.SetDown(true)
	page.AwaitText("#consumers .backlog", "Backlog at least 800")
	page.AwaitText("#consumers section:last-child .backlog", "Backlog unknown")
}
