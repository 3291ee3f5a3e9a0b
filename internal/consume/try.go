package consume

import (
	"context"
	"crypto/rand"
	"errors"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/internal/store/readmodel"
)

// try is one trip of a message through the owner's middleware and the transaction. It travels in the context.
type try struct {
	*delivery
	pass
	routed *message.Message // the one that the router will ack

	answer    any  // what the provider said
	duplicate bool // is set in the transaction
	repeated  bool // is too: the message was applied before its read model was emptied

	// transacted is how the transaction ended, whatever a middleware makes of that. It is nil if none let it begin.
	transacted atomic.Pointer[result]
}

type tryKey struct{}

func tryOf(ctx context.Context) *try { return ctx.Value(tryKey{}).(*try) }

// try waits until the message may run, runs it, and says what should become of it.
func (c *Consumer) try(ctx context.Context, d *delivery, msg *message.Message, next message.HandlerFunc) result {
	pass, err := c.gate.await(ctx, d)
	switch {
	case errors.Is(err, errKeyWaits):
		return result{outcome: Stored}
	case err != nil:
		return result{outcome: again}
	}
	defer c.gate.leave()

	started := time.Now()
	r := c.run(ctx, &try{delivery: d, pass: pass, routed: msg}, next)
	if r.outcome == again && r.cause != nil {
		r = c.failed(ctx, d, pass, r.cause)
	} else if r.outcome == Applied {
		c.gate.succeeded(d)
	}
	r.took = time.Since(started)
	return r
}

// run returns how the message has ended, or else the error that it met.
func (c *Consumer) run(ctx context.Context, t *try, next message.HandlerFunc) result {
	if failure.IsOutage(t.err) {
		c.read(ctx, t.delivery)
	}
	switch _, forOthers := errors.AsType[otherVersion](t.err); {
	case t.isIgnored():
		return result{outcome: Ignored, cause: t.err}
	case forOthers && t.source == fromOperator:
		return result{cause: failure.Outage(t.err)}
	case forOthers:
		return result{outcome: Stored, cause: t.err}
	case t.err != nil:
		return result{cause: t.err}
	}

	defer t.turn.Lead(nil)
	t.routed.SetContext(context.WithValue(ctx, tryKey{}, t))
	step := handlers.Step{Consumer: c.spec.Name, Message: t.msg, Concurrency: c.options.Concurrency}
	err := around(ctx, c.rt.Hooks, step, func() error {
		returned, err := next(t.routed)
		if err == nil && len(returned) > 0 {
			return errReturnedMessages
		}
		return failure.OfOwner(ctx, err)
	})

	switch transacted := t.transacted.Load(); {
	case transacted != nil && failure.IsOutage(transacted.cause): // No middleware can make an outage the message's end.
		return *transacted
	case err != nil:
		return result{cause: err}
	case transacted == nil:
		return result{outcome: Ignored}
	case transacted.cause != nil: // A middleware has chosen to overlook the handler's error.
		return result{outcome: Ignored, cause: transacted.cause}
	default:
		return *transacted
	}
}

var errReturnedMessages = failure.Permanent(errors.New(
	"a middleware returned messages, which would not be published with the work; emit them from the handler"))

// failed sets aside the errors that say nothing about the message, and judges the rest.
func (c *Consumer) failed(ctx context.Context, d *delivery, pass pass, err error) result {
	switch {
	case ctx.Err() != nil, errors.Is(err, errHeldBack), errors.Is(err, idempotency.ErrSentBack):
		return result{outcome: again}
	case pass.after != nil: // Only a message that is the first of its key can fail.
		d.alone = true
		return result{outcome: again}
	case errors.Is(err, readmodel.ErrReset) && d.source == fromOperator:
		return result{outcome: Parked, cause: failure.Outage(err)}
	case errors.Is(err, readmodel.ErrReset): // Its source is about to end.
		pause.For(ctx, moment)
		return result{outcome: again}
	case errors.Is(err, idempotency.ErrTooOld) && d.reread: // Most likely it was applied, and its marker pruned.
		return result{outcome: TooOld}
	}
	// A format's server is called between two transactions, and never in one.
	if missing, ok := errors.AsType[emit.Unprepared](err); ok && d.prepared != missing.Topic {
		if err = missing.Prepare(ctx); err == nil {
			d.prepared = missing.Topic
			return result{outcome: again}
		}
	}
	c.observer.panicked(d, err)
	return c.judge(d, err)
}

// onACopy goes in front of the owner's middleware. That cannot ack the real message, change it, or end its goroutine.
func (c *Consumer) onACopy(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		t := tryOf(msg.Context())
		copied := msg.Copy()
		copied.SetContext(job.With(msg.Context(), c.newJob(t, t.msg)))
		return contain.Call(context.Background(), func() ([]*message.Message, error) { return next(copied) })
	}
}

// recordResult goes behind the owner's middleware, which may call it more than once.
func recordResult(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		t := tryOf(msg.Context())
		earlier := t.transacted.Load()
		if earlier != nil && errors.Is(earlier.cause, idempotency.ErrSentBack) {
			return nil, earlier.cause
		}
		_, err := next(msg)
		r := result{outcome: Applied}
		switch {
		case earlier != nil && earlier.cause == nil:
			r = *earlier
		case errors.Is(err, deadletter.ErrDiscarded): // Its transaction has been rolled back.
			r.outcome = Discarded
		case errors.Is(err, idempotency.ErrSentBack):
			r = result{cause: failure.Outage(err)}
		case err != nil:
			r = result{cause: err}
		case t.duplicate:
			r.outcome = Duplicate
		}
		t.transacted.Store(&r)
		return nil, r.cause
	}
}

// newJob returns a job with nothing emitted yet. msg is the message as the middleware has left it.
func (c *Consumer) newJob(t *try, msg *message.Message) *job.Job {
	return &job.Job{
		Event:    t.event,
		Message:  msg,
		Envelope: t.envelope,
		Key:      t.orderingKey,
		Attempt:  t.attempts + 1,
		Answer:   t.answer,
		Repeated: t.repeated,
		Emitter: emit.Emitter{
			Service:       c.rt.Service,
			Formats:       c.rt.Formats,
			Declared:      c.declared,
			Seed:          t.seed,
			Span:          t.span.SpanContext(),
			CorrelationID: t.flow(msg),
		},
	}
}

// The rest are for a [Runtime.Guard], which the demo uses to show what happens without protection.

// MarkerOf returns a message's marker.
func MarkerOf(msg *message.Message) idempotency.Marker {
	t := tryOf(msg.Context())
	marker := t.marker
	marker.CorrelationID = t.flow(msg)
	marker.Event.Since = t.resetAt
	if !t.keyless {
		marker.Key = t.ownKey()
	}
	provedNew := t.horizon.Valid && marker.OccurredAt.Truncate(time.Microsecond).After(t.horizon.Time)
	marker.Force = t.replay.Force || provedNew // So waiting makes no message too old.
	if t.repeated {                            // Whatever marker it had counts no more.
		marker.Force, marker.Former = true, nil
	}
	return marker
}

// Routed returns the message whose ack reaches the broker.
func Routed(msg *message.Message) *message.Message { return tryOf(msg.Context()).routed }

// MintAtRandom gives a message's handler random ids.
func MintAtRandom(msg *message.Message) { tryOf(msg.Context()).seed = rand.Text() }
