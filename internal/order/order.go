// Package order hands a router many messages at once, but each key's in order.
// Watermill's subscribers deliver one for each partition or queue, and its router keeps no order at all.
package order

import (
	"context"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/idempotency"
)

// Lines keeps a line of messages for each ordering key. It is a Watermill subscriber with one subscription.
//
// A message is delivered when it is the first of its line. One that may share a transaction is delivered
// sooner: as soon as the message ahead of it has its place in one.
type Lines struct {
	ctx     context.Context
	close   func()
	out     chan *message.Message
	sending sync.RWMutex // keeps out from being closed under a worker

	mu      sync.Mutex
	last    map[Key]*Turn
	ready   []*Turn // those that may be delivered, and have no worker yet
	workers int     // those that are not held up
}

// Key names a line.
type Key struct {
	// Source is the context of the messages that came together, such as in one session with a broker.
	// When it ends they all come again, so no other message waits for them.
	Source context.Context

	// Name is the ordering key. Without one, a message waits for no other.
	Name string
}

// Turn is a message in its line. Set the exported fields, and give it to [Lines.Add].
type Turn struct {
	Key     Key
	Message *message.Message

	// Follows says that the message may share a transaction with those ahead of it.
	Follows bool

	// Done is called once, before the next message has its turn. acked is false if the source or the lines ended first.
	Done func(acked bool)

	lines         *Lines
	ctx           context.Context // the message's, as it was added
	ahead, behind *Turn
	delivered     bool
	place         *idempotency.Place // is set until the message behind has followed it
	moved         chan struct{}      // wakes Await
}

// New returns lines that deliver until ctx ends or they are closed.
func New(ctx context.Context) *Lines {
	l := &Lines{out: make(chan *message.Message), last: map[Key]*Turn{}}
	l.ctx, l.close = context.WithCancel(ctx)
	context.AfterFunc(l.ctx, func() {
		l.sending.Lock()
		defer l.sending.Unlock()
		close(l.out)
	})
	return l
}

// Subscribe implements message.Subscriber.
func (l *Lines) Subscribe(context.Context, string) (<-chan *message.Message, error) {
	return l.out, nil
}

// Close implements message.Subscriber.
func (l *Lines) Close() error {
	l.close()
	return nil
}

// Add puts a message at the end of its line.
func (l *Lines) Add(t *Turn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	t.lines = l
	t.ctx = t.Message.Context()
	if t.Key.Name != "" {
		if t.ahead = l.last[t.Key]; t.ahead != nil {
			t.ahead.behind = t
		}
		l.last[t.Key] = t
	}
	l.move(t)
}

// move delivers a message, or wakes it, if it may go on. The caller holds mu.
func (l *Lines) move(t *Turn) {
	switch {
	case t == nil || !t.mayGo(t.Follows):
	case !t.delivered:
		t.delivered = true
		l.ready = append(l.ready, t)
		l.startWorker()
	case t.moved != nil:
		close(t.moved)
		t.moved = nil
	}
}

func (t *Turn) mayGo(follow bool) bool { return t.ahead == nil || follow && t.ahead.place != nil }

// remove takes a finished message out of its line. The caller holds mu.
func (l *Lines) remove(t *Turn) {
	switch {
	case t.behind != nil:
		t.behind.ahead = t.ahead
	case t.ahead != nil:
		l.last[t.Key] = t.ahead
	default:
		delete(l.last, t.Key)
	}
	if t.ahead != nil {
		t.ahead.behind = t.behind
	}
	l.move(t.behind)
}

// Await returns nil once the message is the first of its line, or ctx has ended. With follow, it may return
// sooner: with the place of the message ahead, which must then commit first or in the same transaction.
func (t *Turn) Await(ctx context.Context, follow bool) (after *idempotency.Place) {
	t.lines.mu.Lock()
	defer t.lines.mu.Unlock()
	for !t.mayGo(follow) && ctx.Err() == nil {
		moved := make(chan struct{})
		t.moved = moved
		t.lines.mu.Unlock()
		select {
		case <-moved:
		case <-ctx.Done():
		}
		t.lines.mu.Lock()
	}
	if t.ahead != nil && ctx.Err() == nil {
		after = t.ahead.place
		t.ahead.place = nil
	}
	return after
}

// Lead lets the next message follow this one, which has a place in a transaction. Nil takes that back.
func (t *Turn) Lead(place *idempotency.Place) {
	t.lines.mu.Lock()
	defer t.lines.mu.Unlock()
	t.place = place
	t.lines.move(t.behind)
}

// Behind returns the contexts of up to limit messages that stand behind this one, in their order.
func (t *Turn) Behind(limit int) (contexts []context.Context) {
	t.lines.mu.Lock()
	defer t.lines.mu.Unlock()
	for next := t.behind; next != nil && len(contexts) < limit; next = next.behind {
		contexts = append(contexts, next.ctx)
	}
	return contexts
}
