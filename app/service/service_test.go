package service_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/fstest"
	"time"

	_ "github.com/lib/pq"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	_ "example.com/millrace/pubsub/kafka"
	_ "example.com/millrace/pubsub/sqlbroker"
)

// OrderPlaced is charged for.
type OrderPlaced struct {
	OrderID string `json:"orderId"`
}

func (e OrderPlaced) Validate() error { return handlers.CheckID("orderId", e.OrderID) }

// charges makes a module that writes each order of the topic NAME.orders to the table NAME, which takes duplicates.
func charges(name string) handlers.Module {
	charge := func(ctx context.Context, tx *handlers.Tx, e OrderPlaced) error {
		_, err := tx.ExecContext(ctx, `INSERT INTO `+name+` VALUES ($1)`, e.OrderID)
		return err
	}
	place := func(_ context.Context, tx *handlers.Tx, _ *http.Request, e OrderPlaced) (OrderPlaced, error) {
		return e, tx.Emit(name+".orders", e.OrderID, e)
	}
	return handlers.Module{
		Name:       name,
		Migrations: fstest.MapFS{"migrations/001_table.sql": {Data: []byte("-- +goose Up\nCREATE TABLE " + name + " (order_id text);")}},
		Consumers:  []handlers.Consumer{handlers.Plain(name+".charge", name+".orders", charge)},
		Routes:     []handlers.Route{handlers.Post("/orders", place)},
	}
}

// ownersPool is a plain pool on a new schema, with nothing of this project's in it.
func ownersPool(t *testing.T) *sql.DB {
	url, _ := testenv.DirectDatabase(t) // A pooler would refuse its search_path.
	db, err := sql.Open("postgres", url)
	require.NoError(t, err)
	t.Cleanup(func() { db.Close() })
	return db
}

func config(t *testing.T, db *sql.DB, name string) service.Config {
	log := slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	return service.Config{Name: name, Modules: []handlers.Module{charges(name)}, DB: db, BrokerURL: "sql://", Log: log}
}

func migrated(t *testing.T, config service.Config) *service.Service {
	svc, err := service.New(config)
	require.NoError(t, err)
	t.Cleanup(svc.Close)
	require.NoError(t, svc.Migrate(t.Context()))
	return svc
}

// run returns once the consumers have started.
func run(t *testing.T, svc *service.Service) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- svc.Run(ctx) }()
	select {
	case err := <-ended:
		require.FailNow(t, "Run has returned", "%v", err)
	case <-svc.Started():
	}
	stop = sync.OnceFunc(func() {
		cancel()
		assert.NoError(t, testenv.Receive(t, ended))
	})
	t.Cleanup(stop)
	return stop
}

// emit places an order in a transaction that end finishes.
func emit(t *testing.T, db *sql.DB, svc *service.Service, orderID string, end func(*sql.Tx) error) {
	tx, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	require.NoError(t, svc.Emit(t.Context(), tx, "billing.orders", "one key", OrderPlaced{orderID}))
	require.NoError(t, end(tx))
}

func post(handler http.Handler, path, orderID string) int {
	request := httptest.NewRequestWithContext(context.Background(), http.MethodPost, path, strings.NewReader(`{"orderId":"`+orderID+`"}`))
	request.Header.Set("Idempotency-Key", orderID)
	answer := httptest.NewRecorder()
	handler.ServeHTTP(answer, request)
	return answer.Code
}

func TestAnEventInTheOwnersTransactionIsPublishedOnlyIfThatCommits(t *testing.T) {
	t.Parallel()
	db := ownersPool(t)
	svc := migrated(t, config(t, db, "billing"))
	emit(t, db, svc, "before the start", (*sql.Tx).Commit)
	run(t, svc)
	emit(t, db, svc, "rolled back", (*sql.Tx).Rollback)
	emit(t, db, svc, "last", (*sql.Tx).Commit)
	testenv.AwaitValue(t, db, "before the start,last", `SELECT coalesce(string_agg(order_id, ',' ORDER BY order_id), '') FROM billing`)
}

func TestEmitNeedsNoSecondConnection(t *testing.T) {
	t.Parallel()
	db := ownersPool(t)
	const size = 4
	db.SetMaxOpenConns(size)
	svc := migrated(t, config(t, db, "billing"))
	open := make([]*sql.Tx, size)
	for i := range open {
		var err error
		open[i], err = db.BeginTx(t.Context(), nil)
		require.NoError(t, err)
	}
	for _, tx := range open {
		require.NoError(t, svc.Emit(t.Context(), tx, "billing.orders", "", OrderPlaced{"1"}))
		require.NoError(t, tx.Commit())
	}
	assert.Equal(t, size, testenv.Value[int](t, db, `SELECT count(*) FROM millrace_outbox`))
}

