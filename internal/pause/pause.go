// Package pause waits between tries, and stops waiting when a context ends.
package pause

import (
	"context"
	"math/rand/v2"
	"time"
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

// Backoff waits 100 ms after the first failure and twice as long after each
// further one, up to 3 s, so that the end of an outage is noticed soon. Up to
// a tenth more is added to spread out callers that failed together.
func Backoff(ctx context.Context, failures int) bool {
	d := min(100*time.Millisecond<<min(max(failures-1, 0), 5), 3*time.Second)
	return For(ctx, d+rand.N(d/10))
}
