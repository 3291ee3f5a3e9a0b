package handlers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/idempotency"
	"example.com/millrace/pubsub/event"
)

var (
	tracer     = otel.Tracer("example.com/millrace/handlers")
	errIgnored = errors.New("the consumer does not handle this event type")
)

// Pipeline takes one consumer's messages along their path: decode, retry,
// idempotency, the handler, and on failure the dead letters.
type Pipeline struct {
	rt       *Runtime
	consumer Consumer
	attempt  message.HandlerFunc
	slots    chan struct{} // holds a value for each connection in use
	stall    stall

	// Deliveries are numbered as they arrive. Those up to neverParked have no dead letter.
	arrivals, neverParked atomic.Int64
}

// delivery is what the pipeline knows of a message. It travels in the message's context.
type delivery struct {
	number int64
	id     string
	event  Event
	marker idempotency.Marker
	origin origin

	tries    int // all of them
	attempts int // those that were the message's fault
	took     time.Duration
	fresh    bool
	waiting  bool // it has met an outage
}

type deliveryKey struct{}

func deliveryOf(msg *message.Message) *delivery {
	return msg.Context().Value(deliveryKey{}).(*delivery)
}

// MarkerOf returns the marker of a message that a [Runtime.Guard] was given.
func MarkerOf(msg *message.Message) idempotency.Marker { return deliveryOf(msg).marker }

// Pipeline builds c's pipeline.
func (rt *Runtime) Pipeline(c Consumer) *Pipeline {
	p := &Pipeline{rt: rt, consumer: c, slots: make(chan struct{}, rt.Concurrency)}
	guard := p.guard()
	if rt.Guard != nil {
		guard = rt.Guard(c, guard)
	}
	p.attempt = guard(func(msg *message.Message) ([]*message.Message, error) {
		return p.invoke(msg.Context(), []*message.Message{msg})
	})
	return p
}

// Handle is the router's handler. It returns nil once the message is applied,
// skipped or parked, and an error only if the message's context ended first.
func (p *Pipeline) Handle(msg *message.Message) error {
	d, span, err := p.receive(msg)
	defer span.End()
	defer p.endWait(d)
	if errors.Is(err, errIgnored) {
		p.observe(Ignored, d)
		return nil
	}
	if err == nil {
		err = p.retry(msg, d)
	}
	if err == nil {
		return nil
	}
	if err := msg.Context().Err(); err != nil {
		return err
	}
	span.SetStatus(codes.Error, string(Parked))
	return p.park(msg, d, err)
}

// Replay gives a parked message one attempt. Success deletes its row in the
// handler's transaction, and a failure is recorded on it. force accepts a
// message that is too old to be proved new.
func (p *Pipeline) Replay(msg *message.Message, force bool) (Outcome, error) {
	d, span, err := p.receive(msg)
	defer span.End()
	defer p.endWait(d)
	if err == nil {
		d.marker.Force = force
		err = p.try(msg, d)
	}
	switch {
	case err == nil:
		return d.outcome(), nil
	case classify(err) == outage:
		return Parked, err
	}
	return Parked, errors.Join(err, p.park(msg, d, err))
}

func (p *Pipeline) receive(msg *message.Message) (*delivery, trace.Span, error) {
	ctx := propagation.TraceContext{}.Extract(msg.Context(), propagation.MapCarrier(msg.Metadata))
	ctx, span := tracer.Start(ctx, p.consumer.Name, trace.WithSpanKind(trace.SpanKindConsumer))
	d := &delivery{number: p.arrivals.Add(1), fresh: true, origin: origin{span: span.SpanContext()}}
	msg.SetContext(context.WithValue(ctx, deliveryKey{}, d))
	err := p.decode(msg, d)
	span.SetAttributes(
		attribute.String("messaging.operation.type", "process"),
		attribute.String("messaging.operation.name", "process"),
		attribute.String("messaging.system", cmp.Or(p.rt.System, "watermill")),
		attribute.String("messaging.destination.name", p.consumer.Topic),
		attribute.String("messaging.consumer.group.name", p.rt.Service+"."+p.consumer.Name),
		attribute.String("messaging.message.id", strings.ToValidUTF8(d.id[:min(len(d.id), 255)], "?")),
	)
	return d, span, err
}

func (p *Pipeline) decode(msg *message.Message, d *delivery) (err error) {
	defer func() { // Validate and the key function are a handler's code too
		if r := recover(); r != nil {
			err = fmt.Errorf("panic: %v", r)
		}
	}()
	c := p.consumer
	envelope, err := event.Read(msg)
	d.id = envelope.ID
	switch {
	case envelope.Type != "" && !slices.Contains(c.types, envelope.Type):
		return errIgnored
	case err != nil:
		return err
	case envelope.ID == "":
		return errors.New(`the event has no id: give it an "eventId"`)
	}
	if d.event, err = c.decode(msg.Payload); err != nil {
		return fmt.Errorf("invalid %s: %w", envelope.Type, err)
	}
	d.marker = idempotency.Marker{ID: envelope.ID, OccurredAt: envelope.OccurredAt, Fingerprint: fingerprint(envelope.Type, d.event)}
	if c.key != nil {
		d.marker.ID, d.marker.Forever = c.key(d.event), true
		if d.marker.ID == "" || strings.ContainsRune(d.marker.ID, utf8.RuneError) {
			return errors.New("the event's business key is empty or not valid Unicode")
		}
	}
	d.origin.seed = p.rt.Service + " " + c.Name + " " + d.marker.ID
	return nil
}

func (d *delivery) outcome() Outcome {
	if d.fresh {
		return Applied
	}
	return Duplicate
}

func (p *Pipeline) observe(outcome Outcome, d *delivery) {
	if p.rt.Observe != nil {
		p.rt.Observe(p.consumer.Name, outcome, d.took)
	}
}
