package manage

import (
	"context"
	"errors"
	"slices"
	"time"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/topiclog"
)

// Keeps reports whether the broker keeps messages once they are consumed, so that they can be read again.
func (b Broker) Keeps() bool {
	_, keeps := b.backend.(topiclog.Historian)
	return keeps
}

// Span returns what a topic holds from a time on, and where the group stands in it, if one is named.
// It returns backend.ErrNoHistory on a broker that keeps nothing.
func (b Broker) Span(ctx context.Context, topic, group string, since time.Time) (topiclog.Span, error) {
	historian, keeps := b.backend.(topiclog.Historian)
	if !keeps {
		return topiclog.Span{}, backend.ErrNoHistory
	}
	if group != "" {
		group = b.env.Prefix + group
	}
	return historian.Span(ctx, b.env.Prefix+topic, group, since)
}

// Read calls each for every message of a span, in the broker's order, until ctx ends. It waits out an outage.
func (b Broker) Read(ctx context.Context, topic string, span topiclog.Span, each func(backend.Record)) error {
	return b.through(ctx, topic, span, func(historian topiclog.Historian, parts []topiclog.Part) error {
		return historian.Read(ctx, b.env.Prefix+topic, parts, func(r backend.Record) error {
			each(r)
			return ctx.Err()
		})
	})
}

// Removed counts the positions of a span that the broker has emptied, as compaction does. It waits out an outage.
func (b Broker) Removed(ctx context.Context, topic string, span topiclog.Span) (int64, error) {
	removed := span.Size()
	err := b.through(ctx, topic, span, func(historian topiclog.Historian, parts []topiclog.Part) error {
		present, err := historian.Count(ctx, b.env.Prefix+topic, parts)
		removed -= present
		return err
	})
	return removed, err
}

// through calls read until that has come to the end of the span.
func (b Broker) through(ctx context.Context, topic string, span topiclog.Span, read func(topiclog.Historian, []topiclog.Part) error) error {
	span.Parts = slices.Clone(span.Parts)
	for failures := 1; span.Size() > 0; failures++ {
		err := read(b.backend.(topiclog.Historian), span.Parts)
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err == nil, errors.Is(err, topiclog.ErrDropped), errors.Is(err, backend.ErrRefused):
			return err
		}
		b.env.Log.Warn("reading was interrupted, and will go on", "topic", topic, "error", err)
		pause.Backoff(ctx, failures)
	}
	return nil
}
