package idempotency

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"
)

// readCommitted is named because the server's default may be another level:
// each statement here must see what others committed before it started.
var readCommitted = &sql.TxOptions{Isolation: sql.LevelReadCommitted}

// begin opens a transaction for msgs, once there is room for it. Call rollBack after a commit too.
func (c Config) begin(msgs []*message.Message) (_ context.Context, _ *sql.Tx, rollBack func(), _ error) {
	ctx, done, err := c.Admit.enter(msgs[0].Context())
	if err != nil {
		return nil, nil, nil, err
	}
	tx, err := c.DB.BeginTx(ctx, readCommitted)
	if err != nil {
		done()
		return nil, nil, nil, err
	}
	rollBack = func() {
		tx.Rollback()
		done()
	}
	if len(msgs) > 1 { // One message that waits for a lock must not hold up its whole batch.
		if _, err := tx.ExecContext(ctx, fmt.Sprint("SET LOCAL lock_timeout = ", patience.Milliseconds())); err != nil {
			rollBack()
			return nil, nil, nil, err
		}
	}
	if c.AfterBegin != nil {
		if err := c.AfterBegin(ctx, tx, msgs); err != nil {
			rollBack()
			return nil, nil, nil, err
		}
	}
	return ctx, tx, rollBack, nil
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
