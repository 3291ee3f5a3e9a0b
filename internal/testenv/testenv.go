// Package testenv gives tests real servers: those named in TEST_DATABASE_URL,
// TEST_KAFKA_URL and TEST_AMQP_URL, or else embedded ones, started on first use
// and shared by the package's tests. TEST_DRIVER and TEST_PGBOUNCER say how the database is reached.
package testenv

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/drivers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
)

// Patience bounds a wait for something that must happen. It is no speed test.
const Patience = 2 * time.Minute

var servers = map[string]func() (*embedded.Server, error){
	"postgres":     shared("TEST_DATABASE_URL", startDatabase),
	"kafka":        shared("TEST_KAFKA_URL", embedded.Kafka),
	"apache-kafka": shared("TEST_KAFKA_URL", embedded.ApacheKafka),
	"rabbitmq": shared("TEST_AMQP_URL", func(ctx context.Context) (*embedded.Server, error) {
		return embedded.RabbitMQ(ctx, "")
	}),
	"sql": func() (*embedded.Server, error) { return &embedded.Server{URL: "sql://"}, nil },
}

// shared needs no teardown: embedded servers end with the process.
func shared(variable string, start func(context.Context) (*embedded.Server, error)) func() (*embedded.Server, error) {
	return sync.OnceValues(func() (*embedded.Server, error) {
		if url := os.Getenv(variable); url != "" {
			return &embedded.Server{URL: url}, nil
		}
		return start(context.Background())
	})
}

// Need skips the test if err says that a program is not installed, except in
// CI, where that is a failure like any other error.
func Need(t testing.TB, err error) {
	t.Helper()
	if errors.Is(err, embedded.ErrNotInstalled) && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	require.NoError(t, err)
}

// Slow skips the test under -short.
func Slow(t testing.TB) {
	if testing.Short() {
		t.Skip("slow")
	}
}

// Long returns full if TEST_LONG is set, and otherwise quick. They are two sizes of one test.
func Long[T any](quick, full T) T {
	if os.Getenv("TEST_LONG") != "" {
		return full
	}
	return quick
}

// URL returns the shared "postgres", "kafka", "apache-kafka", "rabbitmq" or "sql" server.
func URL(t testing.TB, name string) string {
	t.Helper()
	if name == "rabbitmq" || name == "apache-kafka" {
		Slow(t)
	}
	noteDriver()
	server, err := servers[name]()
	Need(t, err)
	return server.URL
}

// Own starts a server that the test may crash.
func Own(t testing.TB, start func(context.Context) (*embedded.Server, error)) *embedded.Server {
	t.Helper()
	noteDriver()
	server, err := start(t.Context())
	Need(t, err)
	t.Cleanup(server.Stop)
	return server
}

// Replicated starts a PostgreSQL server and its synchronous standby, which the test may crash.
func Replicated(t testing.TB) (primary, standby *embedded.Server) {
	t.Helper()
	Slow(t)
	primary = Own(t, embedded.Postgres)
	return primary, Own(t, primary.Standby)
}

// KafkaCluster starts Apache Kafka nodes that the test may crash.
func KafkaCluster(t testing.TB, c embedded.KafkaCluster) []*embedded.Server {
	t.Helper()
	Slow(t)
	nodes, err := embedded.ApacheKafkaCluster(t.Context(), c)
	Need(t, err)
	for _, node := range nodes {
		t.Cleanup(node.Stop)
	}
	return nodes
}

// EachBroker runs test on every backend, in parallel.
func EachBroker(t *testing.T, test func(t *testing.T, brokerURL string)) {
	t.Parallel()
	for _, name := range []string{"kafka", "apache-kafka", "rabbitmq", "sql"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, URL(t, name))
		})
	}
}

// Database gives the test a schema of its own, with the given tables. With TEST_PGBOUNCER set, it is behind PgBouncer.
func Database(t testing.TB, schemas ...postgres.Schema) (url string, db *sql.DB) {
	t.Helper()
	return database(t, func(direct string) string { return pooledIfAsked(t, direct) }, schemas)
}

// DirectDatabase is [Database] for a test that needs sessions of its own, or brings its own pooler.
func DirectDatabase(t testing.TB, schemas ...postgres.Schema) (url string, db *sql.DB) {
	t.Helper()
	return database(t, func(direct string) string { return direct }, schemas)
}

func database(t testing.TB, reach func(direct string) string, schemas []postgres.Schema) (url string, db *sql.DB) {
	t.Helper()
	url, drop, err := embedded.NewSchema(t.Context(), URL(t, "postgres"), "test")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, drop()) })
	url = reach(url)
	require.NoError(t, Migrate(t.Context(), url, false, schemas...))
	db = Open(t, url)
	Distribute(t, db)
	return url, db
}

// Open returns a pool that is closed with the test.
func Open(t testing.TB, url string) *sql.DB {
	t.Helper()
	db, err := drivers.Open(url, drivers.Options{Size: 24, Timeout: 30 * time.Second})
	require.NoError(t, err)
	t.Cleanup(func() { db.Close() })
	return db
}

// Name returns a name that no other test uses.
func Name() string { return "t" + strings.ToLower(rand.Text()[:10]) }

// Exec runs a statement that must succeed.
func Exec(t testing.TB, db postgres.Querier, statement string, args ...any) {
	t.Helper()
	_, err := db.ExecContext(t.Context(), statement, args...)
	require.NoError(t, err)
}

// Value returns a query's one value.
func Value[T any](t testing.TB, db postgres.Querier, query string, args ...any) (value T) {
	t.Helper()
	require.NoError(t, postgres.QueryRow(t.Context(), db, query, args...).Scan(&value))
	return value
}

// Await waits until check returns nil, and otherwise fails with its last error.
func Await(t testing.TB, check func() error) {
	t.Helper()
	start := time.Now()
	for err := check(); err != nil; err = check() {
		waited := time.Since(start)
		if waited > Patience {
			t.Fatal("gave up waiting: ", err)
		}
		// A long wait checks less often, which leaves the cores to the work that it waits for.
		time.Sleep(min(20*time.Millisecond+waited/10, 200*time.Millisecond))
	}
}

// AwaitValue waits until a query returns want.
func AwaitValue[T comparable](t testing.TB, db postgres.Querier, want T, query string, args ...any) {
	t.Helper()
	Await(t, func() error {
		var got T
		if err := postgres.QueryRow(t.Context(), db, query, args...).Scan(&got); err != nil || got == want {
			return err
		}
		return fmt.Errorf("%s: got %v, want %v", query, got, want)
	})
}

// Receive waits for a value from c.
func Receive[T any](t testing.TB, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(Patience):
		t.Fatal("gave up waiting on a channel")
	}
	return value
}
