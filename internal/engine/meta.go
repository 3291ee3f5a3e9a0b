package engine

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"example.com/millrace/pubsub/event"
)

// Meta describes the message that a handler is working on.
type Meta struct {
	ID         string
	Type       string    // as it was on the wire
	OccurredAt time.Time // zero if the message is undated
	Key        string    // the ordering key, or empty
	Headers    map[string]string

	// CorrelationID is passed on to every event that the handler emits. It is empty if the message has none.
	CorrelationID string

	// Attempt counts from 1. An outage spends none, and a restart begins again at 1.
	Attempt int
}

// MetaOf returns the zero Meta for a context that belongs to no single message.
func MetaOf(ctx context.Context) Meta {
	if d, _ := ctx.Value(deliveryKey{}).(*Delivery); d != nil {
		return d.Meta()
	}
	return Meta{}
}

// Meta describes the message.
func (d *Delivery) Meta() Meta {
	return Meta{
		ID:            d.envelope.ID,
		Type:          d.envelope.Type,
		OccurredAt:    d.envelope.OccurredAt,
		Key:           d.msg.Metadata[event.Key],
		Headers:       event.ForWire(d.msg).Metadata,
		CorrelationID: middleware.MessageCorrelationID(d.msg),
		Attempt:       d.attempts + 1,
	}
}
