package handlers

import (
	"context"
	"database/sql"
	"log/slog"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Outcome is what became of a message, or of one attempt at it.
type Outcome string

// A message ends as one of the first four. The others are tries on the way.
const (
	Applied   Outcome = "applied"
	Duplicate Outcome = "duplicate"
	Ignored   Outcome = "ignored" // of a type that the consumer does not handle
	Parked    Outcome = "parked"
	Retried   Outcome = "retried" // the handler failed, and will run again
	Waited    Outcome = "waited"  // an outage or a lock was in the way
)

// Runtime runs consumers and routes. Set its fields before the first use.
type Runtime struct {
	DB          *sql.DB
	Service     string // part of every emitted event's id
	MaxAttempts int
	Timeout     time.Duration // for one call of a handler
	Concurrency int           // the most connections that one consumer, or the API, uses at once
	Log         *slog.Logger

	// Retention is how long HTTP keys are kept. Without it, a request that is
	// repeated after a restore mints other ids.
	Retention time.Duration

	// System names the broker in traces, such as kafka or rabbitmq. Optional.
	System string

	// Stalled, if set, hears why a consumer's messages are waiting, and nil once none is.
	Stalled func(consumer string, cause error)

	// Observe, if set, gets every outcome, with the time that the last try took.
	Observe func(consumer string, outcome Outcome, took time.Duration)

	// Committed, if set, is called after each commit that may have filled the outbox.
	Committed func()

	// Guard, if set, wraps or replaces a consumer's idempotency middleware. It
	// is for injecting faults, and for showing what happens without it.
	Guard func(c Consumer, standard message.HandlerMiddleware) message.HandlerMiddleware

	// Each attempt holds this for reading, and Drain takes it for good.
	open sync.RWMutex
}

// Drain lets no further attempt start, and waits for the running ones or for ctx.
// Messages that it held back are neither acked nor failed.
func (rt *Runtime) Drain(ctx context.Context) {
	drained := make(chan struct{})
	go func() {
		rt.open.Lock()
		close(drained)
	}()
	select {
	case <-drained:
	case <-ctx.Done():
	}
}

func (rt *Runtime) draining() bool {
	if !rt.open.TryRLock() {
		return true
	}
	rt.open.RUnlock()
	return false
}

func (rt *Runtime) committed() {
	if rt.Committed != nil {
		rt.Committed()
	}
}
