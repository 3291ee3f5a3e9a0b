package process_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

// outcomes returns how the first consumer's messages have ended, once one has.
func (f *fleet) outcomes() string {
	const ends = `FROM millrace_consumer_activity WHERE count > 0 AND consumer = 'first' AND outcome IN ('applied', 'duplicate', 'ignored', 'parked')`
	testenv.AwaitValue(f.t, f.db, true, `SELECT EXISTS (SELECT `+ends+`)`)
	return testenv.Value[string](f.t, f.db, `SELECT string_agg(count || ' ' || outcome, ', ') `+ends)
}

func TestAnErrorThatAMiddlewareIgnoresIsCountedAsIgnored(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	bug := errors.New("a bug")
	f.fail.Store(&bug)
	f.options.Middleware = []message.HandlerMiddleware{middleware.NewIgnoreErrors([]error{bug}).Middleware}
	f.start()
	f.send(1)
	assert.Equal(t, "1 ignored", f.outcomes())
}

func TestAMiddlewareCannotHideAnOutage(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	var first sync.Once
	f.before = func(context.Context, *handlers.Tx, Counted) (err error) {
		first.Do(func() { err = handlers.Outage(errors.New("away")) })
		return err
	}
	f.options.Middleware = []message.HandlerMiddleware{func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			_, _ = next(msg)
			return nil, nil
		}
	}}
	f.start()
	f.send(1)
	assert.Equal(t, "1 applied", f.outcomes())
	assert.Equal(t, 1, testenv.Value[int](t, f.db, `SELECT count(*) FROM log WHERE consumer = 'first'`))
}

func TestAMiddlewareCannotAckAMessage(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.fail.Store(new(errors.New("a bug")))
	f.options.Middleware = []message.HandlerMiddleware{middleware.InstantAck}
	f.start()
	f.send(1)
	testenv.AwaitValue(t, f.db, 1, `SELECT max(position) FROM millrace_broker_offsets`)
	assert.Equal(t, 1, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_dead_letters`))
}

func TestAMessageThatAMiddlewareRunsTwiceIsCountedAsApplied(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.options = handlers.Options{SharedTx: true, Middleware: []message.HandlerMiddleware{middleware.Duplicator}}
	f.start()
	f.send(1)
	assert.Equal(t, "1 applied", f.outcomes())
}

// The second middleware lets two messages in at a time, so one that waited in it for another would wait for ever.
func TestABusyKeySharesTransactionsThroughMiddlewareAndFailures(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	for name, room := range map[string]int{"unlimited": 1000, "limited": 2} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFleet(t, "sql://")
			var seen sync.Map
			inside := make(chan struct{}, room)
			f.options = handlers.Options{SharedTx: true, Middleware: []message.HandlerMiddleware{
				middleware.Timeout(time.Minute),
				func(next message.HandlerFunc) message.HandlerFunc {
					return func(msg *message.Message) ([]*message.Message, error) {
						inside <- struct{}{}
						defer func() { <-inside }()
						seen.Store(msg.UUID, true)
						return next(msg)
					}
				},
			}}
			f.before = func(ctx context.Context, _ *handlers.Tx, e Counted) error {
				_, passed := seen.Load(handlers.MetaOf(ctx).ID)
				assert.True(t, passed)
				if e.N%200 == 150 && handlers.MetaOf(ctx).Attempt == 1 {
					return errors.New("a failure")
				}
				return nil
			}
			f.sendOneKey(500)
			f.start()
			f.awaitOnceInOrder()
			if room > 2 {
				assert.Less(t, f.transactions(), 250)
			}
		})
	}
}

func TestAKeyThatHasWaitedDrainsInSharedTransactions(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.options.SharedTx = true
	f.fail.Store(new(handlers.RetryAfter(time.Hour, nil)))
	f.sendOneKey(600)
	f.start()
	testenv.AwaitValue(t, f.db, 600, `SELECT count(*) FROM millrace_waiting_messages`)
	f.fail.Store(nil)
	testenv.Exec(t, f.db, `UPDATE millrace_waiting_keys SET due_at = now()`)
	f.awaitOnceInOrder()
	assert.Less(t, f.transactions(), 200)
}
