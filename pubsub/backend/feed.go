package backend

import (
	"context"
	"errors"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Feed passes a Watermill subscription through a [Window], until either ends.
// The subscription must outlive ctx, so that it can pass on the last acks.
func Feed(ctx context.Context, deliveries <-chan *message.Message, out chan<- Delivery) error {
	ctx, stop := context.WithCancelCause(ctx)
	window := NewWindow(ctx, out)
	defer window.Wait()
	defer stop(ErrTakenBack)

	for window.AwaitRoom() {
		select {
		case <-ctx.Done():
		case delivery, open := <-deliveries:
			if !open {
				return errors.New("the subscriber closed its channel")
			}
			window.Add(delivery.Copy(), func() { delivery.Ack() })
		}
	}
	return ctx.Err()
}

// SendEach is [Producer.Send] for a Watermill publisher, which does not say which of several messages failed.
func SendEach(ctx context.Context, msgs []*message.Message, publish func(*message.Message) error) []error {
	errs := make([]error, len(msgs))
	for i, msg := range msgs {
		if errs[i] = ctx.Err(); errs[i] == nil {
			errs[i] = publish(msg)
		}
	}
	return errs
}
