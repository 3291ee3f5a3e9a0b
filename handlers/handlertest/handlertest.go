// Package handlertest runs handlers and routes in tests: by the path that they take in a service,
// in a migrated schema of the test's own, and with no broker.
package handlertest

import (
	"context"
	"database/sql"
	"log/slog"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"example.com/millrace/app/citus"
	"example.com/millrace/app/pgxdb"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/settings"
	"example.com/millrace/internal/testenv"
	_ "example.com/millrace/pubsub/all" // A module can name any format.
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format"
)

// Kit is one test's service.
type Kit struct {
	DB *sql.DB

	t          testing.TB
	modules    []handlers.Module
	consumers  []handlers.Consumer
	formats    map[string]event.Format
	middleware []message.HandlerMiddleware
	elapsed    time.Duration // what Advance has added to the clock
	trial      *trial        // is set while CheckProcess runs

	mu   sync.Mutex
	sent map[Emitted][]*message.Message // all that has been returned to the test
}

// New migrates a schema for the modules, and drops it when the test ends. It uses TEST_DATABASE_URL,
// or else starts PostgreSQL, which with TEST_CITUS set is a cluster. On Citus it spreads the tables.
// A module with settings gets them from the environment and their defaults.
func New(t testing.TB, owned ...handlers.Module) *Kit {
	t.Helper()
	kit, _ := newKit(t, owned)
	return kit
}

// NewOnPgx is [New] with a pool on pgx, for handlers that use pgxdb.Tx.
func NewOnPgx(t testing.TB, owned ...handlers.Module) *Kit {
	t.Helper()
	kit, url := newKit(t, owned)
	db, err := pgxdb.Open(url, pgxdb.Options{Timeout: 30 * time.Second})
	require.NoError(t, err)
	t.Cleanup(func() { db.Close() })
	kit.DB = db
	return kit
}

func newKit(t testing.TB, owned []handlers.Module) (_ *Kit, url string) {
	t.Helper()
	owned, err := settings.FromEnvironment(owned)
	require.NoError(t, err)
	consumers, err := modules.Consumers(owned...)
	require.NoError(t, err)
	names, own, err := modules.Formats(owned...)
	require.NoError(t, err)
	formats, err := format.ForTopics(names, own, format.Settings{SchemaRegistryURL: os.Getenv("SCHEMA_REGISTRY_URL")})
	require.NoError(t, err)
	for topic, f := range formats {
		formats[topic] = orTyped(f)
	}
	url, db := testenv.Database(t, modules.Schemas(owned...)...)
	testenv.Distribute(t, db, owned...)
	return &Kit{DB: db, t: t, modules: owned, consumers: consumers, formats: formats, sent: map[Emitted][]*message.Message{}}, url
}

// withHooks returns the pool as app.Run would use it.
func (k *Kit) withHooks() *postgres.DB { return postgres.New(k.DB, modules.TxHooks(citus.Module())...) }

// Use adds middleware to every consumer, as app.Config does.
func (k *Kit) Use(middleware ...message.HandlerMiddleware) {
	k.middleware = append(k.middleware, middleware...)
}

// Int returns a query's one number.
func (k *Kit) Int(query string, args ...any) int64 {
	k.t.Helper()
	return testenv.Value[int64](k.t, k.DB, query, args...)
}

// Text returns a query's one string.
func (k *Kit) Text(query string, args ...any) string {
	k.t.Helper()
	return testenv.Value[string](k.t, k.DB, query, args...)
}

// Deliver gives the events to a consumer as a broker would, each under a new event id. Those with one ordering key run
// in order, and so do those with none. It returns what they emitted. It fails the test if one is parked or ignored.
func (k *Kit) Deliver(consumer string, events ...handlers.Event) []Emitted {
	k.t.Helper()
	msgs := make([]*message.Message, len(events))
	for i, e := range events {
		msgs[i] = k.message(e)
	}
	k.handled(consumer, msgs...)
	return k.takeEmitted()
}

// Parks fails the test unless the consumer parks e, and returns the cause.
func (k *Kit) Parks(consumer string, e handlers.Event) string {
	k.t.Helper()
	causes := k.run(consumer, k.message(e)).parked
	require.Len(k.t, causes, 1, "the event was not parked")
	return causes[0]
}

// Ignores fails the test unless the consumer acks e without running a handler for its type.
func (k *Kit) Ignores(consumer string, e handlers.Event) {
	k.t.Helper()
	r := k.run(consumer, k.message(e))
	require.EqualValues(k.t, 1, r.ignored.Load(), "the event was not ignored. Parked: %q", r.parked)
}

// maxFlow ends a flow in which consumers feed each other for ever.
const maxFlow = 1000

// Publish gives e to every consumer of a topic, then what they emit to every consumer of
// those topics, and so on. It returns all that was emitted, in order. It fails the test
// if an event is parked, or if no consumer handles e.
func (k *Kit) Publish(topic string, e handlers.Event) []Emitted {
	k.t.Helper()
	first := k.message(e)
	first.Metadata[event.Topic] = topic
	return k.flow([]*message.Message{first}, true)
}

// Follow is [Kit.Publish] for events that the kit has returned, such as those of a request.
func (k *Kit) Follow(emitted ...Emitted) []Emitted {
	k.t.Helper()
	return k.flow(k.messagesOf(emitted), false)
}

