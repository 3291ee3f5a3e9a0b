package process_test

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/fstest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/check"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/process"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/event"
)

// Counted is the nth event of its key.
type Counted struct {
	Key string `json:"key"`
	N   int    `json:"n"`
}

// invalidKeys stands for a later build, whose Validate refuses them.
var invalidKeys sync.Map

func (e Counted) Validate() error {
	if _, invalid := invalidKeys.Load(e.Key); invalid {
		return errors.New("the key is no longer valid")
	}
	return handlers.CheckID("key", e.Key)
}

// fleet is a service with two consumers in a row: first logs each event and
// passes it on to second, which logs it too. The log takes duplicates.
type fleet struct {
	t        testing.TB
	settings process.Settings
	db       *sql.DB
	broker   *pubsub.Broker
	sent     int
	idPrefix string // begins the ids of the events that it sends

	// fail, while set, is what first returns after it has done its work.
	fail atomic.Pointer[error]

	// before, if set, runs first in that handler. extra is a further module. Set both before a replica starts.
	before func(context.Context, *handlers.Tx, Counted) error
	extra  handlers.Module
	alone  bool // The service has only that module.

	// options and reading adjust the first consumer.
	options handlers.Options
	reading []handlers.Option[Counted]
}

func newFleet(t testing.TB, brokerURL string) *fleet {
	url, _ := testenv.Database(t)
	return newFleetOn(t, url, brokerURL, testenv.Name())
}

func newFleetOn(t testing.TB, databaseURL, brokerURL, name string) *fleet {
	f := &fleet{t: t, db: testenv.Open(t, databaseURL), extra: handlers.Module{Name: "extra"}}
	f.settings = fleetSettings(databaseURL, brokerURL, name)
	f.broker = f.declare(brokerURL)
	return f
}

func fleetSettings(databaseURL, brokerURL, name string) process.Settings {
	return process.Settings{
		DatabaseURL: databaseURL, BrokerURL: brokerURL, ServiceName: name, TopicPrefix: name + ".",
		Retention: time.Hour, MaxAttempts: 2, HandlerTimeout: 30 * time.Second, DrainTimeout: 20 * time.Second, DatabasePool: 9,
	}
}

// declare prepares a broker for the fleet, and returns a client of it.
func (f *fleet) declare(brokerURL string) *pubsub.Broker {
	settings := f.settings
	settings.BrokerURL = brokerURL
	s := f.build(settings)
	f.t.Cleanup(s.Close)
	require.NoError(f.t, cmp.Or(s.Migrate(f.t.Context()), s.Declare(f.t.Context())))
	testenv.Distribute(f.t, f.db, handlers.Module{Distributed: []handlers.Table{{Name: "log", By: "key"}}})
	return s.Brokers[0]
}

func (f *fleet) build(settings process.Settings) *process.Process {
	log := func(ctx context.Context, tx *handlers.Tx, consumer string, e Counted) error {
		_, err := tx.ExecContext(ctx, `INSERT INTO log (consumer, key, n) VALUES ($1, $2, $3)`, consumer, e.Key, e.N)
		return err
	}
	modules := []handlers.Module{{
		Name: "log",
		Migrations: fstest.MapFS{"migrations/001_log.sql": {Data: []byte(`-- +goose Up
			CREATE TABLE log (id bigserial, consumer text, key text, n int);`)}},
		Consumers: []handlers.Consumer{
			handlers.Plain("first", "in", func(ctx context.Context, tx *handlers.Tx, e Counted) error {
				if f.before != nil {
					if err := f.before(ctx, tx, e); err != nil {
						return err
					}
				}
				err := cmp.Or(log(ctx, tx, "first", e), tx.Emit("out", e.Key, e))
				if failure := f.fail.Load(); failure != nil {
					return *failure
				}
				return err
			}, f.reading...).With(f.options),
			handlers.Plain("second", "out", func(ctx context.Context, tx *handlers.Tx, e Counted) error { return log(ctx, tx, "second", e) }),
		},
	}, f.extra}
	if f.alone {
		modules = modules[1:]
	}
	s, err := process.New(settings, modules, slog.New(slog.NewTextHandler(f.t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})))
	require.NoError(f.t, err)
	return s
}

type replica struct {
	*process.Process
	api, admin string
	stop       func()
}

// launch starts a replica on the fleet's settings as they are now.
func (f *fleet) launch() replica {
	settings := f.settings
	settings.HTTPAddr, settings.AdminAddr = embedded.FreeAddr(), embedded.FreeAddr()
	r := replica{Process: f.build(settings), api: "http://" + settings.HTTPAddr, admin: "http://" + settings.AdminAddr}
	ctx, cancel := context.WithCancel(f.t.Context())
	done := make(chan error, 1)
	go func() { done <- r.Run(ctx, nil) }()
	r.stop = sync.OnceFunc(func() {
		cancel()
		assert.NoError(f.t, testenv.Receive(f.t, done))
		r.Close()
	})
	f.t.Cleanup(r.stop)
	return r
}

