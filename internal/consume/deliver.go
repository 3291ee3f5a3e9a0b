package consume

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/failure"
)

// deliver tries a message until it is finished. It returns nil, and so lets the router ack, only after a commit.
// A message is never requeued, which would reorder its key. If its context ends, its source will bring it again.
func (c *Consumer) deliver(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		d := deliveryOf(msg.Context())
		ctx := c.observer.begin(msg.Context(), d)
		defer c.observer.end(d)
		for ctx.Err() == nil {
			if r := c.act(ctx, d, c.try(ctx, d, msg, next)); r.outcome != again {
				d.result = r
				c.observer.report(d, r)
				return nil, nil
			}
		}
		return nil, ctx.Err()
	}
}

// act does what a try's result asks for. It returns how the message has ended, or that it must be tried again.
func (c *Consumer) act(ctx context.Context, d *delivery, r result) result {
	switch r.outcome {
	case Applied, Duplicate, Discarded, TooOld: // Its transaction has dealt with it.
		return r
	case Ignored:
		return c.forget(ctx, d, r)
	case Parked:
		return c.park(ctx, d, r)
	case Stored: // Earlier messages of its key are waiting, or it is for another version.
		return c.store(ctx, d, r)
	case Retried, Waited:
		return c.wait(ctx, d, r)
	}
	return result{outcome: again}
}

// judge decides what a failure means, and counts it against the message. One of many in a row spends no attempt.
func (c *Consumer) judge(d *delivery, err error) result {
	excused := !c.rt.OutagesInProcess && mayBeHandlersTrouble(d, err) && c.gate.breakers[d.handler].failed(d, err)
	d.alone = true
	if d.failingSince.IsZero() {
		d.failingSince = time.Now()
	}
	maxAge := c.options.Retry.MaxAge
	tooOld := maxAge > 0 && time.Since(d.failingSince) >= maxAge

	if failure.IsOutage(err) || excused {
		d.outages++
		// One that is too old, and could not even be stored, has met the database's own outage.
		if d.source == fromOperator || tooOld && (d.source == fromStore || c.rt.OutagesInProcess) {
			return result{outcome: Parked, cause: err}
		}
		return result{outcome: Waited, cause: failure.Outage(err), delay: c.delay(d, err)}
	}
	d.attempts++
	if d.source == fromOperator || tooOld || failure.IsPermanent(err) || d.attempts >= c.options.MaxAttempts {
		return result{outcome: Parked, cause: err}
	}
	return result{outcome: Retried, cause: err, delay: c.delay(d, err)}
}

// result is what a try came to.
type result struct {
	outcome Outcome
	cause   error
	delay   time.Duration // until the next try
	took    time.Duration
}

// Outcome is what became of a message, or of one try at it.
type Outcome string

// A message ends as one of the first six. The others are on the way.
const (
	Applied   Outcome = "applied"
	Duplicate Outcome = "duplicate"
	Ignored   Outcome = "ignored" // The consumer does not need its type, or a middleware let it go.
	Parked    Outcome = "parked"
	Discarded Outcome = "discarded" // It is a copy of a dead letter that an operator has discarded.
	TooOld    Outcome = "too old"   // It was read again, and is older than markers that were pruned.
	Retried   Outcome = "retried"   // The handler failed, and will run again.
	Waited    Outcome = "waited"    // An outage or a lock was in the way, or the handler fails for key after key.
	Stored    Outcome = "stored"    // It waits in the database, and will run later.

	again Outcome = "" // Nothing has happened to it, or its pause is over.
)

var errHeldBack = failure.Outage(errors.New("the consumer is paused, is shutting down, or only probes"))
