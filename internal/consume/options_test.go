package consume_test

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/testenv"
)

func TestTheZeroRuntimeWorks(t *testing.T) {
	b := newBench(t)
	b.Runtime = &consume.Runtime{DB: b.DB}
	b.deliver(b.plain(note), noted("1", "a"))
	assert.Equal(t, "a", b.notes())
}

func TestTheOwnersMiddlewareWrapsEachTryAndEachReplay(t *testing.T) {
	b := newBench(t)
	var calls []string
	named := func(name string) message.HandlerMiddleware {
		return func(next message.HandlerFunc) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				calls = append(calls, name)
				return next(msg)
			}
		}
	}
	b.Middleware = []message.HandlerMiddleware{named("all"), middleware.Timeout(time.Minute)}
	failing := true
	p := b.start(handlers.Plain("notes.add", "notes", func(ctx context.Context, tx *handlers.Tx, e Noted) error {
		if failing {
			return errors.New("a bug")
		}
		return note(ctx, tx, e)
	}).With(handlers.Options{MaxAttempts: 2, Middleware: []message.HandlerMiddleware{named("one")}}))

	b.deliver(p, noted("1", "a"))
	letter, msg := b.onlyLetter()
	assert.Equal(t, "a bug", letter.Reason)
	failing = false
	outcome, err := b.replay(p, msg, false)
	require.NoError(t, err)
	assert.Equal(t, scheduler.Applied, outcome)
	assert.Equal(t, []string{"all", "one", "all", "one", "all", "one"}, calls)
}

func TestAMiddlewareThatEndsItsGoroutineParksTheMessage(t *testing.T) {
	b := newBench(t)
	b.Middleware = []message.HandlerMiddleware{func(message.HandlerFunc) message.HandlerFunc {
		return func(*message.Message) ([]*message.Message, error) { runtime.Goexit(); return nil, nil }
	}}
	b.deliver(b.plain(note), noted("1", "a"))
	b.onlyLetter()
}

func TestAConsumersOwnTimeoutReachesTheServer(t *testing.T) {
	b := newBench(t)
	var limit string
	b.deliver(b.start(handlers.Plain("notes.add", "notes", func(ctx context.Context, tx *handlers.Tx, _ Noted) error {
		return tx.QueryRowContext(ctx, `SHOW statement_timeout`).Scan(&limit)
	}).With(handlers.Options{Timeout: 10 * time.Minute})), noted("1", "a"))
	assert.Equal(t, "605s", limit)
}

func TestAConsumersConcurrencyIsReachedAndKept(t *testing.T) {
	const concurrency = 30 // This is more than the pool, since a call holds no connection.
	b := newBench(t)
	var started atomic.Int64
	release := make(chan struct{})
	p := b.start(handlers.External("notes.send", "notes", func(context.Context, string, Noted) error {
		started.Add(1)
		<-release
		return nil
	}).With(handlers.Options{Concurrency: concurrency, Unordered: true}))
	var all sync.WaitGroup
	for n := range 2 * concurrency {
		all.Go(func() { b.deliver(p, noted(fmt.Sprint(n), "a")) })
	}
	testenv.Await(t, func() error {
		if n := started.Load(); n != concurrency {
			return fmt.Errorf("%d calls are running", n)
		}
		return nil
	})
	close(release)
	all.Wait()
}

func TestABatchHasAtMostBatchSizeEvents(t *testing.T) {
	b := newBench(t)
	var largest int
	msgs, _ := keylessNotes(50)
	require.NoError(t, b.start(handlers.Batch("notes.add", "notes", func(_ context.Context, _ *handlers.BatchTx, events []Noted) error {
		largest = max(largest, len(events))
		return nil
	}).With(handlers.Options{BatchSize: 7})).Run(t.Context(), msgs...))
	assert.Equal(t, 7, largest)
}

func TestAMiddlewareSeesNoErrorOfANeighbourInABatch(t *testing.T) {
	b := newBench(t)
	var failed sync.Map
	b.Middleware = []message.HandlerMiddleware{func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			_, err := next(msg)
			if err != nil {
				failed.Store(handlers.MetaOf(msg.Context()).ID, true)
			}
			return nil, err
		}
	}}
	msgs, texts := keylessNotes(40)
	require.NoError(t, b.start(handlers.Batch("notes.add", "notes", func(_ context.Context, _ *handlers.BatchTx, events []Noted) error {
		if slices.Contains(events, Noted{texts[20]}) {
			return errors.New("a bug")
		}
		return nil
	}).With(handlers.Options{Unordered: true})).Run(t.Context(), msgs...))
	for id := range failed.Range {
		assert.Equal(t, texts[20], id)
	}
	letter, _ := b.onlyLetter()
	assert.Equal(t, []any{texts[20], b.MaxAttempts}, []any{letter.MessageID, letter.Attempts})
}

func TestAHandlerCannotCommitByAStatement(t *testing.T) {
	b := newBench(t)
	b.deliver(b.plain(func(ctx context.Context, tx *handlers.Tx, e Noted) error {
		require.NoError(t, note(ctx, tx, e))
		_, err := tx.ExecContext(ctx, ` commit;`)
		return err
	}), noted("1", "a"))
	letter, _ := b.onlyLetter()
	assert.Contains(t, letter.Reason, "may not end the transaction")
	assert.Empty(t, b.notes())
}

type (
	Placed   struct{ Noted }
	Amended  struct{ Placed }
	Reopened struct{ Placed }
)

func (Placed) EventType() string   { return "placed" }
func (Reopened) EventType() string { return "reopened" }

func TestAnEmbeddedEventDoesNotLendItsWireName(t *testing.T) {
	assert.Equal(t, "placed", emit.WireName(reflect.TypeFor[*Placed]()))
	assert.Equal(t, "Amended", emit.WireName(reflect.TypeFor[Amended]()))
	assert.Equal(t, "reopened", emit.WireName(reflect.TypeFor[Reopened]()))
}
