package handlers

import (
	"context"
	"time"

	"example.com/millrace/internal/job"
	"example.com/millrace/pubsub/event"
)

// Meta describes the message that a handler is working on.
type Meta struct {
	ID         string
	Type       string    // the one of the handler's names that it matched
	OccurredAt time.Time // zero if the message is undated
	Key        string    // the ordering key, or empty
	Headers    map[string]string

	// CorrelationID is passed on to every event that the handler emits. A message that has none gets its own id.
	CorrelationID string

	// Attempt counts from 1. An outage spends none.
	Attempt int
}

// MetaOf describes the message of a handler's or a middleware's context. In a batch, use [BatchTx.Meta].
func MetaOf(ctx context.Context) Meta { return metaOf(job.Of(ctx)) }

func metaOf(j *job.Job) Meta {
	if j == nil {
		return Meta{}
	}
	return Meta{
		ID:            j.Envelope.ID,
		Type:          j.Envelope.Type,
		OccurredAt:    j.Envelope.OccurredAt,
		Key:           j.Key,
		Headers:       event.ForWire(j.Message).Metadata,
		CorrelationID: j.Emitter.CorrelationID,
		Attempt:       j.Attempt,
	}
}
