package consume

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/printable"
	"example.com/millrace/internal/store/calls"
	"example.com/millrace/internal/store/deadletter"
)

var errOutcomeUnknown = errors.New("outcome unknown")

// withCall is the middleware for a handler that calls a provider, which no rollback could undo. It has two transactions.
//
// The first claims the marker, and so ends a duplicate. For a new message it notes the call in the marker's place.
// Giving up and skipping claim the marker too, and then look for that note. So whatever copies race, a message is
// never called for once it has ended, and never ends without its answer once a call may have taken effect.
//
// The second records the provider's answer, with the marker.
func (c *Consumer) withCall(cfg idempotency.Config, record message.HandlerFunc) message.HandlerFunc {
	beforeCall, afterCall := cfg, cfg
	beforeCall.BeforeCommit = func(ctx context.Context, tx *sql.Tx, msgs []*message.Message, fresh []bool) error {
		t := tryOf(ctx)
		if t.calls = fresh[0] && !t.skipped; t.calls {
			return c.noteCall(ctx, tx, t)
		}
		return cfg.BeforeCommit(ctx, tx, msgs, fresh)
	}
	afterCall.AfterBegin = nil // A call's answer must be recorded, whatever has happened since.

	decide := idempotency.Middleware(beforeCall)(c.askOnlyIf)
	record = idempotency.Middleware(afterCall)(record)
	return func(msg *message.Message) ([]*message.Message, error) {
		if _, err := decide(msg); err != nil || !tryOf(msg.Context()).calls {
			return nil, err
		}
		if err := c.call(msg); err != nil {
			return nil, err
		}
		return record(msg)
	}
}

// askOnlyIf skips a call that is no longer needed, unless an earlier one may have taken effect.
func (c *Consumer) askOnlyIf(msg *message.Message) ([]*message.Message, error) {
	ctx := msg.Context()
	t, tx := tryOf(ctx), postgres.TxOf(ctx)
	if t.skipped = false; t.handler.OnlyIf == nil {
		return nil, nil
	}
	if inDoubt, err := calls.InDoubt(ctx, tx, c.spec.Name, t.marker.ID); err != nil || inDoubt {
		return nil, err
	}
	onlyIf, j := t.handler.OnlyIf, c.newJob(t, msg)
	isNeeded, err := withTimeout(job.With(ctx, j), c.options.Timeout, func(ctx context.Context) (bool, error) {
		defer tx.CloseRows()
		return onlyIf(ctx, tx.Handle(), j.Event)
	})
	if err != nil || isNeeded {
		return nil, err
	}
	t.skipped = true
	return nil, calls.SetOutcome(ctx, tx, c.spec.Name, t.marker.ID, string(scheduler.Skipped))
}

// noteCall fails if the call would be repeated under a key that the provider may have forgotten.
func (c *Consumer) noteCall(ctx context.Context, tx *sql.Tx, t *try) (err error) {
	if !t.hasNoLetter() {
		if err := deadletter.CheckDiscarded(ctx, tx, c.spec.Name, t.digests()...); err != nil {
			return err
		}
	}
	t.sinceFirstCall, err = calls.Begin(ctx, tx, c.spec.Name, t.marker.ID, t.replay.Force)
	if err == nil && t.sinceFirstCall > c.options.ProviderKeyLifetime {
		return outcomeUnknown(t, fmt.Sprintf("it is %s old, and the provider may have forgotten its key", t.sinceFirstCall.Round(time.Second)))
	}
	return err
}

func outcomeUnknown(t *try, why string) error {
	return failure.Permanent(fmt.Errorf("%w: a call with the key %s may have taken effect, and %s. "+
		"Ask the provider, and then discard this or use replay --force", errOutcomeUnknown, emit.ProviderKey(t.seed), why))
}

// call runs the owner's function, outside any transaction.
func (c *Consumer) call(msg *message.Message) (err error) {
	ctx := msg.Context()
	t := tryOf(ctx)
	j, call := c.newJob(t, msg), t.handler.Call
	counting, requests := failure.CountRequests(job.With(ctx, j))
	t.answer, err = withTimeout(counting, c.options.Timeout,
		func(ctx context.Context) (any, error) { return call(ctx, j) })
	if t.sinceFirstCall == 0 && requests.HadNoEffect(err) {
		// If this fails, the call is taken for one that may have had an effect, which is safe.
		_ = calls.Withdraw(ctx, c.db, c.spec.Name, t.marker.ID)
	}
	return err
}

// giveUp runs OnGiveUp in the transaction that has claimed the marker.
func (c *Consumer) giveUp(msg *message.Message) ([]*message.Message, error) {
	ctx := msg.Context()
	t, tx := tryOf(ctx), postgres.TxOf(ctx)
	cause := t.state.GiveUp
	switch inDoubt, err := calls.InDoubt(ctx, tx, c.spec.Name, t.marker.ID); {
	case err != nil:
		return nil, err
	case inDoubt:
		return nil, outcomeUnknown(t, "so it was not given up when it ended in this: "+cause.Error())
	}
	outcome := string(scheduler.GivenUp) + ": " + printable.Line(t.forLog(cause)) // The marker may be kept for good.
	if err := calls.SetOutcome(ctx, tx, c.spec.Name, t.marker.ID, outcome); err != nil {
		return nil, err
	}

	j := c.newJob(t, msg)
	j.Cause = cause
	j.Emitter.Seed = "given up\n" + t.seed // After a restore the work may go the other way, and must not use the same ids.
	return c.applyInTime(job.With(ctx, j), t.handler.GiveUp, []*job.Job{j})
}
