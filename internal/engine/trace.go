package engine

import (
	"cmp"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

var tracer = otel.Tracer("example.com/millrace/handlers")

var asConsumer = trace.WithSpanKind(trace.SpanKindConsumer)

// trace gives a message one span, which covers all of its tries.
func (p *Pipeline) trace(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		d := deliveryOf(msg)
		defer p.endSpan(p.startSpan(d), d)
		_, err := next(msg)
		return nil, err
	}
}

func (p *Pipeline) startSpan(d *Delivery) trace.Span {
	ctx := propagation.TraceContext{}.Extract(d.msg.Context(), propagation.MapCarrier(d.msg.Metadata))
	ctx, span := tracer.Start(ctx, p.consumer.Name, asConsumer)
	d.span = span.SpanContext()
	d.msg.SetContext(ctx)
	return span
}

func (p *Pipeline) endSpan(span trace.Span, d *Delivery) {
	defer span.End()
	if !span.IsRecording() {
		return
	}
	span.SetAttributes(
		attribute.String("messaging.operation.type", "process"),
		attribute.String("messaging.operation.name", "process"),
		attribute.String("messaging.system", cmp.Or(p.rt.System, "watermill")),
		attribute.String("messaging.destination.name", p.consumer.Topic),
		attribute.String("messaging.consumer.group.name", p.rt.Service+"."+p.consumer.Name),
		attribute.String("messaging.message.id", d.shortID()),
	)
	if d.outcome == Parked {
		span.SetStatus(codes.Error, string(Parked))
	}
}

// shortID returns the event's id in a form that suits a log or a span.
func (d *Delivery) shortID() string { return shorten(d.decoded.ID) }
