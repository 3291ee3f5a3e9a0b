package consume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/contain"
	"example.com/millrace/pubsub/event"
)

// Report tells of one outcome.
type Report struct {
	Consumer string
	Outcome  Outcome
	Took     time.Duration `json:"-"` // the last try's time

	// These are set for what leaves no row behind: a message that is ignored, and a failed try.
	Detail  string // the type that was ignored, or the error
	EventID string
	Names   []string // what an operator may look the message up by
}

// maxIgnoredTypes keeps a producer that sends endless types from filling the log, or memory.
const maxIgnoredTypes = 100

// observer gives the metrics, the traces, the log and the console what they need of one consumer.
type observer struct {
	rt   *Runtime
	spec handlers.Consumer
	log  *slog.Logger

	mu       sync.Mutex
	ignored  map[string]bool // the types that have been logged
	stalled  int             // the messages that are waiting out an outage in the process
	loggedAt time.Time       // when that was last logged
}

func newObserver(rt *Runtime, spec handlers.Consumer) *observer {
	return &observer{rt: rt, spec: spec, log: rt.log().With("consumer", spec.Name), ignored: map[string]bool{}}
}

var (
	tracer     = otel.Tracer("example.com/millrace/handlers")
	asConsumer = trace.WithSpanKind(trace.SpanKindConsumer)
)

// begin continues the producer's trace, with one span for all of a message's tries.
func (o *observer) begin(ctx context.Context, d *delivery) context.Context {
	ctx = propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier(d.msg.Metadata))
	ctx, d.span = tracer.Start(ctx, o.spec.Name, asConsumer)
	return ctx
}

func (o *observer) end(d *delivery) {
	o.unstall(d)
	defer d.span.End()
	if !d.span.IsRecording() {
		return
	}
	d.span.SetAttributes(
		attribute.String("messaging.operation.type", "process"),
		attribute.String("messaging.operation.name", "process"),
		attribute.String("messaging.system", cmp.Or(o.rt.System, "watermill")),
		attribute.String("messaging.destination.name", o.spec.Topic),
		attribute.String("messaging.consumer.group.name", o.rt.Service+"."+o.spec.Name),
		attribute.String("messaging.message.id", shorten(d.envelope.ID)),
		attribute.String("messaging.message.conversation_id", d.flow(d.msg)),
	)
	if d.result.outcome == Parked {
		d.span.SetStatus(codes.Error, string(Parked))
	}
}

// report tells how a message or a try has ended.
func (o *observer) report(d *delivery, r result) {
	report := Report{Consumer: o.spec.Name, Outcome: r.outcome, Took: r.took}
	switch r.outcome {
	case Parked:
		if d.source == fromOperator { // It was counted when it was first parked.
			return
		}
	case Ignored:
		report.Detail = o.ignore(d, r.cause)
	case Retried:
		report.Detail = r.cause.Error()
		o.about(d).Warn("handler failed, will retry", "attempt", d.attempts, "error", d.forLog(r.cause))
	case Waited:
		report.Detail = r.cause.Error()
		o.stall(d, r.cause)
	}
	if report.Detail != "" {
		report.EventID, report.Names = d.envelope.ID, d.names()
	}
	if o.rt.Observe != nil {
		o.rt.Observe(report)
	}
}

// about returns a log whose lines lead to the message, its flow and its trace.
func (o *observer) about(d *delivery) *slog.Logger {
	log := o.log.With("id", shorten(d.envelope.ID), "correlationId", d.flow(d.msg))
	if d.span != nil && d.span.SpanContext().HasTraceID() {
		return log.With("traceId", d.span.SpanContext().TraceID().String())
	}
	return log
}

// waited tells of an outage that a message met outside its try.
func (o *observer) waited(d *delivery, cause error) {
	o.report(d, result{outcome: Waited, cause: cause})
}

// ignore logs why a message is acked without having been applied, and returns its type.
func (o *observer) ignore(d *delivery, cause error) (eventType string) {
	eventType = shorten(d.envelope.Type)
	switch {
	case errors.Is(cause, event.ErrTombstone):
		eventType = "(tombstone)"
	case cause != nil && !errors.Is(cause, errIgnored):
		o.about(d).Warn("handler failed, and a middleware ignored the error", "error", d.forLog(cause))
		return eventType
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.ignored[eventType] && len(o.ignored) < maxIgnoredTypes {
		o.ignored[eventType] = true
		o.log.Warn("ignoring an event that no handler takes; status counts them", "type", eventType)
	}
	return eventType
}

// panicked logs the stack if err is a panic.
func (o *observer) panicked(d *delivery, err error) {
	if p, ok := errors.AsType[contain.Panic](err); ok {
		o.about(d).Error("handler panicked", "stack", p.Stack)
	}
}

// stall makes the cause of a message's wait the consumer's problem. It logs that for one message in every few seconds.
func (o *observer) stall(d *delivery, cause error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !d.stalled {
		d.stalled = true
		o.stalled++
	}
	o.setProblem(cause)
	if time.Since(o.loggedAt) >= 5*time.Second {
		o.loggedAt = time.Now()
		o.about(d).Warn("waiting out an outage", "error", d.forLog(cause))
	}
}

// unstall ends the problem when its last message has left.
func (o *observer) unstall(d *delivery) {
	if !d.stalled {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	d.stalled = false
	if o.stalled--; o.stalled == 0 {
		o.setProblem(nil)
	}
}

func (o *observer) setProblem(cause error) {
	if o.rt.Health != nil {
		o.rt.Health.Set(o.spec.Name, "handler", cause)
	}
}

// names returns those of the message's ids and keys that are known.
func (d *delivery) names() []string {
	names := []string{d.envelope.ID, d.ownID, d.businessKey, d.orderingKey, d.msg.Metadata[event.Key], d.key, d.flow(d.msg)}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == "" })
}

// shorten returns a producer's text in a form that suits a log, a span or a text column.
func shorten(text string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(fmt.Sprintf("%.100s", text), "\x00", "?"), "?")
}
