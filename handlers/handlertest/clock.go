package handlertest

import (
	"context"
	"math"
	"time"

	"github.com/lib/pq"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/timers"
	"example.com/millrace/internal/testenv"
)

// Now returns the time as handlers get it from tx.Now.
func (k *Kit) Now() time.Time { return time.Now().Add(k.elapsed).Round(0) }

// Waits fails the test unless the consumer stores e to wait, after a failure or behind its key. As in
// a service, pauses of up to a second are first spent in the process, for two seconds. Here they take no time.
func (k *Kit) Waits(consumer string, e handlers.Event) {
	k.t.Helper()
	require.EqualValues(k.t, 1, k.run(consumer, k.message(e)).stored.Load(), "the event was not stored to wait")
}

// Advance lets d pass at once. Waiting messages, timers and schedules run as they fall due, and what they emit goes
// through the consumers as in [Kit.Publish]. It returns all that was emitted, and fails the test if anything is parked.
//
// It moves tx.Now, and not time.Now or now() in SQL.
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
	for atOnce := 0; ; atOnce++ {
		require.Less(k.t, atOnce, maxFlow, "timers keep firing while no time passes")
		step := min(left, k.storeTicks(ctx))
		k.runWaiting(ctx, left)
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
		if step = max(min(step, untilDue), 0); step > 0 {
			atOnce = 0
		}
		testenv.Exec(k.t, k.DB, `
			WITH t AS (UPDATE millrace_timers SET due_at = due_at - make_interval(secs => $1)),
			c AS (UPDATE millrace_provider_calls SET first_at = first_at - make_interval(secs => $1)),
			k AS (UPDATE millrace_waiting_keys SET due_at = due_at - make_interval(secs => $1))
			UPDATE millrace_waiting_messages
			SET failing_since = failing_since - make_interval(secs => $1), stored_at = stored_at - make_interval(secs => $1)`, step.Seconds())
		k.elapsed += step
		left -= step
	}
}

// storeTicks makes waiting messages of the ticks that are due, and returns the time until the next.
func (k *Kit) storeTicks(ctx context.Context) time.Duration {
	k.t.Helper()
	untilNext := time.Duration(math.MaxInt64)
	for _, spec := range k.consumers {
		if spec.Schedule != nil {
			c := k.runtime().Start(spec)
			untilTick, err := c.Schedule().Store(ctx, k.withHooks(), k.elapsed)
			c.Stop()
			require.NoError(k.t, err)
			untilNext = min(untilNext, untilTick)
		}
	}
	return untilNext
}

// runWaiting runs the keys that are due.
func (k *Kit) runWaiting(ctx context.Context, left time.Duration) {
	k.t.Helper()
	type keys struct {
		consumer string
		names    pq.StringArray
	}
	due, err := postgres.Select(ctx, k.DB, func(d *keys) []any { return []any{&d.consumer, &d.names} },
		`SELECT consumer, array_agg(key) FROM millrace_waiting_keys WHERE due_at <= now() GROUP BY 1 ORDER BY min(due_at)`)
	require.NoError(k.t, err)
	for _, d := range due {
		spec := k.consumer(d.consumer)
		c := k.runtime().Start(spec)
		err := c.WakeDue(ctx)
		c.Stop()
		require.NoError(k.t, err)
		k.stretchPauses(spec, d.names, left)
	}
}

// stretchPauses lets days of an outage pass in dozens of tries, where a service would make thousands. Once a message has been
// failing for ten minutes, a pause of under six becomes as long as that time. It is still tried at MaxAge, and when Advance ends.
func (k *Kit) stretchPauses(spec handlers.Consumer, keys pq.StringArray, left time.Duration) {
	k.t.Helper()
	after := 10 * time.Minute
	if k.trial != nil && k.trial.isDown() { // No mock is counting these tries.
		after = 0
	}
	testenv.Exec(k.t, k.DB, `
		UPDATE millrace_waiting_keys k SET due_at = greatest(due_at, least(
			now() + (now() - failing_since),
			now() + make_interval(secs => $3),
			least(failing_since, stored_at) + make_interval(secs => nullif($4::float8, 0))))
		FROM millrace_waiting_messages m
		WHERE k.consumer = $1 AND k.key = ANY($2) AND (m.consumer, m.key) = (k.consumer, k.key)
		  AND failing_since < now() - make_interval(secs => $5) AND due_at < now() + interval '6 minutes' AND cause <> $6`,
		spec.Name, keys, left.Seconds(), spec.Options.Retry.MaxAge.Seconds(), after.Seconds(), errBesideCommit.Error())
}
