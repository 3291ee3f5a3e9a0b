// Package idempotency makes a message's database effect happen once, however
// often the message is delivered. It imports nothing else from this project,
// and works on any Watermill router. Start reading at [Middleware].
package idempotency

import (
	"context"
	"database/sql"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Middleware commits a message's marker, the handler's writes and the messages
// that the handler returns in one transaction, which the handler gets from [Tx].
//
// The marker goes in first, so a racing copy waits on its primary key and then
// finds itself a duplicate. A failure rolls the marker back with the rest. The
// router acks only when this returns, which is after the commit. If the reply to
// the commit is lost, the next try finds out from the marker.
func Middleware(cfg Config) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			ctx := msg.Context()
			defer msg.SetContext(ctx)

			tx, err := begin(ctx, cfg.DB)
			if err != nil {
				return nil, err
			}
			defer tx.Rollback()

			fresh, err := Claim(ctx, tx, cfg.consumer(ctx), cfg.marker(msg))
			if err != nil {
				return nil, err
			}
			var emitted []*message.Message
			if fresh[0] {
				msg.SetContext(WithTx(ctx, tx))
				if emitted, err = next(msg); err != nil {
					return nil, err
				}
			}
			if err := cfg.finish(ctx, tx, []*message.Message{msg}, fresh, emitted); err != nil {
				return nil, err
			}
			return nil, tx.Commit()
		}
	}
}

// begin names the isolation level because the server's default may be another:
// each statement here must see what others committed before it started.
func begin(ctx context.Context, db *sql.DB) (*sql.Tx, error) {
	return db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
}

type txKey struct{}

// Tx returns the transaction of a message's or request's context, or nil
// outside the middlewares. Do not commit it or roll it back.
func Tx(ctx context.Context) *sql.Tx {
	tx, _ := ctx.Value(txKey{}).(*sql.Tx)
	return tx
}

// WithTx returns a context in which [Tx] finds tx.
func WithTx(ctx context.Context, tx *sql.Tx) context.Context {
	return context.WithValue(ctx, txKey{}, tx)
}
