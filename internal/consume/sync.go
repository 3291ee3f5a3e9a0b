package consume

import (
	"context"
	"sync/atomic"
)

// latch is a flag whose clearing can be waited for. The zero value is clear.
type latch struct {
	gate atomic.Pointer[chan struct{}] // nil while it is clear
}

func (l *latch) isSet() bool { return l.gate.Load() != nil }

func (l *latch) set(on bool) {
	if on == l.isSet() {
		return
	}
	if on {
		l.gate.CompareAndSwap(nil, new(make(chan struct{})))
	} else if gate := l.gate.Swap(nil); gate != nil {
		close(*gate)
	}
}

// cleared returns a channel that is closed once the latch is clear.
func (l *latch) cleared() <-chan struct{} {
	if gate := l.gate.Load(); gate != nil {
		return *gate
	}
	already := make(chan struct{})
	close(already)
	return already
}

func (l *latch) await(ctx context.Context) {
	if !l.isSet() {
		return
	}
	select {
	case <-l.cleared():
	case <-ctx.Done():
	}
}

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
