package handlers

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime/debug"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/deadletter"
)

// abandonAfter is how long past its timeout a handler that ignores its context
// is waited for. It is longer than a silent connection takes to report itself.
const abandonAfter = 3 * time.Second

// retry tries again in this process. Requeueing would reorder the key.
func (p *Pipeline) retry(msg *message.Message, d *delivery) error {
	ctx := msg.Context()
	for {
		err := p.try(msg, d)
		if err == nil || ctx.Err() != nil {
			return err
		}
		switch class := classify(err); {
		case errors.Is(err, errDraining):
			<-ctx.Done()
		case class == outage:
			p.wait(d, err)
			pause.Backoff(ctx, d.tries-d.attempts)
		case class == permanent || d.attempts >= p.rt.MaxAttempts:
			return err
		default:
			p.observe(Retried, d)
			p.rt.Log.Warn("handler failed, will retry", "consumer", p.consumer.Name, "id", fmt.Sprintf("%.100s", d.id), "attempt", d.attempts, "error", err)
			pause.Backoff(ctx, d.attempts)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
}

func (p *Pipeline) try(msg *message.Message, d *delivery) error {
	if !p.rt.open.TryRLock() {
		return errDraining
	}
	defer p.rt.open.RUnlock()
	started := time.Now()
	d.tries++
	err := p.recovered(msg)
	d.took = time.Since(started)
	if err == nil {
		p.rt.committed()
		p.observe(d.outcome(), d)
	} else if classify(err) != outage {
		d.attempts++
	}
	return err
}

// recovered makes a panic outside the handler count like one inside it.
func (p *Pipeline) recovered(msg *message.Message) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
			p.rt.Log.Error("middleware panicked", "consumer", p.consumer.Name, "stack", string(debug.Stack()))
		}
	}()
	_, err = p.attempt(msg)
	return err
}

// invoke calls the handler with a fresh timeout, and turns a panic into an error.
func (p *Pipeline) invoke(ctx context.Context, msgs []*message.Message) ([]*message.Message, error) {
	ds := make([]*delivery, len(msgs))
	for i, msg := range msgs {
		ds[i] = deliveryOf(msg)
	}
	ctx, cancel := context.WithTimeout(ctx, p.rt.Timeout)
	defer cancel()

	type result struct {
		emitted []*message.Message
		err     error
	}
	done := make(chan result, 1)
	go func() {
		// This stands unless the handler returns. runtime.Goexit, which require calls, is no panic.
		r := result{err: errors.New("the handler ended its goroutine without returning")}
		defer func() {
			if cause := recover(); cause != nil {
				r.err = fmt.Errorf("panic: %v", cause)
				p.rt.Log.Error("handler panicked", "consumer", p.consumer.Name, "stack", string(debug.Stack()))
			}
			done <- r
		}()
		r.emitted, r.err = p.consumer.call(ctx, ds)
	}()
	var r result
	select {
	case r = <-done:
	case <-time.After(p.rt.Timeout + abandonAfter):
		r.err = errors.New("the handler ignores its context") // its transaction is rolled back under it
	}

	// After the deadline the driver reports a broken connection, which is no
	// outage. Only an error from the socket itself, or the handler's word, is.
	if errors.Is(ctx.Err(), context.DeadlineExceeded) && !errors.As(r.err, new(*net.OpError)) && !errors.As(r.err, new(verdict)) {
		return nil, verdict{errors.Join(fmt.Errorf("timed out after %s", p.rt.Timeout), r.err), failure}
	}
	return r.emitted, r.err
}

// park returns nil, and so lets the message be acked, only once it is stored.
func (p *Pipeline) park(msg *message.Message, d *delivery, cause error) error {
	ctx := msg.Context()
	for failures := 1; ; failures++ {
		id, err := p.store(msg, d, cause)
		if err == nil {
			p.observe(Parked, d)
			// Not the cause, which may quote the payload.
			p.rt.Log.Error("message parked; see dead-letters show", "consumer", p.consumer.Name, "deadLetter", id)
			return nil
		}
		p.wait(d, fmt.Errorf("park a message: %w", err))
		if !pause.Backoff(ctx, failures) {
			return ctx.Err()
		}
	}
}

// store takes one of the consumer's slots, so that a flood of bad messages starves no one else.
func (p *Pipeline) store(msg *message.Message, d *delivery, cause error) (id int64, err error) {
	ctx := msg.Context()
	select {
	case p.slots <- struct{}{}:
		defer func() { <-p.slots }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	return deadletter.Park(ctx, p.rt.DB, p.consumer.Name, d.id, msg, cause, max(d.attempts, 1))
}

// stall follows the messages of one consumer that are waiting out an outage.
type stall struct {
	mu       sync.Mutex
	waiting  int
	loggedAt time.Time
}

// wait counts an outage and reports it. It logs it for one message in every few seconds.
func (p *Pipeline) wait(d *delivery, err error) {
	p.observe(Waited, d)
	p.stall.mu.Lock()
	defer p.stall.mu.Unlock()
	if !d.waiting {
		d.waiting = true
		p.stall.waiting++
	}
	if p.rt.Stalled != nil {
		p.rt.Stalled(p.consumer.Name, err)
	}
	if time.Since(p.stall.loggedAt) >= 5*time.Second {
		p.stall.loggedAt = time.Now()
		p.rt.Log.Warn("waiting out an outage", "consumer", p.consumer.Name, "error", err)
	}
}

func (p *Pipeline) endWait(d *delivery) {
	if !d.waiting {
		return
	}
	p.stall.mu.Lock()
	defer p.stall.mu.Unlock()
	p.stall.waiting--
	if p.stall.waiting == 0 && p.rt.Stalled != nil {
		p.rt.Stalled(p.consumer.Name, nil)
	}
}
