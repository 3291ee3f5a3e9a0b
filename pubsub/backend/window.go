package backend

import (
	"context"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/event"
)

// A window is full at this many unfinished messages, or bytes of them.
const (
	WindowMessages = 2000
	WindowBytes    = 16 << 20
)

// Window delivers many messages at once, but one at a time per ordering key.
// Watermill's subscribers deliver one per partition or queue, and its router
// keeps no order at all.
type Window struct {
	ctx     context.Context
	out     chan<- *message.Message
	running sync.WaitGroup

	keyOf    KeyFunc       // nil to go by the broker's key
	enqueued chan struct{} // is closed once every message that has been added has its place

	mu              sync.Mutex
	room            *sync.Cond
	behind          map[string][]entry // for each key in flight, those that wait for it
	ready           []entry            // the first of each key that has not been delivered yet
	couriers        int                // those that are not held up
	messages, bytes int
}

type entry struct {
	msg   *message.Message
	size  int
	acked func()
	Arrival
}

// Arrival is what a window knows of a message that it delivers.
type Arrival struct {
	Key string    // what the window ordered it by, or empty
	At  time.Time // when it came from the broker

	window *Window
}

// Behind returns up to limit of the messages that wait for this one, in order. They may be
// used until this one is acked. One that has been acked by then is not delivered.
func (a Arrival) Behind(limit int) (msgs []*message.Message) {
	if a.window == nil {
		return nil
	}
	a.window.mu.Lock()
	defer a.window.mu.Unlock()
	queue := a.window.behind[a.Key]
	for _, e := range queue[:min(len(queue), limit)] {
		if !isAcked(e.msg) {
			msgs = append(msgs, e.msg)
		}
	}
	return msgs
}

type arrivalKey struct{}

// ArrivalOf finds the arrival in the context of a message that came through a window.
func ArrivalOf(ctx context.Context) (Arrival, bool) {
	arrival, ok := ctx.Value(arrivalKey{}).(Arrival)
	return arrival, ok
}

// KeyFunc returns a message's ordering key. It may take its time, until ctx ends.
type KeyFunc func(context.Context, *message.Message) string

type keyFuncKey struct{}

// WithOrderingKey returns a context in which a subscription orders messages by keyOf, and not by the broker's key.
func WithOrderingKey(ctx context.Context, keyOf KeyFunc) context.Context {
	return context.WithValue(ctx, keyFuncKey{}, keyOf)
}

// NewWindow returns a window that delivers until ctx ends. That also ends the
// contexts of the messages in flight, which the broker will deliver again.
func NewWindow(ctx context.Context, out chan<- *message.Message) *Window {
	w := &Window{ctx: ctx, out: out, behind: map[string][]entry{}}
	w.keyOf, _ = ctx.Value(keyFuncKey{}).(KeyFunc)
	w.room = sync.NewCond(&w.mu)
	context.AfterFunc(ctx, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.room.Broadcast()
	})
	return w
}

// AwaitRoom blocks while the window is full. It reports false once the window has ended.
func (w *Window) AwaitRoom() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.ctx.Err() == nil && w.full() {
		w.room.Wait()
	}
	return w.ctx.Err() == nil
}

// Full reports whether AwaitRoom would block.
func (w *Window) Full() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.full()
}

func (w *Window) full() bool { return w.messages >= WindowMessages || w.bytes >= WindowBytes }

// Add delivers msg after the earlier ones of its key, and calls acked when it is acked.
func (w *Window) Add(msg *message.Message, acked func()) {
	e := entry{msg, event.Weight(msg), acked, Arrival{At: time.Now(), window: w}}
	w.mu.Lock()
	w.messages++
	w.bytes += e.size
	w.mu.Unlock()
	if w.keyOf == nil {
		w.enqueue(msg.Metadata[event.Key], e)
		return
	}

	// The keys are worked out side by side, but the messages take their places in turn.
	enqueued := make(chan struct{})
	w.mu.Lock()
	previous := w.enqueued
	w.enqueued = enqueued
	w.mu.Unlock()
	w.running.Go(func() {
		defer close(enqueued)
		key := w.keyOf(w.ctx, msg)
		if previous != nil {
			<-previous
		}
		w.enqueue(key, e)
	})
}

func (w *Window) enqueue(key string, e entry) {
	if key == "" {
		// Only copies wait for each other, so that of two in conflict the first wins.
		envelope, _ := event.Read(e.msg)
		key = envelope.ID
	}
	e.Key = key
	w.mu.Lock()
	defer w.mu.Unlock()
	if queue, busy := w.behind[key]; busy && key != "" {
		w.behind[key] = append(queue, e)
		return
	}
	w.behind[key] = nil
	w.ready = append(w.ready, e)
	w.hire()
}

// Wait returns when every message is acked, or the window has ended.
func (w *Window) Wait() { w.running.Wait() }
