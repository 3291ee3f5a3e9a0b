package consume_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

type Noted struct {
	Text string `json:"text"`
}

func (e Noted) Validate() error { return handlers.CheckID("text", e.Text) }

func note(ctx context.Context, tx *handlers.Tx, e Noted) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO notes VALUES ($1)`, e.Text)
	return err
}

func noted(id, text string) string {
	return fmt.Sprintf(`{"eventId":%q,"type":"Noted","text":%q}`, id, text)
}

type bench struct {
	*consume.Runtime
	t   *testing.T
	log bytes.Buffer
}

func newBench(t *testing.T) *bench {
	t.Parallel()
	_, db := testenv.Database(t, modules.Schemas()...)
	testenv.Exec(t, db, `CREATE TABLE notes (text text)`)
	b := &bench{t: t}
	onCitus := testenv.HasCitus(t, db)
	hooks := postgres.Hooks{Sharded: func() bool { return onCitus }}
	b.Runtime = &consume.Runtime{DB: postgres.New(db, hooks), Service: "test", MaxAttempts: 3, Timeout: time.Minute, Concurrency: 4, Log: slog.New(slog.NewJSONHandler(&b.log, nil)), OutagesInProcess: true}
	return b
}

// consumer is one that has been started.
type consumer struct {
	*consume.Consumer
	spec handlers.Consumer
}

func (b *bench) start(spec handlers.Consumer) consumer {
	c := b.Start(spec)
	b.t.Cleanup(c.Stop)
	return consumer{c, spec}
}

func (b *bench) replay(c consumer, msg *message.Message, force bool) (scheduler.Outcome, error) {
	return b.Replay(b.t.Context(), c.spec, msg, consume.Replay{Force: force})
}

func (b *bench) plain(handle func(context.Context, *handlers.Tx, Noted) error) consumer {
	return b.start(handlers.Plain("notes.add", "notes", handle))
}

func (b *bench) deliver(p consumer, bodies ...string) {
	for _, body := range bodies {
		assert.NoError(b.t, p.Run(b.t.Context(), message.NewMessage("", []byte(body))))
	}
}

func (b *bench) notes() string {
	return testenv.Value[string](b.t, b.DB, `SELECT coalesce(string_agg(text, ' ' ORDER BY text), '') FROM notes`)
}

type parked struct {
	MessageID, Reason string
	Attempts, Times   int
	headers           string
	body              []byte
}

func (b *bench) letters() []parked {
	letters, err := postgres.Select(b.t.Context(), b.DB,
		func(l *parked) []any {
			return []any{&l.MessageID, &l.Reason, &l.Attempts, &l.Times, &l.headers, &l.body}
		},
		`SELECT message_id, reason, attempts, times, headers, body FROM millrace_dead_letters ORDER BY id`)
	require.NoError(b.t, err)
	return letters
}

func (b *bench) onlyLetter() (parked, *message.Message) {
	letters := b.letters()
	require.Len(b.t, letters, 1)
	return letters[0], event.Unpack(letters[0].headers, letters[0].body)
}

func TestWhatSpendsAnAttempt(t *testing.T) {
	t.Parallel()
	failure := errors.New("no good")
	for name, c := range map[string]struct {
		fail  func(context.Context, *handlers.Tx) error
		calls int
		cause string // empty if it gets through
	}{
		"an error": {func(context.Context, *handlers.Tx) error { return failure }, 3, "no good"},
		"a panic":  {func(context.Context, *handlers.Tx) error { panic("oops") }, 3, "panic: oops"},
		"an ended goroutine": {func(context.Context, *handlers.Tx) error { runtime.Goexit(); return nil }, 3,
			"the handler ended its goroutine without returning"},
		"a permanent error": {func(context.Context, *handlers.Tx) error { return handlers.Permanent(failure) }, 1, "no good"},
		"an outage":         {func(context.Context, *handlers.Tx) error { return handlers.Outage(failure) }, 5, ""},
		"a deadlock": {func(ctx context.Context, tx *handlers.Tx) error {
			_, err := tx.ExecContext(ctx, `DO $$ BEGIN RAISE deadlock_detected; END $$`)
			return fmt.Errorf("wrapped: %w", err)
		}, 5, ""},
		"a lost connection": {func(ctx context.Context, tx *handlers.Tx) error {
			_, err := tx.ExecContext(ctx, `SELECT pg_terminate_backend(pg_backend_pid())`)
			return err
		}, 5, ""},
	} {
		t.Run(name, func(t *testing.T) {
			b, calls := newBench(t), 0
			b.deliver(b.plain(func(ctx context.Context, tx *handlers.Tx, e Noted) error {
				err := note(ctx, tx, e)
				if calls++; calls < 5 && err == nil {
					return c.fail(ctx, tx)
				}
				return err
			}), noted("1", "a"))
			assert.Equal(t, c.calls, calls)
			if c.cause == "" {
				assert.Empty(t, b.letters())
				assert.Equal(t, "a", b.notes())
				return
			}
			letter, _ := b.onlyLetter()
			assert.Equal(t, []any{c.cause, c.calls, ""}, []any{letter.Reason, letter.Attempts, b.notes()})
		})
	}
}

func TestEachAttemptGetsALiveContext(t *testing.T) {
	testenv.Slow(t)
	b := newBench(t)
	b.Timeout, b.MaxAttempts = time.Second, 2
	calls := 0
	b.deliver(b.plain(func(ctx context.Context, tx *handlers.Tx, e Noted) error {
		assert.NoError(t, ctx.Err())
		if calls++; calls == 1 || e.Text == "stuck" {
			_, err := tx.ExecContext(ctx, `SELECT pg_sleep(600)`)
			return err
		}
		return note(ctx, tx, e)
	}), noted("1", "slow"), noted("2", "stuck"), noted("3", "next"))

	letter, _ := b.onlyLetter()
	assert.Contains(t, letter.Reason, "timed out after 1s")
	assert.Equal(t, []any{"2", 2, "next slow"}, []any{letter.MessageID, letter.Attempts, b.notes()})
}

func TestAHandlerThatIgnoresItsContextIsLeftBehind(t *testing.T) {
	testenv.Slow(t)
	b := newBench(t)
	b.Timeout, b.MaxAttempts = 200*time.Millisecond, 1
	release, late := make(chan struct{}), make(chan error)
	b.deliver(b.plain(func(ctx context.Context, tx *handlers.Tx, e Noted) error {
		<-release
		late <- note(context.WithoutCancel(ctx), tx, e)
		return nil
	}), noted("1", "a"))
	close(release)
	require.Error(t, <-late)
	letter, _ := b.onlyLetter()
	assert.Contains(t, letter.Reason, "ignores its context")
}

func TestAParkedMessageIsKeptExactlyAndOnce(t *testing.T) {
	b := newBench(t)
	p := b.plain(note)
	original := message.NewMessage("id\x00", []byte("private\x00\xff"))
	original.Metadata = message.Metadata{"a\xff": "\x00&=", event.Key: "key"}
	require.NoError(t, errors.Join(p.Run(t.Context(), original), p.Run(t.Context(), original)))

	letter, msg := b.onlyLetter()
	assert.True(t, original.Equals(msg))
	assert.Equal(t, []any{"the body is not UTF-8", 2}, []any{letter.Reason, letter.Times})
	assert.NotContains(t, b.log.String(), "private")
}

func TestAMessageIsNotAckedUntilItIsParked(t *testing.T) {
	b := newBench(t)
	testenv.Exec(t, b.DB, `ALTER TABLE millrace_dead_letters ADD CHECK (false)`)
	ctx, cancel := context.WithCancel(t.Context())
	b.Observe = func(consume.Report) { cancel() }
	require.ErrorIs(t, b.plain(note).Run(ctx, message.NewMessage("1", nil)), context.Canceled)
}

func TestReplayingTwiceAppliesOnce(t *testing.T) {
	b := newBench(t)
	broken := b.plain(func(context.Context, *handlers.Tx, Noted) error { return handlers.Permanent(errors.New("a bug")) })
	b.deliver(broken, noted("1", "a"))
	_, msg := b.onlyLetter()
	_, err := b.replay(broken, msg, false)
	require.ErrorContains(t, err, "a bug")
	b.onlyLetter()

	for _, want := range []scheduler.Outcome{scheduler.Applied, scheduler.Duplicate} {
		outcome, err := b.replay(b.plain(note), msg, false)
		require.NoError(t, err)
		assert.Equal(t, want, outcome)
	}
	assert.Equal(t, "a", b.notes())
	assert.Empty(t, b.letters())
}

func TestARedeliveryThatSucceedsClearsItsDeadLetter(t *testing.T) {
	b := newBench(t)
	mended := b.plain(note)
	b.deliver(mended, noted("1", "a")) // which finds no dead letters
	b.deliver(b.plain(func(context.Context, *handlers.Tx, Noted) error { return handlers.Permanent(errors.New("a bug")) }), noted("2", "b"))
	b.onlyLetter()
	b.deliver(mended, noted("2", "b"))
	assert.Empty(t, b.letters())
}

func TestACopyThatSucceedsRightBehindAParkedMessageClearsItsLetter(t *testing.T) {
	b, calls := newBench(t), 0
	msg := message.NewMessage("", []byte(noted("1", "a")))
	require.NoError(t, b.plain(func(ctx context.Context, tx *handlers.Tx, e Noted) error {
		if calls++; calls == 1 {
			return handlers.Permanent(errors.New("not yet"))
		}
		return note(ctx, tx, e)
	}).Run(t.Context(), msg, msg))
	assert.Equal(t, "a", b.notes())
	assert.Empty(t, b.letters())
}

func TestAMessageBehindTheHorizonNeedsForce(t *testing.T) {
	b := newBench(t)
	const old = `{"eventId":"1","type":"Noted","occurredAt":"2020-01-01T00:00:00Z","text":"a"}`
	b.deliver(b.plain(note), old)
	_, err := idempotency.Prune(t.Context(), b.DB.Pool(), 0)
	require.NoError(t, err)
	b.deliver(b.plain(note), old)
	_, msg := b.onlyLetter()
	_, err = b.replay(b.plain(note), msg, false)
	require.ErrorIs(t, err, idempotency.ErrTooOld)
	assert.Equal(t, "a", b.notes())

	_, err = b.replay(b.plain(note), msg, true)
	require.NoError(t, err)
	b.deliver(b.start(handlers.Plain("newcomer", "notes", note)), old)
	assert.Equal(t, "a a a", b.notes())
}

func TestABadEventCostsItsNeighboursInABatchNothing(t *testing.T) {
	b := newBench(t)
	var largest, retried atomic.Int64
	b.Observe = func(r consume.Report) {
		if r.Outcome == scheduler.Retried {
			retried.Add(1)
		}
	}
	p := b.start(handlers.Batch("notes.add", "notes", func(ctx context.Context, tx *handlers.BatchTx, events []Noted) error {
		largest.Store(max(largest.Load(), int64(len(events))))
		for i, e := range events {
			if e.Text == "50" {
				panic("oops")
			}
			if err := errors.Join(note(ctx, &handlers.Tx{SQL: tx}, e), tx.Emit(i, "echoes", "", e)); err != nil {
				return err
			}
		}
		return nil
	}))
	var all sync.WaitGroup
	for n := range 100 {
		all.Go(func() { b.deliver(p, noted(fmt.Sprint(n), fmt.Sprint(n))) })
	}
	all.Wait()
	letter, _ := b.onlyLetter()
	assert.Equal(t, "50", letter.MessageID)
	assert.Greater(t, largest.Load(), int64(1))
	assert.EqualValues(t, b.MaxAttempts-1, retried.Load())
	assert.Len(t, strings.Fields(b.notes()), 99)
	assert.Equal(t, 99, testenv.Value[int](t, b.DB, `SELECT count(DISTINCT headers) FROM millrace_outbox`))
}

func TestAPanicOutsideTheHandlerIsLoggedAndParked(t *testing.T) {
	b := newBench(t)
	b.Guard = func(handlers.Consumer, message.HandlerMiddleware) message.HandlerMiddleware {
		return func(message.HandlerFunc) message.HandlerFunc {
			return func(*message.Message) ([]*message.Message, error) { panic("oops") }
		}
	}
	require.NotPanics(t, func() { b.deliver(b.plain(note), noted("1", "a")) })
	letter, _ := b.onlyLetter()
	assert.Equal(t, "panic: oops", letter.Reason)
	assert.Contains(t, b.log.String(), "deliver_test.go")
}

func TestSlowBatchesKeepToTheConsumersShare(t *testing.T) {
	testenv.Slow(t)
	b := newBench(t)
	var running, most atomic.Int64
	p := b.start(handlers.Batch("notes.add", "notes", func(ctx context.Context, tx *handlers.BatchTx, _ []Noted) error {
		most.Store(max(most.Load(), running.Add(1)))
		defer running.Add(-1)
		_, err := tx.ExecContext(ctx, `SELECT pg_sleep(1.5)`)
		return err
	}))
	var all sync.WaitGroup
	for n := range 4000 { // This is enough for eight full batches.
		all.Go(func() { b.deliver(p, noted(fmt.Sprint(n), "a")) })
	}
	all.Wait()
	assert.LessOrEqual(t, most.Load(), int64(b.Concurrency))
}

func TestDrainFinishesWhatIsRunningAndStartsNothing(t *testing.T) {
	b := newBench(t)
	entered, release := make(chan struct{}, 2), make(chan struct{})
	p := b.plain(func(ctx context.Context, tx *handlers.Tx, e Noted) error {
		entered <- struct{}{}
		<-release
		return note(ctx, tx, e)
	})
	var running sync.WaitGroup
	running.Go(func() { b.deliver(p, noted("1", "running")) })
	<-entered
	close(release)
	p.Drain(t.Context())
	assert.Equal(t, "running", b.notes())
	running.Wait()

	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	require.Error(t, p.Run(ctx, message.NewMessage("", []byte(noted("2", "late")))))
	assert.Empty(t, entered)
	assert.Empty(t, b.letters())
}

func TestTheLogHoldsNoValueOfAnEventThatFails(t *testing.T) {
	b := newBench(t)
	calls := 0
	b.deliver(b.plain(func(ctx context.Context, tx *handlers.Tx, e Noted) error {
		_, err := tx.ExecContext(ctx, `SELECT $1::text::int`, e.Text)
		if calls++; calls == 1 {
			return handlers.Outage(err)
		}
		return err
	}), noted("1", "ann@example.com"), noted("2", "private "+strings.Repeat("x", 5000)))
	assert.Contains(t, b.log.String(), "invalid input syntax for type integer")
	assert.NotRegexp(t, "ann@|private", b.log.String())
	assert.Contains(t, b.letters()[0].Reason, "ann@example.com")
}

func TestTheLogOfAFailingHandlerHoldsNoValueOfAnotherEvent(t *testing.T) {
	testenv.Slow(t)
	b := newBench(t)
	b.OutagesInProcess = false
	var outages atomic.Int64
	b.Log = slog.New(slog.NewJSONHandler(lineCounter{&b.log, "waiting out an outage", &outages}, nil))
	c := b.start(handlers.Plain("notes.add", "notes", func(_ context.Context, _ *handlers.Tx, e Noted) error {
		return handlers.Outage(fmt.Errorf("no mailbox for %s", e.Text))
	}).With(handlers.Options{Unordered: true}))
	var msgs []*message.Message
	for n := range 100 {
		msgs = append(msgs, message.NewMessage("", []byte(noted(fmt.Sprint(n), fmt.Sprint("person", n, "@example.com")))))
	}
	ctx, cancel := context.WithCancel(t.Context())
	b.Observe = func(consume.Report) {
		if outages.Load() == 2 { // The second line comes while it only probes.
			cancel()
		}
	}
	require.ErrorIs(t, c.Run(ctx, msgs...), context.Canceled)
	c.Stop()
	assert.Contains(t, b.log.String(), "no mailbox for")
	assert.NotContains(t, b.log.String(), "@example.com")
}

// lineCounter counts the lines of a log that have a text.
type lineCounter struct {
	io.Writer
	text  string
	count *atomic.Int64
}

func (c lineCounter) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte(c.text)) {
		c.count.Add(1)
	}
	return c.Writer.Write(line)
}

func TestALogLineLeadsToItsMessageItsFlowAndItsTrace(t *testing.T) {
	b := newBench(t)
	const trace = "4bf92f3577b34da6a3ce929d0e0e4736"
	msg := message.NewMessage("", []byte(noted("1", "a")))
	msg.Metadata = message.Metadata{"correlation_id": "ticket-7", "traceparent": "00-" + trace + "-00f067aa0ba902b7-01"}
	c := b.plain(func(context.Context, *handlers.Tx, Noted) error { return errors.New("a bug") })
	require.NoError(t, c.Run(t.Context(), msg))
	require.Contains(t, b.log.String(), "message parked")
	for line := range strings.Lines(b.log.String()) {
		assert.Contains(t, line, `"id":"1","correlationId":"ticket-7","traceId":"`+trace+`"`)
	}
}

// Each message is a few bytes, and grows to a mebibyte when its format reads it.
func TestOnlyAWindowOfDecodedEventsIsHeld(t *testing.T) {
	b := newBench(t)
	var decoded, applied atomic.Int64
	b.Formats = map[string]event.Format{"notes": {Name: "large", Read: func(_ context.Context, msg *message.Message, _ event.Handled) (event.Decoded, error) {
		assert.LessOrEqual(t, decoded.Add(1)-applied.Load(), int64(backend.WindowBytes>>20)+1)
		return event.Decoded{Envelope: event.Envelope{ID: msg.UUID, Type: "Noted"}, Data: []byte(`{"text":"a"` + strings.Repeat(" ", 1<<20) + `}`)}, nil
	}}}
	var msgs []*message.Message
	for n := range 24 {
		msgs = append(msgs, message.NewMessage(fmt.Sprint(n), nil))
	}
	require.NoError(t, b.plain(func(context.Context, *handlers.Tx, Noted) error {
		testenv.Await(t, func() error {
			if decoded.Load() < backend.WindowBytes>>20 {
				return errors.New("the window is not full")
			}
			return nil
		})
		applied.Add(1)
		return nil
	}).Run(t.Context(), msgs...))
	assert.EqualValues(t, len(msgs), applied.Load())
}

func TestAMessageIsDecodedOnceForAllItsTries(t *testing.T) {
	b := newBench(t)
	reads := 0
	counting := event.Flat
	counting.Read = func(ctx context.Context, msg *message.Message, handled event.Handled) (event.Decoded, error) {
		reads++
		return event.Flat.Read(ctx, msg, handled)
	}
	b.Formats = map[string]event.Format{"notes": counting}
	fail := func(context.Context, *handlers.Tx, Noted) error { return errors.New("a bug") }
	b.deliver(b.start(handlers.Plain("notes.add", "notes", fail, handlers.OrderedBy(func(e Noted) string { return e.Text }))), noted("1", "a"))
	letter, _ := b.onlyLetter()
	assert.Equal(t, []int{3, 1}, []int{letter.Attempts, reads})
}
