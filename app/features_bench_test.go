package app_test

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/event"
)

// These time each feature as its user calls it, beside the plainest way to do the same work without its guarantees.

type Visited struct {
	Visitor string `json:"visitor"`
	Page    string `json:"page"`
}

func (e Visited) Validate() error { return handlers.CheckID("visitor", e.Visitor) }

const (
	visitsTable = `CREATE TABLE visits (id bigserial, visitor text, size int, at timestamptz DEFAULT clock_timestamp());`
	addVisit    = `INSERT INTO visits (visitor, size) VALUES ($1, $2)`
)

func recordVisit(ctx context.Context, tx *handlers.Tx, e Visited) error {
	switch os.Getenv("TEST_VISITS") {
	case "park":
		return handlers.Permanent(errors.New("a bug"))
	case "wait":
		return handlers.RetryAfter(time.Hour, errors.New("not yet"))
	case "remind":
		if err := tx.Schedule(tx.NewID(""), time.Now().Add(time.Hour), "visits", e.Visitor, e); err != nil {
			return err
		}
	}
	_, err := tx.ExecContext(ctx, addVisit, e.Visitor, len(e.Page))
	return err
}

// processSteps record a visit after a call that takes no time, or on giving up.
func processSteps() map[string]handlers.Consumer {
	call := func(context.Context, string, Visited) (bool, error) { return true, nil }
	refuse := func(context.Context, string, Visited) (bool, error) {
		return false, handlers.Permanent(errors.New("refused"))
	}
	record := func(ctx context.Context, tx *handlers.Tx, e Visited, _ bool) error { return recordVisit(ctx, tx, e) }
	undo := func(ctx context.Context, tx *handlers.Tx, e Visited, _ error) error { return recordVisit(ctx, tx, e) }
	isNeeded := func(ctx context.Context, db handlers.SQL, e Visited) (yes bool, err error) {
		err = db.QueryRowContext(ctx, `SELECT $1 <> ''`, e.Visitor).Scan(&yes)
		return yes, err
	}
	return map[string]handlers.Consumer{
		"call":    handlers.Call("visits.record", "visits", call, record),
		"only-if": handlers.Call("visits.record", "visits", call, record, handlers.OnlyIf(isNeeded)),
		"give-up": handlers.Call("visits.record", "visits", refuse, record, handlers.OnGiveUp(undo)),
	}
}

func visitsModule() handlers.Module {
	reset := func(ctx context.Context, tx *handlers.Tx) error {
		_, err := tx.ExecContext(ctx, `TRUNCATE visits`)
		return err
	}
	record := handlers.Plain("visits.record", "visits", recordVisit).With(handlers.Options{SharedTx: true})
	if step, ok := processSteps()[os.Getenv("TEST_VISITS")]; ok {
		record = step
	}
	if os.Getenv("TEST_READ_MODEL") != "" {
		record = record.With(handlers.Options{Reset: reset})
	}
	post := func(ctx context.Context, tx *handlers.Tx, _ *http.Request, e Visited) (Visited, error) {
		return e, errors.Join(recordVisit(ctx, tx, e), tx.Emit("seen", e.Visitor, e))
	}
	hook := func(ctx context.Context, tx *handlers.Tx, r *http.Request, e Visited) error {
		_, err := post(ctx, tx, r, e)
		return err
	}
	verify := func(r *http.Request, _ []byte) (string, error) { return r.Header.Get("Idempotency-Key"), nil }
	return handlers.Module{
		Name:       "visits",
		Migrations: fstest.MapFS{"migrations/001_visits.sql": {Data: []byte("-- +goose Up\n" + visitsTable)}},
		Consumers:  []handlers.Consumer{record},
		Routes:     []handlers.Route{handlers.Post("/visits", post), handlers.Webhook("/hook", verify, hook)},
	}
}

func init() { programs["visits"] = visitsModule }

// site is that module, with n events that each have a visitor of their own.
type site struct {
	shell
	b      *testing.B
	db     *sql.DB
	broker *pubsub.Broker
	events []*message.Message
}

