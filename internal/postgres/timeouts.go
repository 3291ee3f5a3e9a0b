package postgres

import (
	"context"
	"fmt"
	"time"
)

const (
	// DefaultTimeout is the longest that a caller spends in one transaction, unless it says otherwise.
	DefaultTimeout = 10 * time.Second

	// ServerGrace is how much longer the server waits. It then ends a statement, or
	// an idle transaction, which frees the locks of a frozen process.
	ServerGrace = 5 * time.Second

	// Promptly is the limit for what a healthy server answers at once.
	Promptly = 5 * time.Second

	maxLockWait = 5 * time.Second
)

type timeoutKey struct{}

// WithTimeout returns a context whose transactions have this timeout in place of their [DB]'s.
func WithTimeout(ctx context.Context, timeout time.Duration) context.Context {
	return context.WithValue(ctx, timeoutKey{}, timeout)
}

// TimeoutOf returns what [WithTimeout] was given, or 0.
func TimeoutOf(ctx context.Context) time.Duration {
	timeout, _ := ctx.Value(timeoutKey{}).(time.Duration)
	return timeout
}

// SetTimeouts returns the statements that hold the server to a caller's timeout. set is SET or SET LOCAL.
// The wait for a lock is shorter than that timeout, so that it is never taken for a slow handler.
func SetTimeouts(set string, timeout time.Duration) string {
	limit := (timeout + ServerGrace).Milliseconds()
	lockWait := max(min(timeout/2, maxLockWait).Milliseconds(), 1)
	return fmt.Sprintf(`%[1]s statement_timeout = %[2]d; %[1]s idle_in_transaction_session_timeout = %[2]d; %[1]s lock_timeout = %[3]d;`,
		set, limit, lockWait)
}

type (
	migratingKey struct{}
	unwatchedKey struct{}
)

// Migrating returns a context for migrations. On our own pools its statements may take an hour, and may end their transaction.
func Migrating(ctx context.Context) context.Context {
	return context.WithValue(WithTimeout(ctx, time.Hour), migratingKey{}, true)
}

// IsMigrating reports whether ctx comes from [Migrating].
func IsMigrating(ctx context.Context) bool { return ctx.Value(migratingKey{}) != nil }

// Unwatched returns a context whose end need not interrupt a running statement. That spares lib/pq a
// goroutine for each statement. Set a statement_timeout instead. A context that adds a deadline is watched again.
func Unwatched(ctx context.Context) context.Context {
	return context.WithValue(ctx, unwatchedKey{}, ctx.Done())
}

// IsUnwatched reports whether ctx comes from [Unwatched].
func IsUnwatched(ctx context.Context) bool {
	done, ok := ctx.Value(unwatchedKey{}).(<-chan struct{})
	return ok && done == ctx.Done()
}
