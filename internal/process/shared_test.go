package process_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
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

func counted(key string, n int) *message.Message {
	msg := message.NewMessage(fmt.Sprint(key, "/", n), fmt.Appendf(nil, `{"type":"Counted","key":%q,"n":%d}`, key, n))
	msg.Metadata[event.Key] = key
	return msg
}

func (f *fleet) sendOneKey(events int) {
	var msgs []*message.Message
	for n := range events {
		msgs = append(msgs, counted("hot", n))
	}
	f.sent += events
	require.NoError(f.t, f.broker.Publish("in", msgs...))
}

func (f *fleet) transactions() int {
	return testenv.Value[int](f.t, f.db, `SELECT count(DISTINCT xmin::text) FROM log WHERE consumer = 'first'`)
}

func TestOneKeyFillsASharedTransactionInOrder(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		f := newFleet(t, url)
		f.options.SharedTx = true
		f.before = func(ctx context.Context, _ *handlers.Tx, e Counted) error {
			assert.Equal(t, fmt.Sprint("hot/", e.N), handlers.MetaOf(ctx).ID)
			return nil
		}
		f.sendOneKey(500)
		f.start()
		f.awaitOnceInOrder()
		assert.Less(t, f.transactions(), 250)
		testenv.AwaitValue(t, f.db, 500, `
			SELECT coalesce(sum(count), 0) FROM millrace_consumer_activity WHERE consumer = 'first' AND outcome = 'applied'`)
	})
}

// Each event locks two rows in an order of its own, so transactions deadlock. Some also fail, panic or ask to wait.
func TestSharedTransactionsApplyAnyMixOnceInOrder(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		f := newFleet(t, url)
		f.settings.MaxAttempts = 5
		f.options.SharedTx = true
		testenv.Exec(t, f.db, `CREATE TABLE contested AS SELECT generate_series(0, 39) AS id`)
		var asked sync.Map
		f.before = func(ctx context.Context, tx *handlers.Tx, e Counted) error {
			fate := rand.New(rand.NewPCG(uint64(e.Key[0]), uint64(e.N)))
			for range 2 {
				if _, err := tx.ExecContext(ctx, `SELECT FROM contested WHERE id = $1 FOR UPDATE`, fate.IntN(400)); err != nil {
					return err
				}
			}
			first := handlers.MetaOf(ctx).Attempt == 1
			switch n := fate.IntN(200); {
			case n < 4 && first:
				return errors.New("a failure")
			case n == 4 && first:
				panic("a bug")
			case n == 5:
				until, _ := asked.LoadOrStore(e, time.Now().Add(time.Second))
				if time.Now().Before(until.(time.Time)) {
					return handlers.RetryAfter(1100*time.Millisecond, nil)
				}
			}
			return nil
		}

		random := rand.New(rand.NewPCG(13, 0))
		next := map[string]int{}
		var msgs []*message.Message
		for ; f.sent < 900; f.sent++ {
			key := string(rune('a' + random.IntN(1+random.IntN(12))))
			msgs = append(msgs, counted(key, next[key]))
			next[key]++
			if random.IntN(5) == 0 {
				msgs = append(msgs, msgs[random.IntN(len(msgs))].Copy())
			}
		}
		require.NoError(t, f.broker.Publish("in", msgs...))
		r := f.start()
		f.awaitProgress(200)
		r.stop()
		f.start()
		f.awaitOnceInOrder()
		assert.Less(t, f.transactions(), f.sent)
	})
}

func TestAFollowerThatCannotBeReadIsParkedInItsTurn(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.options = handlers.Options{SharedTx: true, HoldKey: true, Ignore: []string{"Other"}}
	unhandled, invalid := counted("hot", 98), counted("hot", 99)
	unhandled.Payload = []byte(`{"type":"Other"}`)
	invalid.Payload = []byte(`{"type":"Counted"}`)
	require.NoError(t, f.broker.Publish("in",
		counted("hot", 0), counted("hot", 1), unhandled, counted("hot", 2), invalid, counted("hot", 3)))
	r := f.start()
	r.awaitStatus(t, func(c consumerStatus) bool { return c.Ignored == 1 && c.Waiting == 1 && isDrained(c) })
	assert.Equal(t, "0 1 2", testenv.Value[string](t, f.db, `
		SELECT string_agg(n::text, ' ' ORDER BY id) FROM log WHERE consumer = 'first'`))
}

func TestMiddlewareSeesEveryMessageOfASharingConsumer(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	type idKey struct{}
	f.options = handlers.Options{SharedTx: true, Middleware: []message.HandlerMiddleware{
		func(next message.HandlerFunc) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				msg.SetContext(context.WithValue(msg.Context(), idKey{}, msg.UUID))
				return next(msg)
			}
		},
	}}
	f.before = func(ctx context.Context, _ *handlers.Tx, _ Counted) error {
		assert.Equal(t, handlers.MetaOf(ctx).ID, ctx.Value(idKey{}))
		return nil
	}
	f.send(500)
	f.start()
	f.awaitOnceInOrder()
	assert.Less(t, f.transactions(), 500)
}

func TestASlowHandlerLeavesItsSharedTransaction(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.settings.HandlerTimeout = time.Hour
	f.options.SharedTx = true
	release := make(chan struct{})
	f.before = func(ctx context.Context, _ *handlers.Tx, e Counted) error {
		if e.Key == "7" && e.N == 0 {
			select {
			case <-release:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		return nil
	}
	f.send(200)
	f.start()
	f.awaitProgress(196)
	close(release)
	f.awaitOnceInOrder()
}

func TestOnlyABatchHandlerThatOptsInSeesAKeyTwice(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	for _, optsIn := range []bool{false, true} {
		f := newFleet(t, "sql://")
		var seen, batches atomic.Int64
		f.extra.Consumers = []handlers.Consumer{
			handlers.Batch("batch", "in", func(_ context.Context, _ *handlers.BatchTx, events []Counted) error {
				batches.Add(1)
				for _, e := range events {
					assert.EqualValues(t, seen.Add(1)-1, e.N)
				}
				return nil
			}).With(handlers.Options{SharedTx: optsIn}),
		}
		f.sendOneKey(50)
		f.start()
		testenv.AwaitValue(t, f.db, 50, `SELECT count(*) FROM processed_messages WHERE consumer = 'batch'`)
		assert.Equal(t, optsIn, batches.Load() < 50)
	}
}
