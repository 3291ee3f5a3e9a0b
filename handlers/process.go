package handlers

import (
	"context"
	"errors"

	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
)

// OnGiveUp runs in place of parking, when the handler has returned [Permanent] or has run out of attempts or time.
// Use it to undo the earlier steps of a process, such as by emitting a refund. It commits with the event's marker,
// so it happens once, and the event is never applied afterwards. The key goes on. With Retry.MaxAge that is a deadline.
//
// The message is still parked if undo fails, or if a call for it may have taken effect.
// Nothing is given up for an ordinary error while the handler fails for key after key, as it does in a bad build.
func OnGiveUp[E Event](undo func(ctx context.Context, tx *Tx, e E, cause error) error) Option[E] {
	apply := func(ctx context.Context, one []*job.Job) error {
		return undo(ctx, newTx(ctx, &one[0].Emitter), one[0].Event.(E), one[0].Cause)
	}
	return func(h *job.Handler) { h.GiveUp = &job.Handler{Apply: apply} }
}

// OnlyIf is asked before each call to the provider, and should only read. If it returns false, the event gets its marker
// and no call. It is not asked before the repeat of a call that may have taken effect, whose answer must be recorded.
//
// Its transaction ends before the call begins. So what it has read can still change while the call is under way.
func OnlyIf[E Event](isNeeded func(ctx context.Context, db SQL, e E) (bool, error)) Option[E] {
	return func(h *job.Handler) {
		if h.Call == nil {
			h.Err = errors.New("OnlyIf is for a handler that calls a provider; any other can read its tables itself")
		}
		h.OnlyIf = func(ctx context.Context, db postgres.SQL, e emit.Event) (bool, error) {
			return isNeeded(ctx, db, e.(E))
		}
	}
}
