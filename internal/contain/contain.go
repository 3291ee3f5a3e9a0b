// Package contain calls code that may panic, end its goroutine or never return.
package contain

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
)

// Panic is the error of a call that panicked.
type Panic struct {
	Text  string
	Stack string
}

func (p Panic) Error() string { return "panic: " + p.Text }

// PanicOf takes what recover has returned. Call it in the deferred function, which still has the stack.
func PanicOf(cause any) Panic { return Panic{fmt.Sprint(cause), string(debug.Stack())} }

// errGoexit is for code that calls runtime.Goexit, as testify's require does.
var errGoexit = errors.New("the handler ended its goroutine without returning")

// Call gives run a goroutine of its own. If ctx ends first, it leaves that goroutine behind, and returns the cause.
func Call[T any](ctx context.Context, run func() (T, error)) (T, error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		r := result{err: errGoexit} // This stands unless run returns or panics.
		defer func() {
			if cause := recover(); cause != nil {
				r.err = PanicOf(cause)
			}
			done <- r
		}()
		r.value, r.err = run()
	}()
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
		return *new(T), context.Cause(ctx)
	}
}

// Do is [Call] for a function that has no result.
func Do(ctx context.Context, run func() error) error {
	_, err := Call(ctx, func() (struct{}, error) { return struct{}{}, run() })
	return err
}

// Wait calls wait, and gives up on it when ctx ends.
func Wait(ctx context.Context, wait func()) {
	_ = Do(ctx, func() error { // The error is ctx's.
		wait()
		return nil
	})
}
