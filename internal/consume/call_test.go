package consume_test

import (
	"context"
	"errors"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/testenv"
)

func refuse(context.Context, string, Noted) error { return handlers.Permanent(errors.New("refused")) }

func noteUndone(ctx context.Context, tx *handlers.Tx, _ Noted, _ error) error {
	return note(ctx, tx, Noted{"undone"})
}

// inBackground delivers a message, and returns a function that waits for its ack.
func (b *bench) inBackground(c consumer, body string) (await func()) {
	acked := make(chan struct{})
	go func() {
		defer close(acked)
		b.deliver(c, body)
	}()
	return func() { testenv.Receive(b.t, acked) }
}

func TestNoCopyIsGivenUpOrSkippedWhileAnotherIsCalling(t *testing.T) {
	b := newBench(t)
	calling, answer := make(chan struct{}), make(chan struct{})
	slow := b.start(handlers.External("book", "notes", func(context.Context, string, Noted) error {
		close(calling)
		<-answer
		return nil
	}))
	await := b.inBackground(slow, noted("1", "a"))
	testenv.Receive(t, calling)

	never := func(context.Context, handlers.SQL, Noted) (bool, error) { return false, nil }
	b.deliver(b.start(handlers.External("book", "notes", refuse, handlers.OnGiveUp(noteUndone), handlers.OnlyIf(never))), noted("1", "a"))
	letter, _ := b.onlyLetter()
	assert.Regexp(t, "^outcome unknown", letter.Reason)

	close(answer)
	await()
	assert.Empty(t, b.notes())
	assert.Empty(t, testenv.Value[string](t, b.DB, `SELECT outcome FROM processed_messages`))
}

func TestNoCopyCallsWhileAnotherIsBeingGivenUp(t *testing.T) {
	b := newBench(t)
	undoing, commit := make(chan int), make(chan struct{})
	undo := func(ctx context.Context, tx *handlers.Tx, e Noted, cause error) error {
		var pid int
		err := tx.QueryRowContext(ctx, `SELECT pg_backend_pid()`).Scan(&pid)
		undoing <- pid
		<-commit
		return errors.Join(err, noteUndone(ctx, tx, e, cause))
	}
	awaitFirst := b.inBackground(b.start(handlers.External("book", "notes", refuse, handlers.OnGiveUp(undo))), noted("1", "a"))
	pid := testenv.Receive(t, undoing)

	awaitCopy := b.inBackground(b.start(handlers.External("book", "notes", func(context.Context, string, Noted) error {
		t.Error("the provider was called for an event that is given up")
		return nil
	})), noted("1", "a"))
	if !testenv.HasCitus(t, b.DB.Pool()) { // There it waits on a worker.
		testenv.AwaitValue(t, b.DB, true, `SELECT count(*) > 0 FROM pg_stat_activity WHERE $1 = ANY(pg_blocking_pids(pid))`, pid)
	}
	close(commit)
	awaitFirst()
	awaitCopy()
	assert.Equal(t, "undone", b.notes())
}

func TestAReplayGivesUpOnlyOnTheHandlersWord(t *testing.T) {
	b := newBench(t)
	failure := errors.New("no good")
	fail := func(context.Context, *handlers.Tx, Noted) error { return failure }
	b.deliver(b.plain(fail), noted("1", "a"))
	_, msg := b.onlyLetter()

	undoing := b.start(handlers.Plain("notes.add", "notes", fail, handlers.OnGiveUp(noteUndone)))
	replay := func(msg *message.Message) scheduler.Outcome {
		outcome, _ := b.replay(undoing, msg, false)
		return outcome
	}
	require.Equal(t, scheduler.Parked, replay(msg))
	failure = handlers.Permanent(failure)
	assert.Equal(t, scheduler.GivenUp, replay(msg))
	assert.Equal(t, "undone", b.notes())
	assert.Empty(t, b.letters())
}
