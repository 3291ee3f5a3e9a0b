package engine

import (
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/pause"
)

// retry tries a message again in this process, because requeueing it would reorder its key.
// It returns an error once the message has failed for good, or its context has ended.
func (p *Pipeline) retry(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		ctx := msg.Context()
		d := deliveryOf(msg)
		for ctx.Err() == nil {
			err := p.try(next, msg, d)
			msg.SetContext(ctx) // A middleware such as Watermill's Timeout leaves a dead context behind.
			if err == nil || ctx.Err() != nil || d.replay != nil {
				return nil, err
			}

			switch class := classify(err); {
			case errors.Is(err, errDraining):
				<-ctx.Done()
			case class == outage:
				p.wait(d, err)
				pause.Backoff(ctx, d.tries-d.attempts)
			case class == permanent || d.attempts >= p.options.MaxAttempts:
				return nil, err
			default:
				p.observe(Retried, d)
				p.rt.log().Warn("handler failed, will retry",
					"consumer", p.consumer.Name, "id", d.shortID(), "attempt", d.attempts, "error", err)
				pause.Backoff(ctx, d.attempts)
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
	if err == nil && len(returned) > 0 {
		err = errReturnedMessages
	}
	if err != nil && classify(err) != outage {
		d.attempts++
	}
	return err
}