func TestEmitRefusesWhatAHandlerCouldNotEmit(t *testing.T) {
	t.Parallel()
	db := ownersPool(t)
	c := config(t, db, "billing")
	c.Modules[0].Emits = []handlers.Emission{handlers.EmitsBy("billing.orders", func(e OrderPlaced) string { return e.OrderID })}
	svc := migrated(t, c)
	tx, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	assert.ErrorContains(t, svc.Emit(t.Context(), tx, "billing.orders", "", OrderPlaced{}), `"orderId" is missing`)
	assert.ErrorContains(t, svc.Emit(t.Context(), tx, "billing.orders", "other", OrderPlaced{"1"}), "the key that EmitsBy names")
	assert.ErrorContains(t, svc.Emit(t.Context(), tx, "two words", "1", OrderPlaced{"1"}), "two words")
	assert.ErrorContains(t, svc.Emit(t.Context(), tx, "billing.orders", "1", nil), "the event is nil")
	assert.ErrorContains(t, svc.Emit(t.Context(), tx, "billing.orders", "1", (*OrderPlaced)(nil)), "the event is nil")
	assert.ErrorContains(t, svc.Emit(t.Context(), nil, "billing.orders", "1", OrderPlaced{"1"}), "the transaction is nil")
	require.NoError(t, svc.Emit(t.Context(), tx, "audit", "1", &OrderPlaced{"1"}), "the owner's own code declares nothing")
	require.NoError(t, tx.Commit())
	assert.Equal(t, "audit", testenv.Value[string](t, db, `SELECT string_agg(topic, ',') FROM millrace_outbox`))
}

func TestNothingRunsOrEmitsOnTablesThatAreBehind(t *testing.T) {
	t.Parallel()
	db := ownersPool(t)
	svc, err := service.New(config(t, db, "billing"))
	require.NoError(t, err)
	assert.Equal(t, http.StatusServiceUnavailable, post(svc.Handler(), "/orders", "1"))
	tx, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	assert.ErrorContains(t, svc.Emit(t.Context(), tx, "billing.orders", "1", OrderPlaced{"1"}), "Migrate")
	require.NoError(t, tx.Rollback())
	assert.ErrorContains(t, svc.Run(t.Context()), "Migrate")
	assert.ErrorContains(t, svc.Run(t.Context()), "has been run already")
	assert.Zero(t, testenv.Value[int](t, db, `SELECT count(*) FROM pg_tables WHERE schemaname = current_schema()`))
}

func TestTwoServicesShareAProcessAPoolAServerAndARegistry(t *testing.T) {
	t.Parallel()
	db, registry, mux := ownersPool(t), prometheus.NewRegistry(), http.NewServeMux()
	names := []string{"billing", "shipping"}
	for _, name := range names {
		c := config(t, db, name)
		c.Metrics = registry
		svc := migrated(t, c)
		mux.Handle("/"+name+"/", http.StripPrefix("/"+name, svc.Handler()))
		run(t, svc)
	}
	for range 2 {
		for _, name := range names {
			assert.Equal(t, http.StatusCreated, post(mux, "/"+name+"/orders", name), name)
		}
	}
	assert.Equal(t, http.StatusUnprocessableEntity, post(mux, "/shipping/orders", "billing"), "it is not a repeat of the other's request")
	for _, name := range names {
		testenv.AwaitValue(t, db, 1, `SELECT count(*) FROM `+name)
	}
	families, err := registry.Gather()
	require.NoError(t, err)
	for _, name := range names {
		assert.Contains(t, fmt.Sprint(families), `value:"`+name+`.charge"`)
	}
	global, err := prometheus.DefaultGatherer.Gather()
	require.NoError(t, err)
	assert.NotContains(t, fmt.Sprint(global), "millrace_")
}

func TestAServiceOnAnotherBrokerMayNotShareASchema(t *testing.T) {
	t.Parallel()
	db := ownersPool(t)
	run(t, migrated(t, config(t, db, "billing")))
	c := config(t, db, "shipping")
	c.BrokerURL = testenv.URL(t, "kafka")
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	assert.ErrorContains(t, migrated(t, c).Run(ctx), "the service billing uses the broker sql://")

	c.PreviousBrokerURL = "sql://" // Both are moving.
	run(t, migrated(t, c))
}

