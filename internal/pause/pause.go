// Package pause waits between tries, and stops waiting when a context ends.
package pause

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"time"
)

// The pause after a first failure, and the longest. The end of an outage is noticed within that.
const (
	First   = 100 * time.Millisecond
	Longest = 3 * time.Second
)

// For waits for d. It reports false if ctx ended first.
func For(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return ctx.Err() == nil
	}
}

// Doubling returns the pause after some failures: first, and twice as long after each further
// one, up to longest. Up to a tenth more is added, to spread out callers that failed together.
func Doubling(first, longest time.Duration, failures int) time.Duration {
	d := first
	for n := 1; n < failures && d < longest; n++ {
		d *= 2
	}
	d = min(d, longest)
	return d + rand.N(d/10+1)
}

// Backoff waits for the usual pause after some failures. It reports false if ctx ended first.
func Backoff(ctx context.Context, failures int) bool {
	return For(ctx, Doubling(First, Longest, failures))
}

// Await repeats a step of the start until it succeeds or ctx ends, and then returns nil. It gives up on the
// third fatal error in a row: a connection that is cut during login looks like a refusal.
func Await(ctx context.Context, log *slog.Logger, step func(context.Context) error, fatal func(error) bool) error {
	for failures, refusals := 1, 0; ; failures++ {
		err := step(ctx)
		if err == nil || ctx.Err() != nil {
			return nil
		}
		if !fatal(err) {
			refusals = 0
			log.Warn("not ready, will try again", "error", err)
		} else if refusals++; refusals == 3 {
			return err
		}
		Backoff(ctx, failures)
	}
}
