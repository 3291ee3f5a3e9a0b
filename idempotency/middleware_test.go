package idempotency_test

import (
	"context"
	"database/sql"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

// bench is a schema with a table that has no defence of its own against duplicates.
type bench struct {
	idempotency.Config
	t   *testing.T
	url string
}

func newBench(t *testing.T) *bench {
	t.Parallel()
	url, db := testenv.Database(t, postgres.Schema{Name: "idempotency", Files: idempotency.Migrations})
	testenv.Exec(t, db, `CREATE TABLE effects (id bytea); CREATE TABLE emitted (id text)`)
	config := idempotency.Config{DB: db, Consumer: "test"}
	if !testenv.HasCitus(t, db) { // So one marker has its own statement here, and the general one on Citus and in a batch.
		config.Sharded = func() bool { return false }
	}
	return &bench{config, t, url}
}

func record(msg *message.Message) ([]*message.Message, error) {
	_, err := idempotency.Tx(msg.Context()).ExecContext(msg.Context(), `INSERT INTO effects VALUES ($1)`, []byte(msg.UUID))
	return nil, err
}

func storeEmitted(ctx context.Context, tx *sql.Tx, msgs ...*message.Message) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO emitted VALUES ($1)`, msgs[0].UUID)
	return err
}

func (b *bench) deliver(id string, handler message.HandlerFunc) error {
	returned, err := idempotency.Middleware(b.Config)(handler)(message.NewMessage(id, nil))
	assert.Empty(b.t, returned, "the router would publish these outside the transaction")
	return err
}

func (b *bench) deliverAs(m idempotency.Marker) error {
	b.Marker = func(*message.Message) idempotency.Marker { return m }
	return b.deliver(m.ID, record)
}

func (b *bench) rows(table string) int {
	return testenv.Value[int](b.t, b.DB, `SELECT count(*) FROM `+table)
}

func TestADuplicateIsSkipped(t *testing.T) {
	b := newBench(t)
	for _, id := range []string{"a", "a", "b", "a"} {
		require.NoError(t, b.deliver(id, record))
	}
	assert.Equal(t, 2, b.rows("effects"))
}

func TestRacingCopiesHaveOneWinner(t *testing.T) {
	b := newBench(t)
	var entered atomic.Int64
	var copies sync.WaitGroup
	release := make(chan struct{})
	for range 20 {
		copies.Go(func() {
			assert.NoError(t, b.deliver("a", func(msg *message.Message) ([]*message.Message, error) {
				entered.Add(1)
				<-release
				return record(msg)
			}))
		})
	}
	testenv.Await(t, func() error {
		blocked := testenv.Value[int64](t, b.DB, `
			SELECT count(DISTINCT pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
			WHERE relation = 'processed_messages'::regclass AND state = 'active' AND wait_event_type IN ('Lock', 'Client')`)
		if blocked+entered.Load() < 20 {
			return errors.New("not every copy is in the handler or waiting for the marker")
		}
		return nil
	})
	close(release)
	copies.Wait()
	assert.Equal(t, 1, b.rows("effects"))
}

func TestAFailedAttemptLeavesNothing(t *testing.T) {
	b := newBench(t)
	failure := errors.New("failure")
	require.ErrorIs(t, b.deliver("a", func(msg *message.Message) ([]*message.Message, error) {
		_, err := record(msg)
		return nil, errors.Join(err, failure)
	}), failure)
	assert.Panics(t, func() { _ = b.deliver("a", func(*message.Message) ([]*message.Message, error) { panic("failure") }) })
	assert.Zero(t, b.rows("processed_messages")+b.rows("effects"))

	require.NoError(t, b.deliver("a", record))
	assert.Equal(t, 1, b.rows("effects"))
}

func TestASwallowedSQLErrorIsNoSuccess(t *testing.T) {
	b := newBench(t)
	require.Error(t, b.deliver("a", func(msg *message.Message) ([]*message.Message, error) {
		_, _ = idempotency.Tx(msg.Context()).ExecContext(msg.Context(), `SELECT 1/0`)
		return nil, nil
	}))
}

func TestTwoConsumersBothApplyOneID(t *testing.T) {
	b := newBench(t)
	for _, b.Consumer = range []string{"first", "second", "first"} {
		require.NoError(t, b.deliver("a", record))
	}
	assert.Equal(t, 2, b.rows("effects"))
}

func TestReturnedMessagesCommitWithTheMarker(t *testing.T) {
	b := newBench(t)
	emit := func(msg *message.Message) ([]*message.Message, error) {
		_, err := record(msg)
		return []*message.Message{message.NewMessage("out", nil)}, err
	}
	require.ErrorContains(t, b.deliver("a", emit), "Config.Emit")
	b.Emit = func(context.Context, *sql.Tx, ...*message.Message) error { return errors.New("full") }
	require.ErrorContains(t, b.deliver("a", emit), "full")
	assert.Zero(t, b.rows("effects"))

	b.Emit = storeEmitted
	require.NoError(t, errors.Join(b.deliver("a", emit), b.deliver("a", emit)))
	assert.Equal(t, []int{1, 1}, []int{b.rows("effects"), b.rows("emitted")})
}

func TestALostReplyToCommitHasOneEffect(t *testing.T) {
	b := newBench(t)
	proxy, err := embedded.NewProxy(b.url)
	require.NoError(t, err)
	defer proxy.Close()
	b.DB = testenv.Open(t, proxy.URL)
	require.NoError(t, b.DB.PingContext(t.Context())) // Behind a pooler, connecting has a COMMIT of its own.

	proxy.LoseReplyTo("COMMIT\x00") // and not BEGIN's READ COMMITTED
	err = b.deliver("a", record)
	require.True(t, postgres.IsTransient(err), "got %v", err)
	require.Equal(t, 1, b.rows("effects"), "the commit went through")
	require.NoError(t, b.deliver("a", record))
	assert.Equal(t, 1, b.rows("effects"))
}

func TestAnyIDIsKeptApartFromEveryOther(t *testing.T) {
	b := newBench(t)
	long := strings.Repeat("x", 1<<20)
	ids := []string{"a", "A", "a ", "a\x00", "a\x00b", "\xff", "\xfe", "é", "e\u0301", `'); --`, `{"a",NULL}`, long + "1", long + "2", idempotency.StoredID("\xff")}
	for _, id := range append(ids, ids...) {
		require.NoError(t, b.deliver(id, record))
	}
	assert.Equal(t, len(ids), b.rows("effects"))
	require.ErrorIs(t, b.deliver("", record), idempotency.ErrNoID)
}

func TestOtherContentUnderOneIDIsAConflict(t *testing.T) {
	b := newBench(t)
	require.NoError(t, b.deliverAs(idempotency.Marker{ID: "a", Fingerprint: 1}))
	require.NoError(t, b.deliverAs(idempotency.Marker{ID: "a", Fingerprint: 1}))
	require.NoError(t, b.deliverAs(idempotency.Marker{ID: "a"}))
	require.ErrorIs(t, b.deliverAs(idempotency.Marker{ID: "a", Fingerprint: 2}), idempotency.ErrConflict)
	assert.Equal(t, 1, b.rows("effects"))
}

func TestAnExternalCallIsMarkedAfterItSucceeds(t *testing.T) {
	b := newBench(t)
	calls := 0
	handle := idempotency.External(b.Config)(func(msg *message.Message) ([]*message.Message, error) {
		assert.Nil(t, idempotency.Tx(msg.Context()))
		assert.Zero(t, b.DB.Stats().InUse, "a transaction is open during the call")
		if calls++; calls == 1 {
			return nil, errors.New("the provider is down")
		}
		return nil, nil
	})
	for i := range 3 {
		_, err := handle(message.NewMessage("a", nil))
		assert.Equal(t, i == 0, err != nil)
	}
	assert.Equal(t, 2, calls)
}
