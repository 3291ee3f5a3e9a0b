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
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/contain"
	"example.com/millrace/pubsub/event"
)

// Report tells of one outcome.
type Report struct {
	Consumer string
	Outcome  scheduler.Outcome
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
	loggedAt time.Time       // when an outage last was
}

func newObserver(rt *Runtime, spec handlers.Consumer) *observer {
	return &observer{rt: rt, spec: spec, log: rt.log().With("consumer", spec.Name), ignored: map[string]bool{}}
}

var (
	tracer     = otel.Tracer("example.com/millrace/handlers")
	asConsumer = trace.WithSpanKind(trace.SpanKindConsumer)
)

// spanOf continues the producer's trace, with one span for all of a message's tries.
func (o *observer) spanOf(d *delivery) trace.Span {
	if d.span == nil {
		producers := propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier(d.Message.Metadata))
		_, d.span = tracer.Start(producers, o.spec.Name, asConsumer)
	}
	return d.span
}

// end tells how a message has ended. One that was taken back before any try leaves no trace.
func (o *observer) end(d *delivery, r scheduler.Result) {
	if r.Outcome == scheduler.Unfinished && d.span == nil {
		return
	}
	defer o.spanOf(d).End()
	if r.Outcome != scheduler.Unfinished {
		o.report(d, r)
	}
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
		attribute.String("messaging.message.conversation_id", d.flow(d.Message)),
	)
	if r.Outcome == scheduler.Parked {
		d.span.SetStatus(codes.Error, string(scheduler.Parked))
	}
}

// report tells of an outcome. The log gets an error only with its own message, whose values can be masked in it.
func (o *observer) report(d *delivery, r scheduler.Result) {
	report := Report{Consumer: o.spec.Name, Outcome: r.Outcome, Took: r.Took}
	switch r.Outcome {
	case scheduler.Parked:
		if d.state.Replayed { // It was counted when it was first parked.
			return
		}
	case scheduler.Ignored:
		report.Detail = o.ignore(d, cmp.Or(r.Cause, d.err))
	case scheduler.GivenUp:
		o.about(d).Warn("message given up", "error", d.forLog(d.state.GiveUp))
	case scheduler.Retried:
		report.Detail = r.Cause.Error()
		o.about(d).Warn("handler failed, will retry", "attempt", d.state.Attempts, "error", d.forLog(r.Cause))
	case scheduler.Waited:
		report.Detail = r.Cause.Error()
		o.logOutage(d, r.Cause)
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
	log := o.log.With("id", shorten(d.envelope.ID), "correlationId", d.flow(d.Message))
	if d.span != nil && d.span.SpanContext().HasTraceID() {
		return log.With("traceId", d.span.SpanContext().TraceID().String())
	}
	return log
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

// logOutage does so for one message in every few seconds.
func (o *observer) logOutage(d *delivery, cause error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if time.Since(o.loggedAt) >= 5*time.Second {
		o.loggedAt = time.Now()
		o.about(d).Warn("waiting out an outage", "error", d.forLog(cause))
	}
}

// setProblem names the observer too, since a replay may run beside the consumer.
func (o *observer) setProblem(source string, cause error) {
	if o.rt.Health != nil {
		o.rt.Health.Set(o.spec.Name, fmt.Sprintf("%s %p", source, o), cause)
	}
}

// names returns those of the message's ids and keys that are known.
func (d *delivery) names() []string {
	names := []string{d.envelope.ID, d.ownID, d.businessKey, d.orderingKey, d.Message.Metadata[event.Key], d.state.Key, d.flow(d.Message)}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == "" })
}

// shorten returns a producer's text in a form that suits a log, a span or a text column.
func shorten(text string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(fmt.Sprintf("%.100s", text), "\x00", "?"), "?")
}
