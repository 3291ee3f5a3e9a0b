package consume

import (
	"cmp"
	"context"
	"log/slog"
	"math"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/ledger"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// Runtime is what a service's consumers share. Only DB is required. Set the fields before the first use.
type Runtime struct {
	DB *postgres.DB

	// OwnDB holds the consumers' shares of the connections, by name. One that has none uses DB.
	OwnDB map[string]*postgres.DB

	// Service is part of every id that a handler emits or mints.
	Service string

	// Consumers are all that the service has. One does not take a type that is spelt like another's own.
	Consumers []handlers.Consumer

	// Emits is all that the service declares. Ledger, if set, has accepted this build.
	Emits  []handlers.Emission
	Ledger *ledger.Ledger

	// Formats holds the format of each topic that does not have the default one.
	Formats map[string]event.Format

	// These are the defaults of each consumer's options.
	MaxAttempts int           // Default 5.
	Timeout     time.Duration // Default 30 s.
	Concurrency int           // Default 8. It is not for a consumer that calls a provider.

	// Middleware wraps every consumer, outside the consumer's own.
	Middleware []message.HandlerMiddleware

	Log     *slog.Logger // gets failures and outages, but no payloads
	System  string       // names the broker in traces, such as kafka or rabbitmq
	Observe func(Report) // gets every outcome
	Health  *Health      // hears why a consumer's messages are waiting

	// Hooks are those of the service's modules.
	Hooks []handlers.Hooks

	// The rest are for the test kit and the demo.

	// Guard wraps or replaces a consumer's idempotency middleware.
	Guard func(c handlers.Consumer, standard message.HandlerMiddleware) message.HandlerMiddleware

	// ClockAhead is added to the time that handlers see.
	ClockAhead time.Duration

	// SkipPauses lets a pause in the process pass at once, while nothing runs.
	SkipPauses bool

	// OutagesInProcess never stores a message for an outage. Neither it nor SkipPauses has a breaker.
	OutagesInProcess bool

	// Unpaced keeps no rate.
	Unpaced bool

	// Turns is how many waiting keys a consumer runs at once. Default 64.
	Turns int

	// Gather lets a consumer's first shared transaction take this many of the messages that [Consumer.Run] is given.
	Gather int
}

func (rt *Runtime) log() *slog.Logger { return cmp.Or(rt.Log, slog.Default()) }

// around runs a step inside the modules' hooks, of which the first is outermost.
func around(ctx context.Context, hooks []handlers.Hooks, step handlers.Step, run func() error) error {
	for i, h := range hooks {
		if h.Around != nil {
			return h.Around(ctx, step, func() error { return around(ctx, hooks[i+1:], step, run) })
		}
	}
	return run()
}

// callConcurrency is the default for a consumer that calls a provider. A call holds no connection.
const callConcurrency = 64

func callsProvider(c handlers.Consumer) bool {
	return slices.ContainsFunc(c.Handlers, func(h job.Handler) bool { return h.Call != nil })
}

func (rt *Runtime) withDefaults(c handlers.Consumer) handlers.Options {
	o := c.Options
	if callsProvider(c) {
		o.Concurrency = cmp.Or(o.Concurrency, callConcurrency)
	}
	o.Timeout = cmp.Or(o.Timeout, rt.Timeout, 30*time.Second)
	if o.Retry.MaxAge > 0 {
		o.MaxAttempts = cmp.Or(o.MaxAttempts, math.MaxInt32)
	}
	o.MaxAttempts = cmp.Or(o.MaxAttempts, rt.MaxAttempts, 5)
	o.Retry.Longest = cmp.Or(o.Retry.Longest, 64*o.Retry.First, pause.Longest)
	o.Retry.First = cmp.Or(o.Retry.First, pause.First)
	o.ProviderKeyLifetime = cmp.Or(o.ProviderKeyLifetime, 24*time.Hour)
	o.MaxWaiting = cmp.Or(o.MaxWaiting, 1_000_000)
	o.Concurrency = cmp.Or(o.Concurrency, rt.Concurrency, 8)
	o.BatchSize = cmp.Or(o.BatchSize, 500)
	o.Window = cmp.Or(o.Window, backend.WindowMessages)
	o.FailureThreshold = cmp.Or(o.FailureThreshold, 5)
	return o
}

// firstInTurn is the size at which shared transactions of plain handlers start, since each takes its own round trips.
const firstInTurn = 32

func (c *Consumer) schedulerOptions() scheduler.Options {
	o := scheduler.Options{
		Handlers:         len(c.spec.Handlers),
		Concurrency:      c.options.Concurrency,
		BatchSize:        max(c.options.BatchSize, c.rt.Gather),
		FirstBatch:       max(firstInTurn, c.rt.Gather),
		Turns:            cmp.Or(c.rt.Turns, 64),
		CallInterval:     c.store.rate.Interval,
		MaxAttempts:      c.options.MaxAttempts,
		FailureThreshold: c.options.FailureThreshold,
		FirstRetry:       c.options.Retry.First,
		LongestRetry:     c.options.Retry.Longest,
		MaxAge:           c.options.Retry.MaxAge,
		HoldKey:          c.options.HoldKey,
		SkipParked:       c.options.SkipParked,
		OutagesInProcess: c.rt.OutagesInProcess,
	}
	if slices.ContainsFunc(c.spec.Handlers, func(h job.Handler) bool { return h.Batch }) {
		o.FirstBatch = o.BatchSize
	}
	if o.OutagesInProcess || c.rt.SkipPauses {
		o.FailureThreshold = math.MaxInt
	}
	return o
}
