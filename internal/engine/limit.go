package engine

import (
	"cmp"
	"context"
	"errors"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/backend"
)

// slots bounds how much of something happens at once. It holds a value for each that does.
type slots chan struct{}

func (s slots) take(ctx context.Context) error {
	select {
	case s <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s slots) free() { <-s }

func (s slots) admit(ctx context.Context) (context.Context, func(), error) {
	return ctx, s.free, s.take(ctx)
}

// limit bounds how many of the consumer's handlers run at once.
func (p *Pipeline) limit(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		defer msg.SetContext(msg.Context())
		ctx, done, err := p.admit(msg.Context())
		if err != nil {
			return nil, err
		}
		defer done()
		msg.SetContext(ctx)
		return next(msg)
	}
}

// admit waits for room to run a handler. Work that has started is not cancelled when the
// broker takes its message back. It finishes, and the next delivery finds its marker.
func (p *Pipeline) admit(ctx context.Context) (context.Context, func(), error) {
	if err := p.running.take(ctx); err != nil {
		return nil, nil, err
	}
	if p.rt.draining() || ctx.Err() != nil {
		p.running.free()
		return nil, nil, cmp.Or(ctx.Err(), errDraining)
	}
	if d, _ := ctx.Value(deliveryKey{}).(*Delivery); d != nil && p.holdsBack(d) {
		p.running.free()
		return nil, nil, errHeldBack
	}
	work, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		if !errors.Is(context.Cause(ctx), backend.ErrTakenBack) {
			cancel()
		}
	})
	return work, func() {
		stop()
		cancel()
		p.running.free()
	}, nil
}

// admitBatch counts a whole batch as one handler, with one connection.
func (p *Pipeline) admitBatch(ctx context.Context) (context.Context, func(), error) {
	ctx, done, err := p.admit(ctx)
	if err != nil {
		return nil, nil, err
	}
	if err := p.connections.take(ctx); err != nil {
		done()
		return nil, nil, err
	}
	return ctx, func() {
		p.connections.free()
		done()
	}, nil
}
