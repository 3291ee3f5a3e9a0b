package engine

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// abandonAfter is how long past its timeout a handler that ignores its context
// is waited for. It is longer than a silent connection takes to report itself.
const abandonAfter = 3 * time.Second

// handle is the end of the chain. It runs the owner's function, and returns what that emitted.
func (p *Pipeline) handle(msg *message.Message) ([]*message.Message, error) {
	return p.handleBatch(msg.Context(), []*message.Message{msg})
}

func (p *Pipeline) handleBatch(ctx context.Context, msgs []*message.Message) ([]*message.Message, error) {
	deliveries := make([]Delivery, len(msgs))
	for i, msg := range msgs {
		deliveries[i] = *deliveryOf(msg) // A handler that is abandoned must not see later tries.
	}
	var single *Delivery
	if deliveries[0].handler.Kind != Batch {
		single = &deliveries[0]
	}
	return runWithTimeout(context.WithValue(ctx, deliveryKey{}, single), p, p.options.Timeout,
		func(ctx context.Context) ([]*message.Message, error) {
			return deliveries[0].handler.Apply(ctx, deliveries)
		})
}

// callProvider is the half of a [Call] that runs before the transaction.
func (p *Pipeline) callProvider(msg *message.Message) (err error) {
	d := deliveryOf(msg)
	snapshot := *d
	d.Answer, err = runWithTimeout(context.WithValue(msg.Context(), deliveryKey{}, &snapshot), p, p.options.Timeout,
		func(ctx context.Context) (any, error) { return snapshot.handler.Ask(ctx, &snapshot) })
	return err
}

// runWithTimeout gives the owner's code a fresh timeout, and a goroutine that can be left behind.
func runWithTimeout[T any](
	ctx context.Context, p *Pipeline, timeout time.Duration, run func(context.Context) (T, error),
) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		r := result{err: errGoexit} // This stands unless run returns or panics.
		defer func() { done <- r }()
		defer p.panicToError(&r.err)
		r.value, r.err = run(ctx)
	}()
	var r result
	select {
	case r = <-done:
	case <-time.After(timeout + abandonAfter):
		r.err = errors.New("the handler ignores its context") // Its transaction is rolled back under it.
	}

	// After the deadline the driver reports a broken connection, which is no outage.
	// Only an error from the socket itself is one, or an error that the handler has classified.
	timedOut := errors.Is(ctx.Err(), context.DeadlineExceeded)
	if timedOut && !errors.As(r.err, new(*net.OpError)) && !errors.As(r.err, new(classified)) {
		r.err = classified{errors.Join(fmt.Errorf("timed out after %s", timeout), r.err), failure}
	}
	return r.value, r.err
}
