// Package interop tests the formats against other people's own producers and consumers.
// It is a module of its own, so that the service does not depend on them.
package interop

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/process"
	"example.com/millrace/internal/testenv"
)

// events is how many each producer sends, twice.
const events = 1000

// Counter is the event. It has the name and the field of a Protobuf message that is at hand.
type Counter struct {
	Value float64 `json:"value"`
}

func (e Counter) Validate() error {
	if e.Value <= 0 {
		return errors.New(`"value" is missing`)
	}
	return nil
}

// relay is a running service that stores each event of the topic in, and emits it to the topic out.
type relay struct {
	*process.Process
	t       *testing.T
	db      *sql.DB
	in, out string // as the broker names them
}

func start(t *testing.T, settings process.Settings) relay {
	store := func(ctx context.Context, tx *handlers.Tx, e Counter) error {
		_, err := tx.ExecContext(ctx, `INSERT INTO counted VALUES ($1)`, e.Value)
		return errors.Join(err, tx.Emit("out", fmt.Sprint(e.Value), e))
	}
	return startWith(t, handlers.Plain("store", "in", store), settings)
}

func startWith(t *testing.T, consumer handlers.Consumer, settings process.Settings) relay {
	name := testenv.Name()
	r := relay{t: t, in: name + ".in", out: name + ".out"}
	settings.DatabaseURL, r.db = testenv.Database(t)
	settings.ServiceName = name
	settings.TopicPrefix = name + "."
	settings.HTTPAddr, settings.AdminAddr = "127.0.0.1:0", "127.0.0.1:0"
	settings.Retention = time.Hour
	settings.HandlerTimeout = time.Minute
	settings.DrainTimeout = 20 * time.Second
	settings.MaxAttempts = 1
	settings.DatabasePool = 12
	testenv.Exec(t, r.db, `CREATE TABLE counted (value float8)`)

	module := handlers.Module{Name: "counters", Consumers: []handlers.Consumer{consumer}}
	var err error
	log := slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelError}))
	r.Process, err = process.New(settings, []handlers.Module{module}, log)
	require.NoError(t, err)
	require.NoError(t, r.Brokers[0].Declare(t.Context(), "out", ""))

	ready := make(chan struct{})
	done := make(chan error, 1)
	go func() { done <- r.Run(t.Context(), func() { close(ready) }) }()
	t.Cleanup(func() {
		assert.NoError(t, <-done)
		r.Close()
	})
	testenv.Receive(t, ready)
	return r
}

// awaitEachOnce waits until every copy has been dealt with.
func (r relay) awaitEachOnce() {
	r.t.Helper()
	testenv.AwaitValue(r.t, r.db, true, `SELECT coalesce(sum(count), 0) >= $1 FROM millrace_consumer_activity
		WHERE outcome IN ('applied', 'duplicate', 'ignored', 'parked')`, 2*events)
	assert.Empty(r.t, testenv.Value[string](r.t, r.db, `SELECT coalesce(min(reason), '') FROM millrace_dead_letters`))
	assert.Equal(r.t, fmt.Sprint(events, " rows, ", events, " values"),
		testenv.Value[string](r.t, r.db, `SELECT count(*) || ' rows, ' || count(DISTINCT value) || ' values' FROM counted`))
}

// awaitValues waits until a consumer has read every event that the service emitted.
func awaitValues(t *testing.T, values <-chan float64) {
	t.Helper()
	seen := map[float64]bool{}
	for len(seen) < events {
		value := testenv.Receive(t, values)
		require.True(t, 1 <= value && value <= events, "the consumer read %v", value)
		seen[value] = true
	}
}

func kafkaHosts(url string) []string { return strings.Split(strings.TrimPrefix(url, "kafka://"), ",") }
