package handlers

import (
	"cmp"
	"context"
	"database/sql"
	"errors"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/idempotency"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/deadletter"
	"example.com/millrace/pubsub/outbox"
)

// guard returns the idempotency middleware for the consumer's kind.
func (p *Pipeline) guard() message.HandlerMiddleware {
	cfg := idempotency.Config{DB: p.rt.DB, Consumer: p.consumer.Name, Marker: MarkerOf, Emit: outbox.Add, BeforeCommit: p.release, Admit: p.admit}
	once := idempotency.Middleware(cfg)
	if p.consumer.kind == external {
		once = idempotency.External(cfg)
	}
	return func(handler message.HandlerFunc) message.HandlerFunc {
		alone := p.limit(once(handler))
		if p.consumer.kind != batch {
			return alone
		}
		together := idempotency.Batch(cfg, p.invoke)(alone)
		return func(msg *message.Message) ([]*message.Message, error) {
			if deliveryOf(msg).tries > 1 { // or it would spoil one batch after another
				return alone(msg)
			}
			return together(msg)
		}
	}
}

// limit keeps one consumer from taking the whole pool.
func (p *Pipeline) limit(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		defer msg.SetContext(msg.Context())
		ctx, done, err := p.admit(msg.Context())
		if err != nil {
			return nil, err
		}
		defer done()
		msg.SetContext(ctx)
		return next(msg)
	}
}

// admit waits for one of the consumer's slots. Work that has got one is not cancelled when the
// broker takes its message back. It finishes, and the next delivery finds its marker.
func (p *Pipeline) admit(ctx context.Context) (context.Context, func(), error) {
	select {
	case p.slots <- struct{}{}:
	case <-ctx.Done():
		return nil, nil, ctx.Err()
	}
	if p.rt.draining() || ctx.Err() != nil {
		<-p.slots
		return nil, nil, cmp.Or(ctx.Err(), errDraining)
	}
	work, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		if !errors.Is(context.Cause(ctx), backend.ErrTakenBack) {
			cancel()
		}
	})
	return work, func() {
		stop()
		cancel()
		<-p.slots
	}, nil
}

var errDraining = Outage(errors.New("shutting down"))

// release deletes the dead letters of messages that have now got through, by
// a replay or by a redelivery. Finding none at all spares every message that
// had arrived by then this round trip.
func (p *Pipeline) release(ctx context.Context, tx *sql.Tx, msgs []*message.Message, fresh []bool) error {
	var digests [][]byte
	for i, msg := range msgs {
		d := deliveryOf(msg)
		if d.fresh = fresh[i]; d.number > p.neverParked.Load() {
			digests = append(digests, deadletter.Digest(d.id, msg.Payload))
		}
	}
	if len(digests) == 0 {
		return nil
	}
	arrived := p.arrivals.Load()
	some, err := deadletter.Release(ctx, tx, p.consumer.Name, digests)
	if err == nil && !some {
		p.neverParked.Store(arrived)
	}
	return err
}
