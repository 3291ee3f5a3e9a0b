package backend

import (
	"context"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/event"
)

// A window is full at this many unfinished messages, unless it has another size, or at this many bytes of them.
const (
	WindowMessages = 2000
	WindowBytes    = 16 << 20
)

// LargestWindow is within what AMQP can prefetch.
const LargestWindow = 50_000

// Delivery is a message on its way from a broker. Its context ends if the broker takes it back.
type Delivery struct {
	Message *message.Message
	At      time.Time // when it came from the broker
	Ack     func()
	Origin  Origin

	// BeforeStart says that the message is dated before the time at which its group started. It is only to be acked.
	BeforeStart bool
}

// Origin is what a broker knows of a message's order. It is zero for one that came through a queue, with its ordering key or none.
type Origin struct {
	// Partition names the part of the topic within which the broker keeps order, if the topic has parts.
	Partition string

	// OnlyRouted says that the message's key is a routing key that is not known to be an ordering key.
	OnlyRouted bool
}

// NewDeliveries returns a channel for windows of a size. It has room for the messages of one
// that has ended and of the next, so that a backend never waits to add to a [Window].
func NewDeliveries(window int) chan Delivery { return make(chan Delivery, 2*window) }

// WindowOf returns the size that a channel was made for.
func WindowOf(out chan<- Delivery) int { return cap(out) / 2 }

// Window holds the messages that have been taken from the broker and are not finished, and bounds them.
type Window struct {
	ctx context.Context
	out chan<- Delivery

	mu              sync.Mutex
	changed         *sync.Cond
	messages, bytes int
	ended           bool // No ack is passed on after this.
}

// NewWindow returns a window that lasts until ctx ends. The broker will then deliver its messages again.
func NewWindow(ctx context.Context, out chan<- Delivery) *Window {
	w := &Window{ctx: ctx, out: out}
	w.changed = sync.NewCond(&w.mu)
	context.AfterFunc(ctx, w.wake)
	return w
}

// AwaitRoom blocks while the window is full. It reports false once the window has ended.
func (w *Window) AwaitRoom() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.ctx.Err() == nil && w.full() {
		w.changed.Wait()
	}
	return w.ctx.Err() == nil
}

// Full reports whether AwaitRoom would block.
func (w *Window) Full() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.full()
}

func (w *Window) full() bool { return w.messages >= WindowOf(w.out) || w.bytes >= WindowBytes }

// Add passes msg on, and calls acked when it is acked.
func (w *Window) Add(msg *message.Message, acked func()) { w.AddFrom(Origin{}, msg, acked) }

// AddFrom is [Window.Add] for a broker that has partitions or routing keys.
func (w *Window) AddFrom(origin Origin, msg *message.Message, acked func()) {
	size := event.Weight(msg)
	w.mu.Lock()
	w.messages++
	w.bytes += size
	w.mu.Unlock()

	ack := func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if !w.ended {
			acked()
		}
		w.messages--
		w.bytes -= size
		if !w.full() {
			w.changed.Broadcast()
		}
	}
	msg.SetContext(w.ctx)
	select {
	case w.out <- Delivery{Message: msg, At: time.Now(), Ack: ack, Origin: origin}:
	case <-w.ctx.Done():
	}
}

// Wait returns when every message is acked, or the window has ended.
func (w *Window) Wait() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.ctx.Err() == nil && w.messages > 0 {
		w.changed.Wait()
	}
	w.ended = w.ctx.Err() != nil
}

// WaitFor reports whether every message is acked within a time.
func (w *Window) WaitFor(limit time.Duration) bool {
	ctx, cancel := context.WithTimeout(w.ctx, limit)
	defer cancel()
	defer context.AfterFunc(ctx, w.wake)()
	w.mu.Lock()
	defer w.mu.Unlock()
	for ctx.Err() == nil && w.messages > 0 {
		w.changed.Wait()
	}
	return w.messages == 0
}

func (w *Window) wake() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.changed.Broadcast()
}
