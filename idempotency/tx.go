package idempotency

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Transact runs work in a transaction at the level READ COMMITTED, and commits unless work fails.
// It may roll back and run work again. Give one to [Config] or [Requests] to begin and end transactions your own way.
type Transact func(ctx context.Context, work func(context.Context, *sql.Tx) error) error

// readCommitted is named because the server's default may be another level:
// each statement here must see what others committed before it started.
var readCommitted = &sql.TxOptions{Isolation: sql.LevelReadCommitted}

// orOn returns the default for a nil Transact.
func (t Transact) orOn(db *sql.DB) Transact {
	if t != nil {
		return t
	}
	return func(ctx context.Context, work func(context.Context, *sql.Tx) error) error {
		conn, tx, err := begin(ctx, db)
		if err != nil {
			return err
		}
		defer conn.Close()
		defer tx.Rollback()
		err = work(withPqConn(ctx, conn), tx)
		if isOversized(err) {
			_ = conn.Raw(func(driverConn any) error {
				driverConn.(driver.Conn).Close()
				return nil
			})
		}
		if err != nil {
			return err
		}
		return tx.Commit()
	}
}

// begin passes over the connections that the server has closed while they were idle.
func begin(ctx context.Context, db *sql.DB) (*sql.Conn, *sql.Tx, error) {
	for tries := db.Stats().Idle; ; tries-- {
		conn, err := db.Conn(ctx)
		if err != nil {
			return nil, nil, err
		}
		tx, err := conn.BeginTx(ctx, readCommitted)
		if err == nil {
			return conn, tx, nil
		}
		conn.Close()
		if !errors.Is(err, driver.ErrBadConn) || tries == 0 {
			return nil, nil, err
		}
	}
}

// inTx runs work in a transaction for msgs, once there is room for it.
func (c Config) inTx(msgs []*message.Message, work func(context.Context, *sql.Tx) error) error {
	ctx, done, err := c.Admit.enter(msgs[0].Context())
	if err != nil {
		return err
	}
	defer done()
	return c.Transact.orOn(c.DB)(ctx, func(ctx context.Context, tx *sql.Tx) error {
		if len(msgs) > 1 { // One message that waits for a lock must not hold up its whole batch.
			if _, err := tx.ExecContext(ctx, fmt.Sprint("SET LOCAL lock_timeout = ", patience.Milliseconds())); err != nil {
				return err
			}
		}
		if c.AfterBegin != nil {
			if err := c.AfterBegin(ctx, tx, msgs); err != nil {
				return err
			}
		}
		return work(ctx, tx)
	})
}
