package postgres

import (
	"context"
	"database/sql/driver"
	"fmt"
)

// Holder is a driver's connection that can keep statements back, and send several in one round trip. Only app/pgxdb has one.
type Holder interface {
	HoldWrites()
	SendHeld(context.Context) error
}

// HoldWrites lets the transaction's further writes return before they are sent. One that fails then fails a later
// statement or the commit, in place of its own call. So it is for work that only needs to know whether all of it succeeded.
func (tx *Tx) HoldWrites() {
	_ = tx.withHolder(func(h Holder) error { // If the transaction has ended, its next statement says so.
		h.HoldWrites()
		return nil
	})
}

// SendHeld returns once all of the transaction's writes so far have been made.
func (tx *Tx) SendHeld(ctx context.Context) error {
	return tx.withHolder(func(h Holder) error { return h.SendHeld(ctx) })
}

func (tx *Tx) withHolder(use func(Holder) error) error {
	return tx.Raw(func(driverConn any) error {
		if holder, ok := driverConn.(Holder); ok {
			return use(holder)
		}
		return nil
	})
}

// ErrNotBegun is for a statement that went with a BEGIN, on a connection that turned out to be closed.
var ErrNotBegun = fmt.Errorf("the transaction could not begin: %w", driver.ErrBadConn)

type holdBeginKey struct{}

// MayHoldBegin reports whether the BEGIN that has this context may wait for the first statement.
func MayHoldBegin(ctx context.Context) bool { return ctx.Value(holdBeginKey{}) != nil }
