package app_test

import (
	"cmp"
	"database/sql"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/internal/testenv/browsertest"
)

// demoState is the page's /state.
type demoState struct {
	Status struct{ Busy, Failed bool }
	Lanes  []demoLane
}

type demoLane struct {
	Mode, Outcome string
	demoFigures
}

type demoFigures struct{ Checkouts, Charges, WronglyTaken, Balance, Unsettled, MarkerCount int }

// press returns the state after an action.
func press(t *testing.T, web server, action string) (state demoState) {
	t.Helper()
	response, err := http.Post(web.url+"/actions/"+action, "", nil)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	require.Equal(t, http.StatusOK, response.StatusCode, action)
	response, err = http.Get(web.url + "/state")
	require.NoError(t, err)
	defer response.Body.Close()
	require.NoError(t, json.NewDecoder(response.Body).Decode(&state))
	return state
}

func TestTheDemoPageDoublesAChargeInOneLane(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	t.Run("kafka", func(t *testing.T) { doubleACharge(t, "kafka", "a Kafka-protocol broker") })
	t.Run("apache-kafka", func(t *testing.T) { doubleACharge(t, testenv.URL(t, "apache-kafka"), "on Kafka") })
}

func doubleACharge(t *testing.T, broker, inWords string) {
	s, leftovers := inTempDir(t)
	web := s.start("/state", "demo", "web", "--broker", broker, "--addr", "ADDR")
	page := browsertest.Open(t, web.url)
	page.AwaitText("#broker", inWords)
	for _, step := range [][3]string{
		{"#none", "1 / 1", "$0.00"},
		{"#producer-retry", "1 / 2", "$25.00"},
		{"#crash-before-commit", "2 / 3", "$25.00"},
		{"#race", "3 / 5", "$52.00"},
		{"#crash-after-commit", "4 / 7", "$80.00"},
	} {
		page.Click(step[0])
		page.AwaitText("#left .counts", step[1])
		page.Await(`!document.querySelector("[aria-disabled=true]")`)
		page.AwaitText("#right .outcome", "Nothing")
		page.AwaitText("#left .wrong", step[2])
		page.AwaitText("#right .wrong", "$0.00")
	}
	page.AwaitText("#left .outcome", "Charged twice")
	page.AwaitText("#right .timeline", "skips it")
	page.AwaitText("#right .balance", "$894.00")
	page.AwaitText("#right .markers", "and 1 more")
	page.Look("demo", "#left .outcome", "#right .outcome")
	for _, size := range [][2]int64{{1280, 720}, {1024, 768}} {
		page.Resize(size[0], size[1])
		page.Await(`document.documentElement.scrollHeight <= innerHeight`)
		page.Await(`[...document.querySelectorAll(".timeline")].every((list) => {
			const box = list.getBoundingClientRect()
			return [...list.querySelectorAll(".action")].at(-1).getBoundingClientRect().top >= box.top &&
				list.lastChild.getBoundingClientRect().bottom <= box.bottom
		})`)
	}

	_, err := web.stop(os.Interrupt)
	require.NoError(t, err)
	assert.Empty(t, leftovers())
}

func TestEveryTabOfTheDemoPageStaysTrueThroughAnOutageAndARestart(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	database := testenv.Own(t, embedded.Postgres)
	s := shell{t, []string{"DATABASE_URL=" + database.URL}}
	web := s.start("/state", "demo", "web", "--broker", "sql", "--addr", "ADDR")
	page := browsertest.Open(t, web.url)
	awaitMode := func(mode string) { page.Await(`document.querySelector("#left select").value === "` + mode + `"`) }

	press(t, web, "reset?left=at-most-once") // as another tab would
	awaitMode("at-most-once")
	press(t, web, "crash-before-commit")
	page.AwaitText("#left .outcome", "Never charged, and the order is stuck.")
	press(t, web, "producer-retry")
	page.AwaitText("#left .outcome", "Charged once, and there are 2 orders, with 1 stuck.")

	// Another tab's action is held up by a lock, while this one changes a mode.
	db := testenv.Open(t, database.URL)
	lock, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	_, err = lock.Exec(testenv.Value[string](t, db, `
		SELECT string_agg(format('LOCK %I.orders IN SHARE MODE', nspname), ';') FROM pg_namespace WHERE nspname LIKE 'demo%'`))
	require.NoError(t, err)
	var pressing sync.WaitGroup
	pressing.Go(func() { press(t, web, "none") })
	page.AwaitText("#status", "Placing an order")
	page.Await(`(s = document.querySelector("#left select"), s.value = "idempotent", s.dispatchEvent(new Event("change")))`)
	page.AwaitText("#status", "not taken")
	awaitMode("at-most-once")
	require.NoError(t, lock.Rollback())
	pressing.Wait()
	page.Await(`document.querySelector("#status").textContent === ""`)

	database.Crash()
	page.AwaitText("#status", "The database does not answer")
	page.AwaitText("#left .wrong", "?")
	page.Enter("#reset", "")
	page.AwaitText("#status", "The database does not answer. See that it is running")
	page.Visit(web.url)
	awaitMode("at-most-once")
	page.Look("demo-outage")
	require.NoError(t, database.Restart(t.Context()))
	page.AwaitText("#status", "All is well again")
	page.AwaitText("#left .counts", "0 / 0")

	_, err = web.stop(os.Interrupt)
	require.NoError(t, err)
	page.AwaitText("#status", "The demo does not answer")
	again := s.command("demo", "web", "--broker", "sql", "--addr", strings.TrimPrefix(web.url, "http://"))
	require.NoError(t, again.Start())
	awaitMode("at-least-once")
	page.Await(`document.querySelector("#status").textContent === ""`)
	require.NoError(t, cmp.Or(again.Process.Signal(os.Interrupt), again.Wait()))
}