// start launches a replica, and waits until it is ready.
func (f *fleet) start() replica {
	r := f.launch()
	awaitPage(f.t, r.api+"/readyz", "200")
	return r
}

// send publishes n more events, over 50 keys.
func (f *fleet) send(n int) {
	msgs := make([]*message.Message, n)
	for i := range msgs {
		key := fmt.Sprint(f.sent % 50)
		msgs[i] = message.NewMessage(fmt.Sprint(f.idPrefix, "evt_", f.sent), fmt.Appendf(nil, `{"type":"Counted","key":%q,"n":%d}`, key, f.sent/50))
		msgs[i].Metadata[event.Key] = key
		f.sent++
	}
	testenv.Await(f.t, func() error { return f.broker.Publish("in", msgs...) })
}

// awaitProgress waits until the first consumer has logged n events.
func (f *fleet) awaitProgress(n int) {
	f.t.Helper()
	testenv.AwaitValue(f.t, f.db, true, `SELECT count(*) >= $1 FROM log WHERE consumer = 'first'`, n)
}

// awaitOnce waits until both consumers have had every event, and checks that they had it once.
func (f *fleet) awaitOnce() {
	f.t.Helper()
	testenv.AwaitValue(f.t, f.db, 2*f.sent, `SELECT count(*) FROM (SELECT DISTINCT consumer, key, n FROM log) events`)
	testenv.AwaitValue(f.t, f.db, 0, `SELECT count(*) FROM millrace_outbox`)
	assert.Equal(f.t, 2*f.sent, testenv.Value[int](f.t, f.db, `SELECT count(*) FROM log`))
	assert.Zero(f.t, testenv.Value[int](f.t, f.db, `SELECT count(*) FROM millrace_dead_letters`))
}

func (f *fleet) awaitOnceInOrder() {
	f.t.Helper()
	f.awaitOnce()
	assert.Zero(f.t, testenv.Value[int](f.t, f.db, `
		SELECT count(*) FROM (SELECT n, row_number() OVER (PARTITION BY consumer, key ORDER BY id) - 1 AS place FROM log) events WHERE n <> place`),
		"events are out of order")
}

// consumerStatus is a consumer as status --json shows it.
type consumerStatus struct {
	Name         string
	Problem      string
	Lost         int
	Waiting      int
	Ignored      int
	IgnoredTypes []string
	Backlogs     []struct{ Messages *int }
}

// awaitStatus waits until the first consumer's status is as wanted.
func (r replica) awaitStatus(t *testing.T, wanted func(consumerStatus) bool) {
	t.Helper()
	r.awaitStatusOf(t, 0, wanted)
}

func (r replica) awaitStatusOf(t *testing.T, index int, wanted func(consumerStatus) bool) {
	t.Helper()
	testenv.Await(t, func() error {
		status, err := r.Operator.Status(t.Context())
		if err != nil {
			return err
		}
		text, err := json.Marshal(status.Consumers[index])
		var first consumerStatus
		if err = errors.Join(err, json.Unmarshal(text, &first)); err != nil || wanted(first) {
			return err
		}
		return fmt.Errorf("the status is %s", text)
	})
}

func hasProblem(text string) func(consumerStatus) bool {
	return func(c consumerStatus) bool { return strings.Contains(c.Problem, text) }
}

func isDrained(c consumerStatus) bool {
	return c.Problem == "" && c.Backlogs[0].Messages != nil && *c.Backlogs[0].Messages == 0
}

// check returns what the check command prints, and its verdict.
func (f *fleet) check() (string, error) {
	s := f.build(f.settings)
	defer s.Close()
	var output strings.Builder
	err := check.Run(f.t.Context(), s.Service, &output)
	return output.String(), err
}

// topic and group return the first consumer's names on the broker.
func (f *fleet) topic() string { return f.settings.TopicPrefix + "in" }
func (f *fleet) group() string { return f.settings.TopicPrefix + f.bareGroup() }

// bareGroup is the name that a pubsub.Broker takes.
func (f *fleet) bareGroup() string { return f.settings.ServiceName + ".first" }

// fetch returns the status and the body, or the error, as one text.
func fetch(t testing.TB, method, url string, headers ...string) string {
	request, err := http.NewRequestWithContext(t.Context(), method, url, nil)
	require.NoError(t, err)
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Set(name, value)
	}
	request.Host = request.Header.Get("Host")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "no answer"
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return fmt.Sprintf("%d %s", response.StatusCode, body)
}

func awaitPage(t testing.TB, url, want string) {
	t.Helper()
	testenv.Await(t, func() error {
		if got := fetch(t, "GET", url); !strings.Contains(got, want) {
			return fmt.Errorf("%s lacks %q: %.300s", url, want, got)
		}
		return nil
	})
}