func TestTheOwnersPoolIsLeftAsItWas(t *testing.T) {
	t.Parallel()
	db := ownersPool(t)
	const size = 6
	db.SetMaxOpenConns(size)
	db.SetMaxIdleConns(size)
	const session = `SELECT concat_ws(' ', current_setting('statement_timeout'), current_setting('lock_timeout'),
		current_setting('idle_in_transaction_session_timeout'), current_setting('search_path'),
		(SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()))`
	before := testenv.Value[string](t, db, session)

	svc := migrated(t, config(t, db, "billing"))
	assert.Error(t, svc.Ready(t.Context()))
	stop := run(t, svc)
	require.NoError(t, svc.Ready(t.Context()))
	emit(t, db, svc, "1", (*sql.Tx).Commit)
	testenv.AwaitValue(t, db, 1, `SELECT count(*) FROM billing`)
	stop()

	assert.Error(t, svc.Ready(t.Context()))
	testenv.Await(t, func() error { // One whose statement was cancelled comes back a moment later.
		if held := db.Stats().InUse; held > 0 {
			return fmt.Errorf("%d connections are still held", held)
		}
		return nil
	})
	assert.Equal(t, size, db.Stats().MaxOpenConnections)
	for range size {
		conn, err := db.Conn(t.Context())
		require.NoError(t, err)
		t.Cleanup(func() { conn.Close() })
		var after string
		require.NoError(t, conn.QueryRowContext(t.Context(), session).Scan(&after))
		assert.Equal(t, before, after)
	}
}

func TestHooksRunAroundEachMessageInTheModulesOrder(t *testing.T) {
	t.Parallel()
	db := ownersPool(t)
	var mu sync.Mutex
	var calls []string
	note := func(words ...any) {
		mu.Lock()
		defer mu.Unlock()
		calls = append(calls, strings.TrimSpace(fmt.Sprintln(words...)))
	}
	c := config(t, db, "billing")
	for _, name := range []string{"outer", "inner"} {
		c.Modules = append(c.Modules, handlers.Module{Name: name, Hooks: handlers.Hooks{
			Start: func(_ context.Context, _ *sql.DB, consumers []string) func() {
				note(name, "starts", consumers)
				return func() { note(name, "stops") }
			},
			Around: func(_ context.Context, step handlers.Step, run func() error) error {
				note(name, step.Consumer, step.Decoding)
				return run()
			},
		}})
	}
	svc := migrated(t, c)
	stop := run(t, svc)
	emit(t, db, svc, "1", (*sql.Tx).Commit)
	testenv.AwaitValue(t, db, 1, `SELECT count(*) FROM billing`)
	stop()
	assert.Equal(t, []string{
		"outer starts [billing.charge]", "inner starts [billing.charge]",
		"outer billing.charge true", "inner billing.charge true", "outer billing.charge false", "inner billing.charge false",
		"inner stops", "outer stops",
	}, calls)
}

func TestAHookThatFailsBeforeTheCommitKeepsNothing(t *testing.T) {
	t.Parallel()
	db := ownersPool(t)
	c := config(t, db, "billing")
	c.MaxAttempts = 1
	c.Modules = append(c.Modules, handlers.Module{Name: "guard", Hooks: handlers.Hooks{
		BeforeCommit: func(ctx context.Context, tx handlers.SQL) error {
			var forbidden bool
			if err := tx.QueryRowContext(ctx, `SELECT EXISTS (SELECT FROM billing WHERE order_id = 'no')`).Scan(&forbidden); !forbidden {
				return err
			}
			return errors.New("that order is forbidden")
		},
	}})
	svc := migrated(t, c)
	run(t, svc)
	require.Equal(t, http.StatusCreated, post(svc.Handler(), "/orders", "no"))
	require.Equal(t, http.StatusCreated, post(svc.Handler(), "/orders", "yes"))
	testenv.AwaitValue(t, db, 1, `SELECT count(*) FROM millrace_dead_letters WHERE reason LIKE '%forbidden%'`)
	testenv.AwaitValue(t, db, "yes", `SELECT coalesce(string_agg(order_id, ','), '') FROM billing`)
}

func TestNewRefusesWhatCouldNotRunAndSaysWhy(t *testing.T) {
	t.Parallel()
	db, err := sql.Open("postgres", "host=/nowhere")
	require.NoError(t, err)
	defer db.Close()
	for cause, spoil := range map[string]func(*service.Config){
		"Config.Name":        func(c *service.Config) { c.Name = "" },
		"DB is nil":          func(c *service.Config) { c.DB = nil },
		"BrokerURL is empty": func(c *service.Config) { c.BrokerURL = "" },
		"at least":           func(c *service.Config) { c.Connections = 1 },
		"RETENTION":          func(c *service.Config) { c.Retention = -time.Hour },
		"no consumer":        func(c *service.Config) { c.Consumers = []string{"other"} },
		"registered twice":   func(c *service.Config) { c.Modules = append(c.Modules, c.Modules[0]) },

		"example.com/millrace/pubsub/rabbitmq":        func(c *service.Config) { c.BrokerURL = "amqp://localhost" },
		"example.com/millrace/pubsub/format/debezium": func(c *service.Config) { c.TopicFormats = map[string]string{"users": "debezium"} },
	} {
		c := config(t, db, "billing")
		spoil(&c)
		_, err := service.New(c)
		assert.ErrorContains(t, err, cause)
	}
}
