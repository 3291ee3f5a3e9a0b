package engine

import (
	"cmp"
	"context"
	"database/sql"
	"log/slog"
	"math"
	"net/http"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/event"
)

// Outcome is what became of a message, or of one try at it.
type Outcome string

// A message ends as one of the first five. The others are tries on the way.
const (
	Applied   Outcome = "applied"
	Duplicate Outcome = "duplicate"
	Ignored   Outcome = "ignored" // The consumer does not handle its type, or a middleware let it go no further.
	Parked    Outcome = "parked"
	Discarded Outcome = "discarded" // It is a copy of a dead letter that an operator has discarded.
	Retried   Outcome = "retried"   // The handler failed, and will run again.
	Stored    Outcome = "stored"    // It waits in the database, and will run later.
	Waited    Outcome = "waited"    // An outage or a lock was in the way.
)

// Runtime runs consumers and routes. Set its fields before the first use.
type Runtime struct {
	// DB is PostgreSQL, with [Schemas] applied. Required.
	DB *sql.DB

	// Service is part of every id that a handler emits or mints.
	Service string

	// MaxAttempts is how often a failing handler runs before its message is parked. Default 5.
	MaxAttempts int

	// Timeout limits one call of a handler or a route. Default 30 s.
	Timeout time.Duration

	// Concurrency is the share of DB's connections that the API, and each consumer, may use at once. Default 8.
	Concurrency int

	// Retention is how long HTTP keys are kept. Without it, a request that is
	// repeated after a restore mints other ids.
	Retention time.Duration

	// Formats holds the format of each topic that does not have the default one.
	Formats map[string]event.Format

	// Middleware wraps every consumer, outside the consumer's own [Options.Middleware].
	Middleware []message.HandlerMiddleware

	// Authorize, if set, wraps every route but those with [RouteOptions.NoAPIToken].
	Authorize func(http.Handler) http.Handler

	// Log gets failures and outages, but no payloads. Default: slog's default.
	Log *slog.Logger

	// System names the broker in traces, such as kafka or rabbitmq. Optional.
	System string

	// Observe, if set, gets every outcome, with the time that the last try took.
	Observe func(consumer string, outcome Outcome, took time.Duration)

	// Note, if set, hears of what leaves no row behind: a message that no handler takes, and a failed try.
	Note func(Note)

	// Stalled, if set, hears why a consumer's messages are waiting, and nil once none is.
	Stalled func(consumer string, cause error)

	// Committed, if set, is called after each commit that may have filled the outbox.
	Committed func()

	// Guard, if set, wraps or replaces a consumer's idempotency middleware. It
	// is for injecting faults, and for showing what happens without it.
	Guard func(c Consumer, standard message.HandlerMiddleware) message.HandlerMiddleware

	// These are set by [StoreWaits] and [WatchForCrashes].
	waits Waits
	watch *crashWatch

	// Each try holds this for reading, and Drain takes it for good.
	open sync.RWMutex
}

func (rt *Runtime) share() int             { return cmp.Or(rt.Concurrency, 8) }
func (rt *Runtime) timeout() time.Duration { return cmp.Or(rt.Timeout, 30*time.Second) }
func (rt *Runtime) log() *slog.Logger      { return cmp.Or(rt.Log, slog.Default()) }

func (rt *Runtime) withDefaults(o Options) Options {
	o.Timeout = cmp.Or(o.Timeout, rt.timeout())
	if o.Retry.MaxAge > 0 {
		o.MaxAttempts = cmp.Or(o.MaxAttempts, math.MaxInt32)
	}
	o.MaxWaiting = cmp.Or(o.MaxWaiting, 1_000_000)
	o.MaxAttempts = cmp.Or(o.MaxAttempts, rt.MaxAttempts, 5)
	o.Concurrency = cmp.Or(o.Concurrency, rt.share())
	return o
}

// Drain lets no further try start, and waits for the running ones or for ctx.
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
