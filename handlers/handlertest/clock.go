package handlertest

import (
	"context"
	"math"
	"time"

	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/store/timers"
	"example.com/millrace/internal/testenv"
)

// Waits fails the test unless the consumer stores e to wait, after a failure or behind its key.
// A wait of up to a second is not stored, and in the kit neither is an outage.
func (k *Kit) Waits(consumer string, e handlers.Event) {
	k.t.Helper()
	require.EqualValues(k.t, 1, k.run(consumer, k.message(e)).stored.Load(), "the event was not stored to wait")
}

// Advance lets d pass at once. Waiting messages, timers and schedules run as they fall due, and what they emit goes
// through the consumers as in [Kit.Publish]. It returns all that was emitted, and fails the test if anything is parked.
//
// It works by moving what is due closer. So time.Now and now() do not move, and a handler sets its timers from them.
func (k *Kit) Advance(d time.Duration) []Emitted {
	k.t.Helper()
	emitted, parked := k.advance(d)
	require.Empty(k.t, parked, "parked")
	return emitted
}

// ParksWithin is [Kit.Advance] for a waiting message that should be parked. It returns the cause.
func (k *Kit) ParksWithin(d time.Duration) string {
	k.t.Helper()
	_, parked := k.advance(d)
	require.Len(k.t, parked, 1, "no waiting message was parked")
	return parked[0]
}

func (k *Kit) advance(left time.Duration) (emitted []Emitted, parked []string) {
	k.t.Helper()
	ctx, cancel := context.WithTimeout(k.t.Context(), testenv.Patience)
	defer cancel()
	for {
		step := left
		for _, c := range k.consumers {
			step = min(step, k.runDue(ctx, c))
		}
		parked = append(parked, k.takeParked()...)
		_, err := timers.Fire(ctx, k.withHooks())
		require.NoError(k.t, err)
		msgs := k.takeOutbox()
		emitted = append(emitted, k.describe(msgs)...)
		emitted = append(emitted, k.flow(msgs, false)...)

		untilDue := time.Duration(k.Int(`SELECT coalesce(extract(epoch FROM least(
			(SELECT min(due_at) FROM millrace_timers), (SELECT min(due_at) FROM millrace_waiting_keys WHERE held_by IS NULL),
			now() + interval '100 years') - now()) * 1e9, 0)::bigint`))
		if left == 0 && untilDue > 0 {
			return emitted, parked
		}
		step = max(min(step, untilDue), 0)
		testenv.Exec(k.t, k.DB, `
			WITH t AS (UPDATE millrace_timers SET due_at = due_at - make_interval(secs => $1)),
			c AS (UPDATE millrace_provider_calls SET first_at = first_at - make_interval(secs => $1)),
			k AS (UPDATE millrace_waiting_keys SET due_at = due_at - make_interval(secs => $1))
			UPDATE millrace_waiting_messages SET failing_since = failing_since - make_interval(secs => $1)`, step.Seconds())
		k.elapsed += step
		left -= step
	}
}

// runDue runs a consumer's ticks and waiting messages that are due, and returns the time until its next tick.
func (k *Kit) runDue(ctx context.Context, spec handlers.Consumer) (untilTick time.Duration) {
	k.t.Helper()
	c := k.runtime().Start(spec)
	defer c.Stop()
	untilTick = math.MaxInt64
	if schedule := c.Schedule(); schedule != nil {
		var err error
		untilTick, err = schedule.Store(ctx, k.withHooks(), k.elapsed)
		require.NoError(k.t, err)
	}
	require.NoError(k.t, c.WakeDue(ctx))
	return untilTick
}
