package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"
)

// unprepared is an emit's error when the topic's format has yet to fetch something, such as a schema.
type unprepared struct {
	error
	topic string
}

// prepare does that fetching once the transaction has been rolled back, and then runs the handler again.
// So no call to a schema registry holds a transaction open.
func (p *Pipeline) prepare(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		for range len(p.rt.Formats) {
			_, err := next(msg)
			missing, ok := errors.AsType[unprepared](err)
			if !ok {
				return nil, err
			}
			if err := p.rt.prepare(msg.Context(), missing.topic); err != nil {
				return nil, err
			}
		}
		return next(msg)
	}
}

func (rt *Runtime) prepare(ctx context.Context, topic string) error {
	if err := rt.Formats[topic].Prepare(ctx, topic); err != nil {
		return asFormatError(fmt.Errorf("emit to %s: %w", topic, err))
	}
	return nil
}
