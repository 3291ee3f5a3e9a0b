package consume_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

// The ids are part of the format: others deduplicate on them across upgrades.
func TestRepeatedWorkEmitsTheSameIDs(t *testing.T) {
	b := newBench(t)
	p := b.plain(func(_ context.Context, tx *handlers.Tx, e Noted) error {
		return errors.Join(tx.Emit("echoes", "", e), tx.Emit("echoes", "", e))
	})
	for range 2 {
		testenv.Exec(t, b.DB, `TRUNCATE processed_messages, millrace_outbox`) // as a restore would
		b.deliver(p, noted("1", "a"))
		assert.Equal(t, "evt_809cd0554d366078adf193b7efdb54dc evt_ddfc6c6f503571c3b21f5b14934ea651", testenv.Value[string](t, b.DB,
			`SELECT string_agg(convert_from(payload, 'UTF8')::json->>'eventId', ' ' ORDER BY id) FROM millrace_outbox`))
	}
}

type Pasted struct{ Text string }

func (Pasted) Validate() error { return nil }

func TestAnEventThatCannotBeSentIsRefusedAtEmit(t *testing.T) {
	t.Parallel()
	for cause, emit := range map[string]func(*handlers.Tx) error{
		"too large": func(tx *handlers.Tx) error { return tx.Emit("t", "", Pasted{strings.Repeat("x", event.MaxSize)}) },
		"too long":  func(tx *handlers.Tx) error { return tx.Emit("t", strings.Repeat("k", event.MaxKey+1), Pasted{}) },
		"name":      func(tx *handlers.Tx) error { return tx.Emit("no spaces", "", Pasted{}) },
		"header": func(tx *handlers.Tx) error {
			return tx.EmitWith("t", "", Pasted{}, handlers.EmitOptions{Headers: map[string]string{event.Topic: "other"}})
		},
		"missing": func(tx *handlers.Tx) error { return tx.Emit("t", "", Noted{}) },
	} {
		t.Run(cause, func(t *testing.T) {
			b := newBench(t)
			b.deliver(b.plain(func(ctx context.Context, tx *handlers.Tx, e Noted) error {
				assert.Error(t, emit(tx)) // and ignored
				return note(ctx, tx, e)
			}), noted("1", "a"))
			letter, _ := b.onlyLetter()
			assert.Contains(t, letter.Reason, cause)
			assert.Empty(t, b.notes())
		})
	}
}

// These ids are part of the format too: work that is repeated after an upgrade must mint them again.
func TestRepeatedWorkMintsTheSameIDs(t *testing.T) {
	b := newBench(t)
	plain := b.plain(func(ctx context.Context, tx *handlers.Tx, _ Noted) error {
		return note(ctx, tx, Noted{tx.NewID("a_") + " " + tx.NewID("b_")})
	})
	batch := b.start(handlers.Batch("notes.add", "notes", func(ctx context.Context, tx *handlers.BatchTx, _ []Noted) error {
		return note(ctx, &handlers.Tx{SQL: tx}, Noted{tx.NewID(0, "a_") + " " + tx.NewID(0, "b_")})
	}))
	for _, p := range []consumer{plain, plain, batch} {
		testenv.Exec(t, b.DB, `TRUNCATE processed_messages, notes`) // as a restore would
		b.deliver(p, noted("1", "a"))
		assert.Equal(t, "a_ci656svrnhtgftb7vc4r6h5anm b_w2otm4showgkbmobdpvhharqlu", b.notes())
	}
}
