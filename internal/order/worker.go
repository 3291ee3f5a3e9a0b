package order

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/pause"
)

// A worker is a goroutine that delivers messages, one after another. Each message in flight
// also has a goroutine in the router, and thousands of those would cost more than they gain.
const (
	maxWorkers = 1000 // That is two full batches: one that commits, and the next.

	// A worker that waits this long for an ack is replaced, so slow messages hold up no others.
	heldUpAfter = time.Second
)

// startWorker starts a worker if there is work and room for one. The caller holds mu.
func (l *Lines) startWorker() {
	if len(l.ready) == 0 || l.workers == maxWorkers {
		return
	}
	l.workers++
	go l.work(l.takeReady())
}

func (l *Lines) takeReady() *Turn {
	t := l.ready[0]
	l.ready[0] = nil
	l.ready = l.ready[1:]
	return t
}

func (l *Lines) work(t *Turn) {
	heldUp := time.AfterFunc(heldUpAfter, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.workers--
		l.startWorker()
	})
	for ; t != nil; t = l.next(t, heldUp) {
		t.Done(l.deliver(t.Message))
	}
}

// next returns the worker's next message, or nil if it should stop.
func (l *Lines) next(finished *Turn, heldUp *time.Timer) *Turn {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.remove(finished)
	if replaced := !heldUp.Stop(); replaced {
		return nil
	}
	if len(l.ready) == 0 {
		l.workers--
		return nil
	}
	heldUp.Reset(heldUpAfter)
	return l.takeReady()
}

// deliver sends a message again after a nack, since requeueing would reorder its key.
// Once the router has the message, it waits for the answer even if the message's context ends.
func (l *Lines) deliver(msg *message.Message) (acked bool) {
	ctx, cancel := context.WithCancel(msg.Context())
	defer cancel()
	for l.send(ctx, msg) {
		select {
		case <-msg.Acked():
			return true
		case <-msg.Nacked():
			msg = msg.Copy()
			pause.For(ctx, 50*time.Millisecond)
		case <-l.ctx.Done():
			return isAcked(msg)
		}
	}
	return false
}

func (l *Lines) send(ctx context.Context, msg *message.Message) (sent bool) {
	l.sending.RLock()
	defer l.sending.RUnlock()
	if ctx.Err() != nil || l.ctx.Err() != nil {
		return false
	}
	msg.SetContext(ctx)
	select {
	case l.out <- msg:
		return true
	case <-ctx.Done():
	case <-l.ctx.Done():
	}
	return false
}

func isAcked(msg *message.Message) bool {
	select {
	case <-msg.Acked():
		return true
	default:
		return false
	}
}
