package consume

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/store/deadletter"
)

// workers is the router's subscriber. Each of its messages stands for one of the scheduler's runs, and
// the router gives it a goroutine. It has room for all that may run at once.
type workers chan *message.Message

func (w workers) Subscribe(context.Context, string) (<-chan *message.Message, error) { return w, nil }

func (workers) Close() error { return nil }

type runKey struct{}

func (w workers) hand(ctx context.Context, run *scheduler.Run) {
	w <- message.NewMessageWithContext(context.WithValue(ctx, runKey{}, run), "", nil)
}

// startRouter starts one that ends when its subscriber's channel is closed.
func (c *Consumer) startRouter() {
	c.workers = make(workers, c.options.Concurrency)
	quiet := map[slog.Level]slog.Level{slog.LevelInfo: slog.LevelDebug}
	log := routerLog{watermill.NewSlogLoggerWithLevelMapping(c.rt.log(), quiet)}
	router, _ := message.NewRouter(message.RouterConfig{CloseTimeout: stopTimeout}, log) // This config is valid.

	cfg := c.idempotencyConfig()
	owners := slices.Concat(c.rt.Middleware, c.options.Middleware)
	wrapped := len(owners) > 0 || c.rt.Guard != nil
	router.AddMiddleware(func(next message.HandlerFunc) message.HandlerFunc {
		return worker{c, cfg, next, wrapped}.work
	})
	if wrapped {
		router.AddMiddleware(c.onACopy)
		router.AddMiddleware(owners...)
	}
	router.AddMiddleware(recordResult, c.idempotency(cfg))

	// There is no publisher, because emitted events go to the outbox.
	router.AddHandler(c.spec.Name, c.spec.Topic, c.workers, "", nil, c.handle)
	go router.Run(context.Background()) //nolint:errcheck // Its subscriber cannot fail.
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

// worker is the router's outermost middleware.
type worker struct {
	*Consumer
	cfg     idempotency.Config
	next    message.HandlerFunc
	wrapped bool // The owner has middleware.
}

// try is one trip of a message through the owner's middleware and the transaction. It travels in the context.
type try struct {
	*delivery
	attempt int
	seat    *seat // is set if it passes through middleware to a shared transaction

	// These are for a handler that calls a provider.
	calls, skipped bool          // is what the transaction before the call has decided
	sinceFirstCall time.Duration // is zero unless an earlier one may have taken effect
	answer         any

	duplicate bool // is set in the transaction
	repeated  bool // is too: the message was applied before its read model was emptied

	// transacted is how the transaction ended, whatever a middleware makes of that. It is nil if none let it begin.
	transacted atomic.Pointer[scheduler.Result]
}

type tryKey struct{}

func tryOf(ctx context.Context) *try { return ctx.Value(tryKey{}).(*try) }

// work carries out a run, and gives it back to the scheduler.
func (w worker) work(carrier *message.Message) ([]*message.Message, error) {
	ctx := carrier.Context()
	run := ctx.Value(runKey{}).(*scheduler.Run)
	defer w.post(run)
	defer func() {
		if cause := recover(); cause != nil { // It is a hook's. The owner's other code has goroutines of its own.
			run.Results[0], run.RolledBack = w.failed(deliveryOf(run.Messages[0]), contain.PanicOf(cause)), true
		}
	}()

	started := time.Now()
	if len(run.Messages) == 1 {
		run.Results[0] = w.runAlone(ctx, deliveryOf(run.Messages[0]))
	} else {
		w.runTogether(ctx, run)
	}
	took := time.Since(started)
	for i := range run.Results {
		run.Results[i].Took = took
	}
	return nil, nil
}

// begin returns a message with a new try in its context.
func (w worker) begin(ctx context.Context, d *delivery) *message.Message {
	t := &try{delivery: d, attempt: d.state.Attempts + 1}
	d.Message.SetContext(context.WithValue(trace.ContextWithSpan(ctx, w.observer.spanOf(d)), tryKey{}, t))
	return d.Message
}

func (w worker) runAlone(ctx context.Context, d *delivery) scheduler.Result {
	if failure.IsOutage(d.err) {
		d.At = time.Now()
		w.readSome(ctx, []*delivery{d})
		if w.describe(d); d.err == nil { // The scheduler has yet to decide about it as it now reads.
			return scheduler.Result{}
		}
	}
	if d.isIgnored() {
		return w.forget(ctx, d)
	}
	if d.err != nil {
		return w.failed(d, d.err)
	}

	var r scheduler.Result
	step := handlers.Step{Consumer: w.spec.Name, Messages: []*message.Message{d.Message}}
	if err := around(ctx, w.rt.Hooks, step, func() error {
		r = w.route(w.begin(ctx, d))
		return r.Cause
	}); err != nil && r.Cause == nil {
		return w.failed(d, err)
	}
	return r
}

var errReturnedMessages = failure.Permanent(errors.New(
	"a middleware returned messages, which would not be published with the work; emit them from the handler"))

// route sends a message through the rest of the router's middleware, and says what became of it.
func (w worker) route(msg *message.Message) scheduler.Result {
	ctx := msg.Context()
	t := tryOf(ctx)
	returned, err := w.next(msg)
	if err == nil && len(returned) > 0 {
		err = errReturnedMessages
	}
	switch transacted := t.transacted.Load(); {
	case transacted != nil && failure.IsOutage(transacted.Cause): // No middleware can make an outage the message's end.
		return w.failed(t.delivery, transacted.Cause)
	case err != nil:
		return w.failed(t.delivery, failure.OfOwner(ctx, err))
	case transacted == nil:
		return scheduler.Result{Outcome: scheduler.Ignored}
	case transacted.Cause != nil: // A middleware has chosen to overlook the handler's error.
		return scheduler.Result{Outcome: scheduler.Ignored, Cause: transacted.Cause}
	default:
		return *transacted
	}
}

var errHeldBack = failure.Outage(errors.New("the consumer is paused or is shutting down, or the message was taken back"))

// failed says of what kind an error is. Some say nothing about the message, which is then simply unfinished.
func (w worker) failed(d *delivery, err error) scheduler.Result {
	// A format's server is called between two transactions, and never in one.
	if missing, ok := errors.AsType[emit.Unprepared](err); ok && d.prepared != missing.Topic {
		if err = missing.Prepare(w.life); err == nil {
			d.prepared = missing.Topic
			return scheduler.Result{}
		}
	}
	w.observer.panicked(d, err)
	r := scheduler.Result{Cause: err, Failure: scheduler.Error}
	delay, asked := failure.Delay(err)
	other, forOthers := errors.AsType[otherVersion](err)
	switch {
	case w.life.Err() != nil, errors.Is(err, errHeldBack), errors.Is(err, idempotency.ErrSentBack):
		return scheduler.Result{}
	case errors.Is(err, idempotency.ErrTooOld) && d.reread: // Most likely it was applied, and its marker pruned.
		return scheduler.Result{Outcome: scheduler.TooOld}
	case forOthers:
		r.Failure, r.Needs = scheduler.OtherVersion, other.eventType
	case failure.IsOutage(err) && asked:
		r.Failure, r.Delay = scheduler.Postponed, delay
	case failure.IsOutage(err):
		r.Failure = scheduler.Outage
	case errors.Is(err, errUnhandled):
		r.Failure = scheduler.Unhandled
	case errors.Is(err, errOutcomeUnknown), errors.Is(err, failure.ErrFatal):
		r.Failure = scheduler.Unsettled
	case failure.IsPermanent(err):
		r.Failure, r.ByOwner = scheduler.Permanent, failure.IsByOwner(err)
	}
	return r
}

// forget ends a message that turns out to hold nothing for the consumer. If it is replayed, its dead letter goes.
func (w worker) forget(ctx context.Context, d *delivery) scheduler.Result {
	if d.state.Replayed {
		if err := deadletter.Release(ctx, w.db, w.spec.Name, [][]byte{d.Digest()}); err != nil {
			return w.failed(d, failure.Outage(err))
		}
	}
	return scheduler.Result{Outcome: scheduler.Ignored}
}

// recordResult goes behind the owner's middleware, which may call it more than once.
func recordResult(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		t := tryOf(msg.Context())
		earlier := t.transacted.Load()
		if earlier != nil && errors.Is(earlier.Cause, idempotency.ErrSentBack) {
			return nil, earlier.Cause
		}
		_, err := next(msg)
		r := t.committed()
		switch {
		case earlier != nil && earlier.Cause == nil:
			r = *earlier
		case errors.Is(err, deadletter.ErrDiscarded): // Its transaction has been rolled back.
			r.Outcome = scheduler.Discarded
		case err != nil:
			r = scheduler.Result{Cause: err}
		}
		t.transacted.Store(&r)
		return nil, r.Cause
	}
}

func (t *try) committed() scheduler.Result {
	switch {
	case t.duplicate:
		return scheduler.Result{Outcome: scheduler.Duplicate}
	case t.state.GiveUp != nil:
		return scheduler.Result{Outcome: scheduler.GivenUp}
	case t.skipped:
		return scheduler.Result{Outcome: scheduler.Skipped}
	}
	return scheduler.Result{Outcome: scheduler.Applied}
}
