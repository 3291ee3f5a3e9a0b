package process_test

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

type (
	Paid    struct{ Counted }
	Shipped struct{ Counted }
)

// twins has a group that gets Paid and Shipped under one message id and with one body.
type twins struct {
	*fleet
	paidFails, shippedFails atomic.Pointer[error]
}

const twinBody = `{"key":"k"}`

func newTwins(t *testing.T) *twins {
	t.Parallel()
	f := &twins{fleet: newFleet(t, "sql://")}
	record := func(ctx context.Context, tx *handlers.Tx, failure *error) error {
		if failure != nil {
			return *failure
		}
		_, err := tx.ExecContext(ctx, `INSERT INTO log (consumer, key) VALUES ('twins', $1)`, handlers.MetaOf(ctx).Type)
		return err
	}
	f.extra.Consumers = []handlers.Consumer{handlers.Group("twins", "twins",
		handlers.On(func(ctx context.Context, tx *handlers.Tx, _ Paid) error { return record(ctx, tx, f.paidFails.Load()) },
			handlers.KeyedBy(func(e Paid) string { return e.Key })),
		handlers.On(func(ctx context.Context, tx *handlers.Tx, _ Shipped) error {
			return record(ctx, tx, f.shippedFails.Load())
		},
			handlers.KeyedBy(func(e Shipped) string { return e.Key })),
	)}
	return f
}

func twin(header, eventType string) *message.Message {
	msg := message.NewMessage("m1", []byte(twinBody))
	msg.Metadata = message.Metadata{header: eventType, event.Key: "k"}
	return msg
}

func (f *twins) send(types ...string) {
	for _, eventType := range types {
		require.NoError(f.t, f.broker.Publish("twins", twin("name", eventType)))
	}
}

// await waits until the group has passed all that was sent, and the tables are as wanted.
func (f *twins) await(want string) {
	f.t.Helper()
	testenv.AwaitValue(f.t, f.db, true, `SELECT bool_and(position = head) FROM millrace_broker_offsets JOIN millrace_broker_topics USING (topic)`)
	testenv.AwaitValue(f.t, f.db, want, `SELECT format('applied: %s; waiting: %s; parked: %s', (SELECT string_agg(key, ' ' ORDER BY id) FROM log),
		(SELECT count(*) FROM millrace_waiting_messages), (SELECT count(*) FROM millrace_dead_letters))`)
}

var errBug = handlers.Permanent(errors.New("a bug"))

func TestTwoTypesUnderOneIDBothWait(t *testing.T) {
	f := newTwins(t)
	f.paidFails.Store(new(handlers.RetryAfter(time.Hour, nil)))
	f.start()
	f.send("Paid", "Shipped", "Paid")
	f.await("applied: ; waiting: 2; parked: 0")

	f.paidFails.Store(nil)
	testenv.Exec(t, f.db, `UPDATE millrace_waiting_keys SET due_at = now()`)
	f.await("applied: Paid Shipped; waiting: 0; parked: 0")
}

func TestTwoTypesUnderOneIDAreParkedAndDiscardedApart(t *testing.T) {
	f := newTwins(t)
	f.paidFails.Store(&errBug)
	f.shippedFails.Store(&errBug)
	r := f.start()
	f.send("Paid", "Shipped")
	f.await("applied: ; waiting: 0; parked: 2")

	f.shippedFails.Store(nil)
	f.send("Shipped")
	f.await("applied: Shipped; waiting: 0; parked: 1")

	discard(t, r.Operator, testenv.Value[int64](t, f.db, `SELECT id FROM millrace_dead_letters`))
	testenv.Exec(t, f.db, `TRUNCATE processed_messages, log`)
	f.paidFails.Store(nil)
	f.send("Paid", "Shipped")
	f.await("applied: Shipped; waiting: 0; parked: 0")
}

func TestMessagesWhoseTypeCannotBeReadAreParkedApart(t *testing.T) {
	f := newTwins(t)
	f.start()
	require.NoError(t, f.broker.Publish("twins", twin("kind", "Paid"), twin("kind", "Shipped"), twin("kind", "Paid")))
	f.await("applied: ; waiting: 0; parked: 2")
}

func TestALetterAndADiscardOfAnUntypedDigestStillCount(t *testing.T) {
	f := newTwins(t)
	digest := sha256.Sum256([]byte("2:m1" + twinBody))
	parkAsReleased := func() {
		testenv.Exec(t, f.db, `
			INSERT INTO millrace_dead_letters (consumer, message_id, digest, headers, body, reason) VALUES ('twins', 'm1', $1, $2, $3, 'a bug')`,
			digest[:], event.PackHeaders(twin("name", "Paid")), []byte(twinBody))
	}
	parkAsReleased()
	f.paidFails.Store(&errBug)
	f.start()
	f.send("Shipped", "Paid")
	f.await("applied: Shipped; waiting: 0; parked: 1")
	assert.Equal(t, 2, testenv.Value[int](t, f.db, `SELECT times FROM millrace_dead_letters`))

	f.paidFails.Store(nil)
	f.send("Paid")
	f.await("applied: Shipped Paid; waiting: 0; parked: 0")

	parkAsReleased()
	discard(t, f.operator(), testenv.Value[int64](t, f.db, `SELECT id FROM millrace_dead_letters`))
	testenv.Exec(t, f.db, `TRUNCATE processed_messages, log`)
	f.send("Paid")
	f.await("applied: ; waiting: 0; parked: 0")
}

func TestACloudEventAndAFlatEventThatItNamesAreTwo(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.start()
	cloudEvent := func(n int) {
		f.sendRaw(fmt.Sprintf(`{"eventId":"x%d","key":"k"}`, n),
			message.Metadata{"ce_id": fmt.Sprint(n), "ce_source": "/a", "ce_type": "Counted"})
	}
	flat := func(n int) { f.sendRaw(fmt.Sprintf(`{"eventId":"x%d","type":"Counted","key":"k"}`, n), nil) }
	for range 2 {
		cloudEvent(1)
		flat(1)
		flat(2)
		cloudEvent(2)
	}
	testenv.AwaitValue(t, f.db, 8, `SELECT coalesce(sum(count), 0) FROM millrace_consumer_activity WHERE consumer = 'first'`)
	assert.Equal(t, 4, testenv.Value[int](t, f.db, `SELECT count(*) FROM log WHERE consumer = 'first'`))
}

// eitherDecision tells its types apart by a field, which only a flat event has in its body.
type eitherDecision struct {
	Type string `json:"type"`
}

func (eitherDecision) Validate() error { return nil }

func TestAStructForSeveralTypesLearnsWhichArrivedInAnyFormat(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	types := make(chan string, 3)
	f.extra.Consumers = []handlers.Consumer{handlers.Plain("decide", "in", func(_ context.Context, _ *handlers.Tx, e eitherDecision) error {
		types <- e.Type
		return nil
	}, handlers.Types[eitherDecision]("Charged", "Declined"))}
	f.start()
	f.sendRaw(`{"specversion":"1.0","id":"1","source":"/a","type":"Declined","data":{}}`, nil)
	f.sendRaw(`{"eventId":"2","type":" declined"}`, nil)
	f.sendRaw(`{"type":"the producer's own"}`, message.Metadata{"ce_id": "3", "ce_source": "/a", "ce_type": "Charged"})
	for _, want := range []string{"Declined", "Declined", "the producer's own"} {
		assert.Equal(t, want, testenv.Receive(t, types))
	}
}
