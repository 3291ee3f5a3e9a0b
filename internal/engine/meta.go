package engine

import (
	"cmp"
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"example.com/millrace/pubsub/event"
)

// Meta describes the message that a handler is working on.
type Meta struct {
	ID         string
	Type       string    // the one of the handler's names that it matched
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
		ID:            d.decoded.ID,
		Type:          d.decoded.Type,
		OccurredAt:    d.decoded.OccurredAt,
		Key:           d.key(d.msg),
		Headers:       event.ForWire(d.msg).Metadata,
		CorrelationID: d.correlationID(),
		Attempt:       d.attempts + 1,
	}
}

func (d *Delivery) correlationID() string {
	return cmp.Or(middleware.MessageCorrelationID(d.msg), d.decoded.CorrelationID)
}
