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

// trace gives a message one span, which covers all of its tries.
func (p *Pipeline) trace(next message.HandlerFunc) message.HandlerFunc {
	asConsumer := trace.WithSpanKind(trace.SpanKindConsumer)
	return func(msg *message.Message) ([]*message.Message, error) {
		d := deliveryOf(msg)
		ctx := propagation.TraceContext{}.Extract(msg.Context(), propagation.MapCarrier(msg.Metadata))
		ctx, span := tracer.Start(ctx, p.consumer.Name, asConsumer)
		defer span.End()
		d.span = span.SpanContext()
		msg.SetContext(ctx)

		_, err := next(msg)
		if span.IsRecording() {
			p.describe(span, d)
		}
		return nil, err
	}
}

func (p *Pipeline) describe(span trace.Span, d *Delivery) {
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