func newSite(b *testing.B, broker string, n, pageSize int, env ...string) *site {
	s, db := newShell(b, testenv.URL(b, broker))
	s = s.with("TEST_MODULE=visits").with(env...)
	s.run("", "migrate")
	sender, err := pubsub.Open(pubsub.Config{URL: s.setting("BROKER_URL"), TopicPrefix: s.setting("TOPIC_PREFIX"), DB: db})
	require.NoError(b, err)
	b.Cleanup(func() { sender.Close() })
	require.NoError(b, sender.Declare(b.Context(), "visits", ""))
	events := make([]*message.Message, n)
	for i := range events {
		visitor := rand.Text()
		var page strings.Builder
		for page.Len() < pageSize {
			page.WriteString(rand.Text())
		}
		events[i] = message.NewMessage("", fmt.Appendf(nil, `{"eventId":%q,"type":"Visited","visitor":%q,"page":%q}`, rand.Text(), visitor, &page))
		events[i].Metadata[event.Key] = visitor
	}
	return &site{s, b, db, sender, events}
}

func timed(work func()) time.Duration {
	started := time.Now()
	work()
	return time.Since(started)
}

func (s *site) report(took, baseline time.Duration) {
	s.b.ReportMetric(0, "ns/op")
	s.b.ReportMetric(took.Seconds()*1000, "ms")
	s.b.ReportMetric(baseline.Seconds()*1000, "baseline-ms")
	s.b.ReportMetric(took.Seconds()/baseline.Seconds(), "times-as-long")
}

// send does what the command publish does, with events that are ready.
func (s *site) send() {
	for some := range slices.Chunk(s.events, 1+4<<20/len(s.events[0].Payload)) {
		require.NoError(s.b, s.broker.Publish("visits", some...))
	}
}

