// Package idempotency makes a message's database effect happen once, however
// often the message is delivered. It imports nothing else from this project,
// and works on any Watermill router. Start reading at [Middleware].
package idempotency

import (
	"context"
	"database/sql"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Middleware commits a message's marker, the handler's writes and the messages
// that the handler returns in one transaction, which the handler gets from [Tx].
// The router acks only when this returns, which is after the commit.
func Middleware(cfg Config) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		handle := func(ctx context.Context, one []*message.Message) ([]*message.Message, error) {
			msg := one[0]
			defer msg.SetContext(msg.Context())
			msg.SetContext(ctx)
			return next(msg)
		}
		return func(msg *message.Message) ([]*message.Message, error) {
			return nil, cfg.Together([]*message.Message{msg}, handle)
		}
	}
}

// Together is the transaction that keeps the promise, for one message or for a batch.
//
// The markers go in first, so a racing copy waits on the primary key and then finds
// itself a duplicate. A failure rolls the markers back with the rest. If the reply
// to the commit is lost, the next try learns from the markers what happened.
func (c Config) Together(msgs []*message.Message, handle BatchFunc) error {
	return c.inTx(msgs, func(ctx context.Context, tx *sql.Tx) error {
		fresh, err := c.claim(ctx, tx, msgs)
		if err != nil {
			return err
		}
		if c.OnDuplicate != nil && slices.Contains(fresh, false) {
			if err := c.OnDuplicate(ctx); err != nil {
				return err
			}
		}
		if news := onlyFresh(msgs, fresh); len(news) > 0 {
			var emitted []*message.Message
			err := Protect(ctx, tx, func(ctx context.Context) (err error) {
				emitted, err = handle(ctx, news)
				return err
			})
			if err != nil {
				return err
			}
			if err := c.emit(ctx, tx, emitted); err != nil {
				return err
			}
		}
		if c.BeforeCommit != nil {
			return c.BeforeCommit(ctx, tx, msgs, fresh)
		}
		return nil
	})
}
