package consume_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

// keylessNotes returns messages with no ordering key, and their texts.
func keylessNotes(count int) (msgs []*message.Message, texts []string) {
	for n := range count {
		text := fmt.Sprintf("n%03d", n)
		texts = append(texts, text)
		msgs = append(msgs, message.NewMessage("", []byte(noted(text, text))))
	}
	return msgs, texts
}

func TestMessagesWithNoKeyShareTransactionsInOrder(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"SharedTx", "a batch", "OrderedBy that finds no key"} {
		t.Run(kind, func(t *testing.T) {
			b := newBench(t)
			var mu sync.Mutex
			var seen []string
			handle := func(_ context.Context, _ *handlers.Tx, e Noted) error {
				mu.Lock()
				defer mu.Unlock()
				seen = append(seen, e.Text)
				return nil
			}
			spec := handlers.Plain("notes.add", "notes", handle).With(handlers.Options{SharedTx: true})
			msgs, texts := keylessNotes(200)
			switch kind {
			case "a batch":
				spec = handlers.Batch("notes.add", "notes", func(ctx context.Context, _ *handlers.BatchTx, events []Noted) (err error) {
					for _, e := range events {
						err = errors.Join(err, handle(ctx, nil, e))
					}
					return err
				})
			case "OrderedBy that finds no key":
				spec = handlers.Plain("notes.add", "notes", handle, handlers.OrderedBy(func(Noted) string { return "" })).With(spec.Options)
				for i, msg := range msgs {
					msg.Metadata[event.Key] = texts[i]
				}
			}
			b.Gather = len(msgs) // The first transaction never begins unless all of them can join it.
			ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
			defer cancel()
			require.NoError(t, b.start(spec).Run(ctx, msgs...))
			assert.Equal(t, texts, slices.Compact(seen))
		})
	}
}

func TestAParkedMessageWithNoKeyHoldsNothing(t *testing.T) {
	t.Parallel()
	for _, stored := range []bool{false, true} {
		t.Run(fmt.Sprint("stored: ", stored), func(t *testing.T) {
			b := newBench(t)
			c := b.start(handlers.Plain("notes.add", "notes", func(ctx context.Context, tx *handlers.Tx, e Noted) error {
				switch {
				case e.Text == "n000" && stored:
					return handlers.RetryAfter(time.Hour, errors.New("not yet"))
				case e.Text == "n001":
					return errors.New("no good")
				}
				return note(ctx, tx, e)
			}).With(handlers.Options{HoldKey: true, MaxAttempts: 2}))
			msgs, _ := keylessNotes(3)
			require.NoError(t, c.Run(t.Context(), msgs...))
			if stored {
				assert.Empty(t, b.notes())
				stored = false
				testenv.Exec(t, b.DB, `UPDATE millrace_waiting_keys SET due_at = now()`)
				require.NoError(t, c.WakeDue(t.Context()))
			}
			assert.Equal(t, "n000 n002", b.notes())
			assert.Len(t, b.letters(), 1)
			assert.Zero(t, testenv.Value[int](t, b.DB, `SELECT count(*) FROM millrace_waiting_keys`))
		})
	}
}

func TestALineThatIsNeverEmptyLetsGoOfItsFinishedMessages(t *testing.T) {
	b := newBench(t)
	msgs, texts := keylessNotes(3000)
	var first weak.Pointer[message.Message]
	var kept atomic.Bool
	handle := func(ctx context.Context, _ *handlers.Tx, e Noted) error {
		switch e.Text {
		case texts[0]:
			first = weak.Make(job.Of(ctx).Message)
		case texts[len(texts)-1]:
			runtime.GC()
			kept.Store(first.Value() != nil)
		}
		return nil
	}
	b.Gather = 100
	c := b.start(handlers.Plain("notes.add", "notes", handle).With(handlers.Options{SharedTx: true}))
	require.NoError(t, c.Run(t.Context(), msgs...))
	assert.False(t, kept.Load(), "the first message is still in memory")
}
