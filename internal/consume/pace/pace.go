// Package pace spaces a consumer's calls to a provider: by a rate that is given, or by the provider's refusals.
package pace

import (
	"context"
	"time"

	"example.com/millrace/internal/pause"
)

// Pacer is one consumer's pace on one replica.
type Pacer interface {
	// Await returns when a call may start. A call that is no longer wanted gives up its place, with that error.
	Await(ctx context.Context, wanted func() error) (tell func(Answer), err error)
}

// Answer is what the end of a call shows about its provider's limit. Most calls have none to tell.
type Answer int

const (
	// Refused means that the call came too soon.
	Refused Answer = iota + 1
	// Relented means that the provider has taken a message that it had refused.
	Relented
)

// slack is how far calls may catch up after a sleep that has lasted too long.
const slack = 5 * time.Millisecond

// line holds the calls that wait, in their order.
type line struct {
	first chan struct{} // has a value while a call is the first
	next  time.Time     // when that call may start; only it may touch this
}

func newLine() line { return line{first: make(chan struct{}, 1)} }

// pass waits until the call is the first, and then until its moment. plan returns the interval to the call after it, and may move next.
func (l *line) pass(ctx context.Context, wanted func() error, plan func() (time.Duration, error)) error {
	select {
	case l.first <- struct{}{}:
		defer func() { <-l.first }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := wanted(); err != nil {
		return err
	}
	if earliest := time.Now().Add(-slack); l.next.Before(earliest) {
		l.next = earliest
	}
	interval, err := plan()
	if err != nil {
		return err
	}
	if wait := time.Until(l.next); wait > 0 && !pause.For(ctx, wait) {
		return ctx.Err()
	}
	l.next = l.next.Add(interval)
	return wanted()
}
