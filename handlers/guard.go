package handlers

import (
	"context"
	"database/sql"
	"errors"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/idempotency"
	"example.com/millrace/pubsub/deadletter"
	"example.com/millrace/pubsub/outbox"
)

// guard returns the idempotency middleware for the consumer's kind.
func (p *Pipeline) guard() message.HandlerMiddleware {
	cfg := idempotency.Config{DB: p.rt.DB, Consumer: p.consumer.Name, Marker: MarkerOf, Emit: outbox.Add, BeforeCommit: p.release}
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
	slots := make(chan struct{}, p.rt.Concurrency)
	return func(msg *message.Message) ([]*message.Message, error) {
		select {
		case slots <- struct{}{}:
			defer func() { <-slots }()
		case <-msg.Context().Done():
			return nil, msg.Context().Err()
		}
		if p.rt.draining() {
			return nil, errDraining
		}
		return next(msg)
	}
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
