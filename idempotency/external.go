package idempotency

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Call is [Middleware] after an effect that no transaction can undo, such as an HTTP
// call. call runs outside any transaction, and only for a message that has no marker.
// The handler then records its result in the transaction that writes the marker.
//
// A crash in between repeats the call, and so do copies that race. So the effect happens
// at least once, and once only if its provider deduplicates on a key that call passes.
func Call(cfg Config, call func(*message.Message) error) message.HandlerMiddleware {
	return func(record message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			fresh, err := cfg.peek(msg)
			if err != nil {
				return nil, err
			}
			if !fresh {
				return Middleware(cfg)(markerVanished)(msg)
			}
			if err := call(msg); err != nil {
				return nil, err
			}
			return Middleware(cfg)(record)(msg)
		}
	}
}

// markerVanished runs if a failover took the marker away after peek had seen it. There is no result to record.
func markerVanished(*message.Message) ([]*message.Message, error) {
	return nil, fmt.Errorf("the message's marker vanished: %w", driver.ErrBadConn)
}

// External is [Call] for a handler that is itself the effect, and has nothing to record.
func External(cfg Config) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			var emitted []*message.Message
			call := func(msg *message.Message) (err error) {
				emitted, err = next(msg)
				return err
			}
			record := func(*message.Message) ([]*message.Message, error) { return emitted, nil }
			return Call(cfg, call)(record)(msg)
		}
	}
}

// errUndo is returned by work that has not failed, but must not be committed.
var errUndo = errors.New("there is nothing to commit")

// peek claims the marker and takes the claim back.
func (c Config) peek(msg *message.Message) (fresh bool, err error) {
	one := []*message.Message{msg}
	err = c.inTx(one, func(ctx context.Context, tx *sql.Tx) error {
		claimed, err := c.claim(ctx, tx, one)
		if err != nil {
			return err
		}
		fresh = claimed[0]
		return errUndo
	})
	if errors.Is(err, errUndo) {
		return fresh, nil
	}
	return false, err
}
