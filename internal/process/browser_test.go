package process_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/internal/testenv/browsertest"
)

// parkSome has the first consumer park n more events, with causes that differ only in an id.
func (f *fleet) parkSome(n int, cause string) {
	parked := testenv.Value[int](f.t, f.db, `SELECT count(*) FROM millrace_dead_letters`)
	f.fail.Store(new(handlers.Permanent(fmt.Errorf("%s, for order ord_%d", cause, 1000+parked))))
	f.send(n)
	testenv.AwaitValue(f.t, f.db, parked+n, `SELECT count(*) FROM millrace_dead_letters`)
	f.fail.Store(nil)
}

func TestAnOperatorReplaysADeadLetterInABrowser(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.settings.AdminToken = "secret"
	r, other := f.start(), f.start()
	const markup = `<img src=x onerror="document.title='run'">`
	id := markup + strings.Repeat("x", 30)
	f.fail.Store(new(handlers.Permanent(errors.New("a bug"))))
	body := fmt.Appendf(nil, "{\r\n\t\"type\": \"Counted\",\r\n\t\"key\": %q\r\n}", markup)
	require.NoError(t, f.broker.Publish("in", message.NewMessage(id, body)))
	testenv.AwaitValue(t, f.db, 1, `SELECT count(*) FROM millrace_dead_letters`)

	page := browsertest.Open(t, r.admin+"/dead-letters?consumer=first")
	page.Look("login")
	page.Enter("[name=token]", "wrong")
	page.AwaitText("[role=alert]", "not the token")
	page.Enter("[name=token]", "secret")
	page.Await(`location.search === "?consumer=first"`)
	page.AwaitText("#dead-letters code", "x…")
	page.Visit(other.admin)
	page.Enter("[name=token]", "secret")
	page.AwaitText("h1", "Overview")

	page.Visit(r.admin) // The login to the other console has left this one's alone.
	page.Enter("[name=id]", " "+id+" ")
	page.AwaitText("#lookup", "parked in first")
	page.Look("search")
	page.Enter("#lookup a", "")
	page.AwaitText("#body", "{\n  \"type\": \"Counted\",\n  \"key\": \"<img src=x")
	page.Await(`document.images.length === 0`)
	page.Look("letter", "#replay-one")

	page.Enter("#replay-one", "")
	page.Enter("#replay", "")
	page.AwaitText("#notice.bad", "Could not replay dead letter 1 of first")
	f.fail.Store(nil)
	page.Reload()
	page.AwaitText("main dl", "times parked: 2")
	assert.Equal(t, 1, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_operator_actions`), "the reload has replayed it again")
	page.Enter("#replay-one", "")
	page.Enter("#replay", "")
	page.AwaitText("#notice", "Replayed dead letter 1 of first")
	page.Await(`!location.search.includes("done") && (location.reload(), true)`)
	page.Await(`document.querySelector("h1") && !document.querySelector("#notice")`)
	page.Enter("[name=id]", id)
	page.AwaitText("#lookup", "applied in first")
	testenv.AwaitValue(t, f.db, "first second", `SELECT string_agg(consumer, ' ' ORDER BY id) FROM log`)
	page.Visit(r.admin + "/dead-letters/1")
	page.AwaitText("main", "1 was replayed (applied)")
	page.Look("gone")

	page.Enter("#logout", "")
	page.Focus("[name=token]")
}

func TestAnOperatorClearsOneCauseInABrowser(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	r := f.start()
	page := browsertest.Open(t, r.admin)
	page.AwaitText("#alerts", "Nothing is wrong")
	page.Focus("#consumers section:last-child button")
	f.parkSome(100, "the stock service said 500")
	f.parkSome(198, "the stock service said 500")
	f.parkSome(120, "no such customer")
	f.parkSome(70, "the currency is unknown")
	f.parkSome(12, "a bug")
	page.AwaitText("#alerts", "first has parked 12: a bug") // by itself
	page.AwaitText("#alerts", "first has parked 298: the stock service said 500, for order …")
	page.Await(`document.activeElement.matches("#consumers section:last-child button")`)
	page.Await(`document.querySelector(".chart path").getAttribute("d").includes("v-20")`)
	page.Look("console", "#consumers .tiles")

	page.Enter("#alerts a", "")
	page.Enter("[rel=next]", "")
	page.Enter(`#dead-letters a[href*="after=25"]`, "")
	page.Enter("#discard-one", "")
	page.Enter("#discard", "")
	page.AwaitText("#notice", "Discarded dead letter 26 of first")
	page.AwaitText("#dead-letters li", "Letter 27") // on the same page of the same filter
	page.Enter("#replay-all", "")
	page.AwaitText("#confirm-replay", "Replay 297")
	page.Look("letters")
	f.parkSome(1, "the stock service said 500") // It is not among those that are confirmed.
	page.Enter("#confirm-replay", "")
	page.AwaitText("#progress", "297 of 297: finished, 297 applied")
	page.Look("progress")
	assert.Equal(t, 203, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_dead_letters`))

	page.Visit(r.admin + "/dead-letters")
	page.Focus("[name=consumer]")
	page.Press("First ")
	page.Enter("[name=cause]", "Currency is UNKNOWN ")
	page.AwaitText("#causes h2", "70 by cause")
	page.Enter("#discard-all", "")
	page.Enter("#confirm-discard", "")
	page.AwaitText("#progress", "finished, 70 discarded")
	page.Enter(`nav [href="/actions"]`, "")
	page.AwaitText("#log", "discard dead letter 26 of first")
	page.Await(`document.querySelectorAll("#log li").length === 3`)
	page.Look("actions")
}

func TestAnOperatorSteersWaitingKeysAndTimersInABrowser(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	r := f.start()
	f.fail.Store(new(handlers.RetryAfter(time.Hour, errors.New("not yet"))))
	f.send(2)
	f.addTimers(2, `now() + n * interval '1 day'`)
	testenv.AwaitValue(t, f.db, 2, `SELECT count(*) FROM millrace_waiting_keys`)
	f.fail.Store(nil)

	page := browsertest.Open(t, r.admin)
	page.Enter("#consumers button", "")
	page.AwaitText("#alerts", "an operator has paused")
	page.Enter("#consumers button", "")
	page.AwaitText("#notice", "Resumed the consumer first")
	page.Enter(`#consumers [href^="/waiting"]`, "")
	page.AwaitText("#keys", "not yet")
	page.Look("waiting")

	page.Enter(`#keys li:has([action*="key=0&"]) summary`, "")
	page.Enter(`#keys [action*="key=0&"] .run`, "")
	page.AwaitText("#notice", "Made due the waiting key 0 of first")
	page.Await(`document.querySelectorAll("#keys li").length === 1`)
	page.Enter("#keys summary", "")
	page.Enter("#keys .cancel", "")
	page.AwaitText("#notice", "Cancelled the waiting key 1 of first: 1 parked")
	page.Enter("#timers summary", "")
	page.Enter("#timers .cancel", "")
	page.AwaitText("#notice", "Cancelled the timer timer 1")
	page.Enter("#timers summary", "")
	page.Enter("#timers .run", "")
	page.AwaitText("#timers", "No timer is set")
	testenv.AwaitValue(t, f.db, 2, `SELECT n FROM log WHERE key = 'timer'`)

	require.Regexp(t, "(?s)^200.*it was applied", fetch(t, "POST", r.admin+"/dead-letters/1/replay"))
	testenv.AwaitValue(t, f.db, "0 1", `SELECT string_agg(key, ' ' ORDER BY key) FROM log WHERE consumer = 'first'`)
}

func TestTheConsoleNamesAServerThatIsAway(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	database, broker := testenv.Own(t, embedded.Postgres), testenv.Own(t, embedded.Kafka)
	proxy, err := database.Proxy(t.Context())
	require.NoError(t, err)
	t.Cleanup(proxy.Close)
	host := strings.TrimPrefix(broker.URL, "kafka://")
	f := newFleetOn(t, proxy.URL, "kafka://"+strings.Repeat(host+",", 5)+host, testenv.Name())
	f.settings.Consumers = []string{"second"}
	r := f.start()
	f.send(7)
	page := browsertest.Open(t, r.admin)
	page.AwaitText("#alerts", "first: no replica is running this consumer")
	page.AwaitText("#consumers .tiles", "Left to do 7")
	page.Look("stalled", "#consumers .tiles")

	proxy.Delay(20 * time.Second)
	page.AwaitText("#alerts", "the database "+proxy.Addr()+"/postgres did not answer in time; check")
	page.AwaitText("#consumers .backlog", "7 on kafka://")
	proxy.Delay(0)
	proxy.Cut()

	testenv.Exec(t, testenv.Open(t, database.URL), `UPDATE millrace_consumer_activity SET at = now() - interval '1 day' WHERE id = 0`)
	page.Await(`document.querySelector("#rest").textContent.match(/outbox is empty.\s*$/) !== null`)
	database.Crash()
	page.AwaitText("#alerts", "check the address, and that PostgreSQL is running")
	page.Look("outage", "#consumers .backlog")
	require.NoError(t, database.Restart(t.Context()))
	page.AwaitText("#rest", "The counts go back only to")

	broker.Crash()
	page.AwaitText("#alerts", "The broker kafka://"+host)
	page.AwaitText("#consumers .tiles", "Left to do unknown")
	require.NoError(t, broker.Restart(t.Context()))
	r.stop()
	page.AwaitText("#stale", "the console does not answer")
}