func TestTheDemoPageTakesAChoiceWhenItIsMadeAndGivesTrueReasons(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	web := shell{t, nil}.start("/state", "demo", "web", "--broker", "sql", "--addr", "ADDR")
	page := browsertest.Open(t, web.url)
	page.Resize(390, 720)
	page.AwaitText("#left .balance", "$1,000.00")
	page.Await(`[...document.querySelectorAll(".tiles b")].every((b) => b.scrollWidth <= b.clientWidth && b.clientHeight < 25)`)
	press(t, web, "none")
	page.Focus("#left select")
	page.Press(browsertest.ArrowDown + browsertest.ArrowDown + browsertest.ArrowDown + browsertest.ArrowUp + browsertest.ArrowUp)
	page.AwaitText("#left .hint", "Press Enter to start over")
	assert.Equal(t, 2, press(t, web, "none").Lanes[0].Checkouts)
	page.Press(browsertest.Enter)
	page.AwaitText("#status", "Both lanes have started over")

	assert.Equal(t, "in-memory", press(t, web, "crash-after-commit").Lanes[0].Mode)
	press(t, web, "producer-retry")
	page.AwaitText("#left .outcome", "Charged 3 times. The ids it had seen died with the process, and the broker delivered again. The checkout then came again")
	for _, action := range []string{"reset?left=at-most-once", "none", "producer-retry", "producer-retry"} {
		press(t, web, action)
	}
	page.AwaitText("#left .outcome", "Charged 3 times. The checkout arrived 3 times")
}

func TestTheDemoPageNamesTheServerThatIsAway(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	broker := testenv.Own(t, embedded.Kafka)
	s, folders := inTempDir(t)
	web := s.start("/state", "demo", "web", "--broker", broker.URL, "--addr", "ADDR")
	page := browsertest.Open(t, web.url)
	page.AwaitText("#left .counts", "0 / 0")
	signal := func(name, pid string) { mustRun(t, exec.Command("kill", "-"+name, pid)) }

	lock, err := os.ReadFile(filepath.Join(strings.TrimPrefix(s.env[0], "TMPDIR="), folders()[0].Name(), "data", "postmaster.pid"))
	require.NoError(t, err)
	signal("INT", strings.Fields(string(lock))[0])
	page.AwaitText("#status", "All is well again")

	signal("STOP", fmt.Sprint(broker.PID()))
	page.Click("#none")
	page.AwaitText("#status", "The broker does not answer")
	signal("CONT", fmt.Sprint(broker.PID()))
	page.AwaitText("#status", "All is well again")
	assert.Equal(t, 1, press(t, web, "none").Lanes[1].Charges)
	_, err = web.stop(os.Interrupt)
	require.NoError(t, err)
}

// The first pair of modes gets enough presses to empty a wallet.
func TestTheDemoPageAgreesWithTheDatabaseAfterAnyPresses(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	database := testenv.Own(t, embedded.Postgres)
	db := testenv.Open(t, database.URL)
	web := shell{t, []string{"DATABASE_URL=" + database.URL}}.start("/state", "demo", "web", "--addr", "ADDR")
	actions := []string{"none", "producer-retry", "producer-retry", "crash-before-commit", "crash-after-commit", "race"}
	random := rand.New(rand.NewPCG(7, 7))
	for _, round := range []struct {
		left, right string
		presses     int
	}{
		{"at-least-once", "idempotent", testenv.Long(28, 50)},
		{"at-most-once", "no-outbox", testenv.Long(6, 50)},
		{"in-memory", "check-then-act", testenv.Long(6, 50)},
		{"idempotent", "at-most-once", testenv.Long(0, 50)},
	} {
		press(t, web, "reset?left="+round.left+"&right="+round.right)
		checkouts := 0
		for range round.presses {
			action := actions[random.IntN(len(actions))]
			if action != "producer-retry" || checkouts == 0 {
				checkouts++
			}
			state := press(t, web, action)
			schemas := testenv.Value[pq.StringArray](t, db, `
				SELECT ARRAY(SELECT nspname FROM pg_namespace WHERE nspname LIKE 'demo%' ORDER BY oid)::text[]`)
			require.Len(t, schemas, 2)
			for i, lane := range state.Lanes {
				require.Equal(t, []string{round.left, round.right}[i], lane.Mode)
				auditLane(t, db, schemas[i], checkouts, lane)
			}
			paidIn := func(schema string) int {
				return testenv.Value[int](t, db, `SELECT balance + (SELECT coalesce(sum(amount), 0) FROM `+schema+`.payments) FROM `+schema+`.wallets`)
			}
			require.Equal(t, paidIn(schemas[0]), paidIn(schemas[1]), "one wallet was topped up, and not the other")
		}
	}
}

