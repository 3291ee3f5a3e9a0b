package engine

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/pause"
)

// retry tries a message again, here or later from the database. Requeueing it would reorder its key.
// It returns an error once the message has failed for good, or its context has ended.
func (p *Pipeline) retry(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		ctx := msg.Context()
		d := deliveryOf(msg)
		for p.awaitTurn(ctx, d) {
			err := p.try(next, msg, d)
			msg.SetContext(ctx) // A middleware such as Watermill's Timeout leaves a dead context behind.
			switch {
			case err == nil || ctx.Err() != nil || d.replay != nil:
				return nil, err
			case errors.Is(err, errDraining):
				<-ctx.Done()
			case errors.Is(err, errHeldBack):
			case p.givesUp(d, err):
				return nil, err
			case p.waitToRetry(ctx, d, err):
				return nil, nil
			}
		}
		return nil, ctx.Err()
	}
}

var errReturnedMessages = Permanent(errors.New(
	"a middleware returned messages, which would not be published with the work; emit them from the handler"))

func (p *Pipeline) try(next message.HandlerFunc, msg *message.Message, d *Delivery) error {
	if !p.rt.open.TryRLock() {
		return errDraining
	}
	defer p.rt.open.RUnlock()

	d.tries++
	d.outcome = Ignored // This stands if decode, or a middleware, lets the message go no further.
	started := time.Now()
	returned, err := next(msg)
	d.took = time.Since(started)
	if errors.Is(err, errHeldBack) {
		d.tries--
		return err
	}
	if err == nil && len(returned) > 0 {
		err = errReturnedMessages
	}
	p.tellBreaker(d, err)
	if err != nil && classify(err) != outage {
		d.attempts++
	}
	if err != nil && d.failingSince.IsZero() {
		d.failingSince = time.Now()
	}
	return err
}

// givesUp reports whether a failed message should be parked.
func (p *Pipeline) givesUp(d *Delivery, err error) bool {
	maxAge := p.options.Retry.MaxAge
	tooOld := maxAge > 0 && time.Since(d.failingSince) >= maxAge
	switch classify(err) {
	case permanent:
		return true
	case outage: // One that could not even be stored has met the database's own outage.
		return tooOld && (d.woken != nil || p.rt.waits != AllWaits)
	}
	return tooOld || d.attempts >= p.options.MaxAttempts
}

// waitToRetry waits until the next try, or reports that the message has been stored for it.
func (p *Pipeline) waitToRetry(ctx context.Context, d *Delivery, cause error) (stored bool) {
	p.note(d, Retried, cause.Error())
	if classify(cause) == outage {
		p.wait(d, cause)
	} else {
		p.observe(Retried, d)
		p.rt.log().Warn("handler failed, will retry",
			"consumer", p.consumer.Name, "id", d.shortID(), "attempt", d.attempts, "error", cause)
	}
	due := time.Now().Add(p.delay(d, cause))
	for {
		if p.shouldStore(d, due, cause) && p.postpone(ctx, d, time.Until(due), cause) {
			return true
		}
		// A long wait that could not be stored is offered again.
		if !pause.For(ctx, min(time.Until(due), 3*time.Second)) || !time.Now().Before(due) {
			return false
		}
	}
}

// moment is the longest pause that a message spends in the process, where it takes up room in the window.
const moment = time.Second

func (p *Pipeline) shouldStore(d *Delivery, due time.Time, cause error) bool {
	if time.Until(due) <= moment && time.Since(d.failingSince) <= 2*moment {
		return false
	}
	if !isPlainOutage(cause) {
		return p.rt.waits != NoWaits
	}
	return p.rt.waits == AllWaits && (d.woken != nil || p.breaker.letsStore())
}

// isPlainOutage is false for a wait that the handler asked for.
func isPlainOutage(err error) bool { return classify(err) == outage && !errors.As(err, new(notBefore)) }