// flow returns what the messages cause to be emitted. mustHandle is for the first of them.
func (k *Kit) flow(queue []*message.Message, mustHandle bool) (all []Emitted) {
	k.t.Helper()
	limit := len(queue) + maxFlow
	for i := 0; i < len(queue); i++ {
		require.Less(k.t, i, limit, "the consumers keep emitting to each other")
		handled := false
		for _, c := range k.consumers {
			if c.Topic == queue[i].Metadata[event.Topic] {
				r := k.run(c.Name, queue[i])
				require.Empty(k.t, r.parked, "%s parked an event", c.Name)
				handled = handled || r.ignored.Load() == 0
			}
		}
		require.True(k.t, handled || i > 0 || !mustHandle,
			"no consumer of %s handles this event's type", queue[i].Metadata[event.Topic])
		emitted := k.takeOutbox()
		queue = append(queue, emitted...)
		all = append(all, k.describe(emitted)...)
	}
	return all
}

// result is what became of the messages of one run.
type result struct {
	applied                  atomic.Int64 // or in another way given their markers
	givenUp, ignored, stored atomic.Int64
	parked                   []string // the causes
}

// handled is run for messages that must each be applied, or be a duplicate.
func (k *Kit) handled(consumer string, msgs ...*message.Message) *result {
	k.t.Helper()
	return k.mustBeHandled(consumer, k.run(consumer, msgs...))
}

func (k *Kit) mustBeHandled(consumer string, r *result) *result {
	k.t.Helper()
	require.Empty(k.t, r.parked, "parked")
	require.False(k.t, r.stored.Load() > 0 && k.trial == nil, "the event was stored to wait. If that is meant, use Waits.")
	require.Zero(k.t, r.ignored.Load(), "the handler never ran: %s does not take this event's type, "+
		"or a middleware stopped it. If that is meant, use Ignores.", consumer)
	return r
}

// run delivers msgs, and waits until each is acked.
func (k *Kit) run(consumer string, msgs ...*message.Message) *result {
	k.t.Helper()
	return k.runOn(k.runtime(), consumer, 1, msgs...)
}

// runOn gives msgs to each of several replicas at the same moment.
func (k *Kit) runOn(rt *consume.Runtime, consumer string, replicas int, msgs ...*message.Message) *result {
	k.t.Helper()
	r := &result{}
	rt.Observe = func(report consume.Report) {
		switch report.Outcome {
		case scheduler.Applied, scheduler.Skipped:
			r.applied.Add(1)
		case scheduler.GivenUp:
			r.applied.Add(1)
			r.givenUp.Add(1)
		case scheduler.Ignored:
			r.ignored.Add(1)
		case scheduler.Stored:
			r.stored.Add(1)
		}
	}
	spec := k.consumer(consumer)

	ctx, cancel := context.WithTimeout(k.t.Context(), testenv.Patience)
	defer cancel()
	var all errgroup.Group
	for range replicas {
		c := rt.Start(spec)
		defer c.Stop()
		all.Go(func() error { return c.RunFrom(ctx, originOf(msgs), msgs...) })
	}
	require.NoError(k.t, all.Wait(), "the event was neither handled, parked nor stored to wait")

	r.parked = k.takeParked()
	return r
}

func (k *Kit) consumer(name string) handlers.Consumer {
	k.t.Helper()
	i := slices.IndexFunc(k.consumers, func(c handlers.Consumer) bool { return c.Name == name || c.PresentName == name })
	require.GreaterOrEqual(k.t, i, 0, "the modules have no consumer %q", name)
	return k.consumers[i]
}

// takeParked returns the causes of the dead letters, and discards them.
func (k *Kit) takeParked() []string {
	k.t.Helper()
	causes, err := postgres.Select(k.t.Context(), k.DB, func(cause *string) []any { return []any{cause} },
		`DELETE FROM millrace_dead_letters RETURNING reason`)
	require.NoError(k.t, err)
	if len(causes) > 0 { // The keys that they held go on.
		testenv.Exec(k.t, k.DB, `DELETE FROM millrace_waiting_keys WHERE (consumer, key) NOT IN (SELECT consumer, key FROM millrace_waiting_messages)`)
	}
	return slices.DeleteFunc(causes, func(cause string) bool { return cause == errInjected.Error() })
}

// GivenUp returns the causes of all that has been given up so far, the earliest first.
func (k *Kit) GivenUp() []string {
	k.t.Helper()
	causes, err := postgres.Select(k.t.Context(), k.DB, func(cause *string) []any { return []any{cause} },
		`SELECT substr(outcome, length($1) + 1) FROM processed_messages WHERE starts_with(outcome, $1) ORDER BY processed_at`, "given up: ")
	require.NoError(k.t, err)
	return causes
}

// runtime gives a handler one attempt, unless its consumer asks for more.
func (k *Kit) runtime() *consume.Runtime {
	return &consume.Runtime{
		DB:          k.withHooks(),
		Service:     "test",
		Consumers:   k.consumers,
		Emits:       modules.Emits(k.modules...),
		MaxAttempts: 1,
		Formats:     k.formats,
		Middleware:  k.middleware,
		Log:         k.log(),
		Guard:       k.trial.guard(),

		ClockAhead: k.elapsed,
		SkipPauses: true,
		Unpaced:    true,
		Turns:      1, // so that keys run in the order in which they fall due
	}
}

func (k *Kit) log() *slog.Logger { return slog.New(slog.NewTextHandler(k.t.Output(), nil)) }
