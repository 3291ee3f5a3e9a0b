package consume

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/store/calls"
	"example.com/millrace/internal/store/deadletter"
)

var errOutcomeUnknown = errors.New("outcome unknown")

// call runs the part of a handler that calls a provider, which no rollback could undo.
// It first notes the call, so that none is repeated under a key that the provider may have forgotten.
func (c *Consumer) call(msg *message.Message) error {
	ctx := msg.Context()
	t := tryOf(ctx)
	if err := c.stillWanted(t); err != nil {
		return err
	}
	if !t.hasNoLetter() {
		if err := deadletter.CheckDiscarded(ctx, c.db, c.spec.Name, t.digests()...); err != nil {
			return err
		}
	}
	sinceFirst, err := calls.Begin(ctx, c.db, c.spec.Name, t.marker.ID, t.replay.Force)
	if err != nil {
		return err
	}
	j, call := c.newJob(t, msg), t.handler.Call
	if sinceFirst > c.options.ProviderKeyLifetime {
		return failure.Permanent(fmt.Errorf("%w: a call may have taken effect %s ago, and the provider may have forgotten its key %s. "+
			"Ask the provider, and then discard this or use replay --force",
			errOutcomeUnknown, sinceFirst.Round(time.Second), j.Emitter.ProviderKey()))
	}

	counting, requests := failure.CountRequests(job.With(ctx, j))
	t.answer, err = withTimeout(counting, c.options.Timeout,
		func(ctx context.Context) (any, error) { return call(ctx, j) })
	if sinceFirst == 0 && requests.HadNoEffect(err) {
		// If this fails, the call is taken for one that may have had an effect, which is safe.
		_ = calls.Withdraw(ctx, c.db, c.spec.Name, t.marker.ID)
	}
	return err
}
