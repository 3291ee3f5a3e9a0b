package consume

import (
	"context"

	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/store/due"
	"example.com/millrace/internal/store/ticks"
)

// Polled gives the consumer what the replica's poll has found. During a rebuild it is as if paused.
func (c *Consumer) Polled(now due.Condition) {
	rebuilding := now.Rebuilding || !now.ResetAt.Equal(*c.resetAt.Load())
	c.post(scheduler.Polled{Paused: now.Paused || rebuilding && c.options.Reset != nil, KeysDue: now.KeysDue})
	select {
	case c.conditions <- now:
	default:
	}
}

// BetweenRebuilds runs feed, which gives the consumer its messages, from the first poll until ctx ends. When a rebuild
// begins it ends feed's context, and afterwards it calls feed again. So no message is carried across a rebuild.
func (c *Consumer) BetweenRebuilds(ctx context.Context, feed func(context.Context)) {
	await := func(ctx context.Context, wanted func(due.Condition) bool) (now due.Condition) {
		for found := false; !found && ctx.Err() == nil; {
			select {
			case now = <-c.conditions:
				found = wanted(now)
			case <-ctx.Done():
			}
		}
		return now
	}
	for {
		start := await(ctx, func(now due.Condition) bool { return !now.Rebuilding })
		if ctx.Err() != nil {
			return
		}
		c.resetAt.Store(&start.ResetAt)
		feeding, stop := context.WithCancel(ctx)
		go func() {
			defer stop()
			await(feeding, func(now due.Condition) bool { return !now.ResetAt.Equal(start.ResetAt) })
		}()
		feed(feeding)
		<-feeding.Done()
	}
}

// Schedule returns this replica's part in the consumer's schedule, or nil if it has none.
func (c *Consumer) Schedule() *ticks.Schedule {
	if c.spec.Schedule == nil {
		return nil
	}
	return &ticks.Schedule{Consumer: c.spec.Name, Line: c.spec.Schedule.Line, MaxWaiting: c.spec.Options.MaxWaiting, Log: c.rt.log()}
}

// WakeDue runs the waiting keys that are due until none is. It is for the test kit, which has no poll.
func (c *Consumer) WakeDue(ctx context.Context) error {
	return c.postAndAwait(ctx, scheduler.Polled{KeysDue: true})
}
