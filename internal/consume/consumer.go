// Package consume takes a message from its delivery to its ack.
//
//	broker ─┐
//	stored ─┼─> decode ─> its key's line ─> Watermill router: deliver ─> the owner's middleware ─> idempotency ─> handler
//	replay ─┘
//
// Start reading at deliver.go, which says what can become of a message.
package consume

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/sync/semaphore"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/order"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
)

// Consumer is one of the owner's consumers, running.
type Consumer struct {
	rt      *Runtime
	db      *postgres.DB
	spec    handlers.Consumer // as the owner wrote it
	options handlers.Options  // with the defaults filled in

	decoder  *decoder
	lines    *order.Lines
	gate     *gate
	observer *observer
	stopped  chan struct{}

	// These bound the decoded events in memory. Stored messages have their own, since others may be waiting for them.
	brokerBytes, storedBytes *semaphore.Weighted

	usage    usage
	types    knownTypes
	declared []emit.Declaration

	// resetAt is the last reset of its read model that its sources know of.
	resetAt atomic.Pointer[time.Time]

	// Deliveries are numbered as they arrive. Those up to neverParked have no dead letter.
	arrivals, neverParked atomic.Int64
}

// Start runs a consumer's router, until [Consumer.Stop].
func (rt *Runtime) Start(spec handlers.Consumer) *Consumer {
	options := rt.withDefaults(spec)
	observer := newObserver(rt, spec)
	db := cmp.Or(rt.OwnDB[spec.Name], rt.DB)
	c := &Consumer{
		rt:          rt,
		db:          db,
		spec:        spec,
		options:     options,
		decoder:     rt.decoderOf(spec),
		lines:       order.New(context.Background()),
		gate:        newGate(db, spec, options.Concurrency, rt.pacerOf(db, spec), observer),
		observer:    observer,
		declared:    emit.Declare(spec.Emits),
		stopped:     make(chan struct{}),
		brokerBytes: semaphore.NewWeighted(backend.WindowBytes),
		storedBytes: semaphore.NewWeighted(backend.WindowBytes),
	}
	c.resetAt.Store(&time.Time{})
	if callsProvider(spec) && spec.Options.Concurrency == 0 {
		c.gate.startSlowly()
	}
	router := c.router()
	go func() {
		defer close(c.stopped)
		_ = router.Run(context.Background()) // It ends with the lines, which cannot fail.
	}()
	return c
}

// router acks a message when its handler returns nil, which is once it is applied, skipped, parked or stored to wait.
func (c *Consumer) router() *message.Router {
	quiet := map[slog.Level]slog.Level{slog.LevelInfo: slog.LevelDebug}
	log := routerLog{watermill.NewSlogLoggerWithLevelMapping(c.rt.log(), quiet)}
	router, _ := message.NewRouter(message.RouterConfig{CloseTimeout: 3 * time.Second}, log) // This config is valid.

	router.AddMiddleware(c.deliver)
	if owners := slices.Concat(c.rt.Middleware, c.options.Middleware); len(owners) > 0 || c.rt.Guard != nil {
		router.AddMiddleware(c.onACopy)
		router.AddMiddleware(owners...)
	}
	router.AddMiddleware(recordResult, c.idempotency())

	// There is no publisher, because emitted events go to the outbox.
	router.AddHandler(c.spec.Name, c.spec.Topic, c.lines, "", nil, c.handle)
	return router
}

// Drain lets no further try start, and waits for the running ones or for ctx.
// Messages that it holds back are neither acked nor failed.
func (c *Consumer) Drain(ctx context.Context) { c.gate.drain(ctx) }

// Stop ends the router. End the contexts of its messages first.
func (c *Consumer) Stop() {
	_ = c.lines.Close() // It cannot fail.
	<-c.stopped
}

// routerLog leaves out the router's two lines for each message, which cost time even when they are not
// written. It also leaves out the router's complaint that its subscription has ended, which is how it is stopped.
type routerLog struct{ watermill.LoggerAdapter }

func (routerLog) Trace(string, watermill.LogFields) {}

func (l routerLog) Error(text string, err error, fields watermill.LogFields) {
	if fields != nil {
		l.LoggerAdapter.Error(text, err, fields)
	}
}
