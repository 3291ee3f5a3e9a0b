// Package handlertest runs handlers in tests: through the real middleware, in a
// migrated schema of the test's own, and with no broker.
package handlertest

import (
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/json"
	"errors"
	"log/slog"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/embedded/testenv"
	"example.com/millrace/handlers"
	"example.com/millrace/postgres"
	"example.com/millrace/pubsub/event"
)

// Kit is one test's service.
type Kit struct {
	DB *sql.DB

	t         testing.TB
	consumers []handlers.Consumer
}

// Emitted is an event that a handler's transaction left in the outbox.
type Emitted struct {
	Topic, Key, Type string
	// JSON holds the event's own fields, without eventId, type and occurredAt.
	JSON string
}

// New migrates a schema for the modules, and drops it when the test ends. It
// uses TEST_DATABASE_URL, or else starts PostgreSQL.
func New(t testing.TB, modules ...handlers.Module) *Kit {
	t.Helper()
	consumers, err := handlers.Consumers(modules...)
	require.NoError(t, err)
	_, db := testenv.Database(t, handlers.Schemas(modules...)...)
	return &Kit{db, t, consumers}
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

// Deliver gives the events to a consumer all at once, each under a new event
// id, and returns what they emitted. It fails the test if one is parked.
func (k *Kit) Deliver(consumer string, events ...handlers.Event) []Emitted {
	k.t.Helper()
	msgs := make([]*message.Message, len(events))
	for i, e := range events {
		msgs[i] = k.message(e)
	}
	require.Empty(k.t, k.run(consumer, nil, msgs...), "parked")
	return k.takeEmitted()
}

// Parks fails the test unless the consumer parks e, and returns the cause.
func (k *Kit) Parks(consumer string, e handlers.Event) string {
	k.t.Helper()
	causes := k.run(consumer, nil, k.message(e))
	require.Len(k.t, causes, 1, "the event was not parked")
	return causes[0]
}

// message does not validate e, so that a test can send a bad one.
func (k *Kit) message(e handlers.Event) *message.Message {
	k.t.Helper()
	fields := map[string]json.RawMessage{"type": []byte(strconv.Quote(reflect.Indirect(reflect.ValueOf(e)).Type().Name()))}
	body, err := json.Marshal(e)
	require.NoError(k.t, err)
	require.NoError(k.t, json.Unmarshal(body, &fields))
	body, err = json.Marshal(fields)
	require.NoError(k.t, err)
	return message.NewMessage(rand.Text(), body)
}

// run handles msgs concurrently, and takes the causes of those that were parked.
func (k *Kit) run(consumer string, fault fault, msgs ...*message.Message) (causes []string) {
	k.t.Helper()
	i := slices.IndexFunc(k.consumers, func(c handlers.Consumer) bool { return c.Name == consumer })
	require.GreaterOrEqual(k.t, i, 0, "the modules have no consumer %q", consumer)
	rt := &handlers.Runtime{
		DB: k.DB, Service: "test", MaxAttempts: 1, Timeout: 30 * time.Second, Concurrency: 8, Guard: fault,
		Log: slog.New(slog.NewTextHandler(k.t.Output(), nil)),
	}
	pipeline := rt.Pipeline(k.consumers[i])
	ctx, cancel := context.WithTimeout(k.t.Context(), testenv.Patience)
	defer cancel()
	errs := make([]error, len(msgs))
	var all sync.WaitGroup
	for i, msg := range msgs {
		msg = msg.Copy()
		msg.SetContext(ctx)
		all.Go(func() { errs[i] = pipeline.Handle(msg) })
	}
	all.Wait()
	require.NoError(k.t, errors.Join(errs...), "the handler kept reporting an outage")

	causes, err := postgres.Select(k.t.Context(), k.DB, func(cause *string) []any { return []any{cause} }, `DELETE FROM dead_letters RETURNING reason`)
	require.NoError(k.t, err)
	return causes
}

func (k *Kit) takeEmitted() (emitted []Emitted) {
	k.t.Helper()
	rows, err := postgres.Select(k.t.Context(), k.DB, func(row *[2]string) []any { return []any{&row[0], &row[1]} },
		`WITH taken AS (DELETE FROM outbox RETURNING *) SELECT headers, payload FROM taken ORDER BY id`)
	require.NoError(k.t, err)
	for _, row := range rows {
		msg := event.Unpack(row[0], []byte(row[1]))
		envelope, err := event.Read(msg)
		require.NoError(k.t, err)
		var fields map[string]json.RawMessage
		require.NoError(k.t, json.Unmarshal(msg.Payload, &fields))
		delete(fields, "eventId")
		delete(fields, "type")
		delete(fields, "occurredAt")
		own, err := json.Marshal(fields)
		require.NoError(k.t, err)
		emitted = append(emitted, Emitted{msg.Metadata[event.Topic], msg.Metadata[event.Key], envelope.Type, string(own)})
	}
	return emitted
}
