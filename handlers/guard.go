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
// a replay or by a redelivery.
func (p *Pipeline) release(ctx context.Context, tx *sql.Tx, msgs []*message.Message, fresh []bool) error {
	digests := make([][]byte, len(msgs))
	for i, msg := range msgs {
		d := deliveryOf(msg)
		d.fresh, digests[i] = fresh[i], deadletter.Digest(d.id, msg.Payload)
	}
	return deadletter.Release(ctx, tx, p.consumer.Name, digests)
}
