package idempotency

import (
	"context"

	"github.com/ThreeDotsLabs/watermill/message"
)

// External is [Middleware] for an effect that no transaction can undo, such as
// an HTTP call. The handler runs outside any transaction, and the marker is
// written afterwards. A crash in between repeats the call, and so do copies that
// race: the effect happens at least once, and once only if its provider
// deduplicates on a key that the handler passes.
func External(cfg Config) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			fresh, err := peek(msg.Context(), cfg, cfg.marker(msg))
			if err != nil {
				return nil, err
			}
			var emitted []*message.Message
			if fresh {
				if emitted, err = next(msg); err != nil {
					return nil, err
				}
			}
			return Middleware(cfg)(func(*message.Message) ([]*message.Message, error) { return emitted, nil })(msg)
		}
	}
}

// peek claims the marker and takes the claim back.
func peek(ctx context.Context, cfg Config, m Marker) (bool, error) {
	tx, err := begin(ctx, cfg.DB)
	if err != nil {
		return false, err
	}
	defer tx.Rollback()
	fresh, err := Claim(ctx, tx, cfg.consumer(ctx), m)
	return err == nil && fresh[0], err
}