// eachEvent keeps 16 at work.
func (s *site) eachEvent(do func(body []byte) error) time.Duration {
	var next atomic.Int64
	var workers errgroup.Group
	started := time.Now()
	for range 16 {
		workers.Go(func() error {
			for i := next.Add(1); int(i) <= len(s.events); i = next.Add(1) {
				if err := do(s.events[i-1].Payload); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(s.b, workers.Wait())
	return time.Since(started)
}

// applyPlainly is the handler's work in a transaction of its own.
func (s *site) applyPlainly(body []byte) error {
	var e Visited
	if err := json.Unmarshal(body, &e); err != nil {
		return err
	}
	tx, err := s.db.BeginTx(s.b.Context(), nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	_, err = tx.ExecContext(s.b.Context(), addVisit, e.Visitor, len(e.Page))
	return errors.Join(err, tx.Commit())
}

// serveUntil returns the time from the first visit to the last. It asks seldom, so as not to take the machine from what is measured.
func (s *site) serveUntil(table string, env ...string) time.Duration {
	running := s.with(env...).serve()
	for testenv.Value[int](s.b, s.db, `SELECT count(*) FROM `+table) < len(s.events) {
		require.True(s.b, pause.For(s.b.Context(), 200*time.Millisecond))
	}
	_, err := running.stop(syscall.SIGTERM)
	require.NoError(s.b, err)
	return time.Duration(testenv.Value[int64](s.b, s.db, `SELECT coalesce(extract(epoch FROM max(at) - min(at)) * 1e9, 0)::bigint FROM visits`))
}

func (s *site) post(url string) time.Duration {
	client := http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 16}}
	return s.eachEvent(func(body []byte) error {
		_, fields, _ := strings.Cut(string(body), `"Visited",`)
		request, _ := http.NewRequestWithContext(s.b.Context(), http.MethodPost, url, strings.NewReader("{"+fields))
		request.Header.Set("Idempotency-Key", rand.Text())
		response, err := client.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if answer, err := io.ReadAll(response.Body); err != nil || response.StatusCode >= 300 {
			return errors.Join(err, fmt.Errorf("%s: %s", response.Status, answer))
		}
		return nil
	})
}

func (s *site) requests(path string) {
	plain := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if errors.Join(err, s.applyPlainly(body)) != nil {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))
	defer plain.Close()
	s.report(s.post(s.serve().url+path), s.post(plain.URL))
}

func (s *site) drain() {
	s.send()
	s.report(s.serveUntil("visits"), s.eachEvent(s.applyPlainly))
}

func BenchmarkFeatures(b *testing.B) {
	for _, feature := range []struct {
		name, broker string
		large, size  int
		env          string
		run          func(*site)
	}{
		{name: "POST", large: 10_000, run: func(s *site) { s.requests("/visits") }},
		{name: "webhook", large: 10_000, run: func(s *site) { s.requests("/hook") }},
		{name: "drain", run: (*site).drain},
		{name: "sql", broker: "sql", run: (*site).drain},
		{name: "100kB", large: 3000, size: 100_000, run: (*site).drain},
		{name: "100kB-sql", broker: "sql", large: 3000, size: 100_000, run: (*site).drain},
		{name: "call", large: 10_000, env: "TEST_VISITS=call", run: (*site).drain},
		{name: "only-if", large: 10_000, env: "TEST_VISITS=only-if", run: (*site).drain},
		{name: "give-up", large: 10_000, env: "TEST_VISITS=give-up", run: (*site).drain},
		{name: "timers", run: func(s *site) {
			s.send()
			s.serveUntil("millrace_timers", "TEST_VISITS=remind")
			testenv.Exec(s.b, s.db, `TRUNCATE visits; UPDATE millrace_timers SET due_at = now()`)
			s.report(s.serveUntil("visits"), s.eachEvent(s.applyPlainly))
		}},
		{name: "waking", large: 10_000, run: func(s *site) {
			s.send()
			s.serveUntil("millrace_waiting_messages", "TEST_VISITS=wait")
			testenv.Exec(s.b, s.db, `UPDATE millrace_waiting_keys SET due_at = now()`)
			s.report(s.serveUntil("visits"), s.eachEvent(s.applyPlainly))
		}},
		{name: "replay", large: 3000, run: func(s *site) {
			s.send()
			s.serveUntil("millrace_dead_letters", "TEST_VISITS=park")
			s.report(timed(func() { s.run("", "dead-letters", "replay", "--consumer", "visits.record") }), s.eachEvent(s.applyPlainly))
		}},
		{name: "rebuild", env: "TEST_READ_MODEL=1", run: func(s *site) {
			s.send()
			s.serveUntil("visits")
			s.report(timed(func() { s.run("", "rebuild", "visits.record") }), s.eachEvent(s.applyPlainly))
		}},
		{name: "erase", broker: "sql", run: func(s *site) {
			s.send()
			s.serveUntil("visits")
			visitor := s.events[0].Metadata[event.Key]
			s.report(timed(func() { _ = s.command("erase", visitor).Run() }), timed(func() { // It fails if anything must stay.
				testenv.Exec(s.b, s.db, `UPDATE millrace_broker_messages SET body = '' WHERE position($1 IN body) > 0`, []byte(visitor))
			}))
			require.Zero(s.b, testenv.Value[int](s.b, s.db, `SELECT count(*) FROM processed_messages WHERE key = $1`, visitor))
		}},
		{name: "publish", run: func(s *site) {
			var lines strings.Builder
			for _, e := range s.events {
				fmt.Fprintf(&lines, "%s\n", e.Payload)
			}
			s.report(timed(func() { s.run(lines.String(), "publish", "visits", "--key-field", "visitor") }), timed(s.send))
		}},
	} {
		large := cmp.Or(feature.large, 50_000)
		for _, n := range []int{large / 50, large} {
			b.Run(fmt.Sprint(feature.name, "/", n), func(b *testing.B) {
				feature.run(newSite(b, cmp.Or(feature.broker, "apache-kafka"), n, cmp.Or(feature.size, 50), strings.Fields(feature.env)...))
			})
		}
	}
}

// BenchmarkStart goes from starting the program to its first event's effect, beside a run of the program that does nothing.
func BenchmarkStart(b *testing.B) {
	for _, broker := range []string{"apache-kafka", "rabbitmq", "sql"} {
		b.Run(broker, func(b *testing.B) {
			s := newSite(b, broker, 1, 50)
			s.run(string(s.events[0].Payload), "publish", "visits")
			s.report(timed(func() {
				s.serve()
				testenv.AwaitValue(b, s.db, 1, `SELECT count(*) FROM visits`)
			}), timed(func() { s.run("", "--help") }))
		})
	}
}

// BenchmarkKit is one test of one handler, once the database runs, beside one that makes a schema and its table.
func BenchmarkKit(b *testing.B) {
	handlertest.New(b, visitsModule())
	s := &site{b: b}
	s.report(timed(func() { handlertest.New(b, visitsModule()).Deliver("visits.record", Visited{"a", "b"}) }), timed(func() {
		_, s.db = testenv.Database(b)
		testenv.Exec(b, s.db, visitsTable)
		require.NoError(b, s.applyPlainly([]byte(`{}`)))
	}))
}