// auditLane reads only the sample's own tables. The nth checkout is for 24 + n dollars.
func auditLane(t *testing.T, db *sql.DB, schema string, checkouts int, lane demoLane) {
	count := func(query string, args ...any) int {
		return testenv.Value[int](t, db, strings.ReplaceAll(query, "@", schema+"."), args...)
	}
	require.Zero(t, count(`SELECT count(*) FROM @payments WHERE status <> 'charged'`))
	require.Equal(t, demoFigures{
		Checkouts:    checkouts,
		Charges:      count(`SELECT count(*) FROM @payments`),
		WronglyTaken: count(`SELECT coalesce(sum(amount) - sum(DISTINCT amount), 0) FROM @payments`),
		Balance:      count(`SELECT balance FROM @wallets`),
		Unsettled:    count(`SELECT count(*) FROM @orders WHERE status <> 'paid'`),
		MarkerCount:  count(`SELECT count(*) FROM @processed_messages WHERE consumer = 'payments.charge'`),
	}, lane.demoFigures, lane.Mode)

	latest := (24 + checkouts) * 100
	charges := count(`SELECT count(*) FROM @payments WHERE amount = $1`, latest)
	orders := count(`SELECT count(*) FROM @orders WHERE amount = $1`, latest)
	stuck := count(`SELECT count(*) FROM @orders WHERE amount = $1 AND status <> 'paid'`, latest)
	verdict, _, _ := strings.Cut(lane.Outcome, ".")
	right := charges == 1 && orders == 1 && stuck == 0
	require.Equal(t, right, strings.HasPrefix(verdict, "Nothing was doubled or lost"), verdict)
	require.Equal(t, stuck > 0, strings.Contains(verdict, "stuck"), verdict)
	words := map[int]string{0: "never charged", 1: "charged once", 2: "charged twice"}
	require.Contains(t, strings.ToLower(verdict), cmp.Or(words[charges], fmt.Sprintf("charged %d times", charges)))
	require.NotContains(t, lane.Outcome, "not expected")
	require.True(t, right || lane.Mode != "idempotent")
}

func TestTheConsoleDrawsTheSamplesFlow(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s, db := newShell(t, "sql://")
	carrier := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"tracking":"t1"}`) }))
	defer carrier.Close()
	admin := embedded.FreeAddr()
	s = s.with("SERVICE_NAME=millrace", "CARRIER_URL="+carrier.URL)
	s.start("/readyz", "serve", "--admin-addr", admin)
	testenv.Exec(t, db, `INSERT INTO wallets VALUES ('w', 1000)`)
	var checkouts strings.Builder
	for n := range 30 {
		fmt.Fprintf(&checkouts, `{"eventId":"c%d","type":"CheckoutCompleted","walletId":"w","amount":%[1]d}`, n)
	}
	s.run(checkouts.String(), "publish", "checkouts", "--key-field", "walletId")
	testenv.AwaitValue(t, db, 29, `SELECT count(*) FROM millrace_timers`)

	page := browsertest.Open(t, "http://"+admin)
	page.AwaitText("#alerts", "orders.place has parked 1")
	page.AwaitText("#consumers", "29 applied")
	page.Look("sample")
	assert.Contains(t, s.run("", "status"), "orders.place has parked 1", "the command has the page's words")
	page.Enter(`a[href="/flow"]`, "")
	for _, text := range []string{
		"POST /orders: route", "POST /webhooks/carrier: webhook", "orders sends OrderPlaced to orders", "payments.charge reads OrderPlaced from orders",
		"shipments: timers set for it: 29",
	} {
		page.AwaitText("#flow", text)
	}
	page.Await(`/orders.place: [\d.]+ a second, 1 parked/.test(document.querySelector("#flow .trouble").textContent)`)
	page.Look("flow")

	s.run("", "pause", "orders.settle")
	page.AwaitText("#flow", "an operator has paused this consumer")
	page.Enter("#flow a:has(.trouble)", "")
	page.AwaitText("#dead-letters", "amount")
}
