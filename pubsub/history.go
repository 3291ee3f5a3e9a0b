package pubsub

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
)

// StartAt makes a new group start at a time of its topic, and not at the oldest message. Call it before the group is used.
// It returns backend.ErrNoHistory on a broker that could not do that.
func (b *Broker) StartAt(group string, at time.Time) error {
	if _, keeps := b.backend.(backend.Historian); !keeps {
		return backend.ErrNoHistory
	}
	b.starts[group] = at
	return nil
}

// awaitStart returns once the group's time has come, or ctx has ended. Until then nobody knows where in the topic that is.
func (b *Broker) awaitStart(ctx context.Context, group string) {
	for at := b.starts[group]; at.After(time.Now()) && ctx.Err() == nil; {
		b.report.Problem(b.prefix+group, fmt.Errorf("the consumer starts at %s", at.UTC().Format(time.RFC3339)))
		pause.For(ctx, time.Until(at))
	}
}

// Span returns what a topic holds from a time on, and where the group stands in it, if one is named.
// It returns backend.ErrNoHistory on a broker that keeps nothing.
func (b *Broker) Span(ctx context.Context, topic, group string, since time.Time) (backend.Span, error) {
	historian, keeps := b.backend.(backend.Historian)
	if !keeps {
		return backend.Span{}, backend.ErrNoHistory
	}
	if group != "" {
		group = b.prefix + group
	}
	return historian.Span(ctx, b.prefix+topic, group, since)
}

// Read calls each for every message of a span, in the broker's order, until ctx ends. It waits out an outage.
func (b *Broker) Read(ctx context.Context, topic string, span backend.Span, each func(backend.Record)) error {
	parts := slices.Clone(span.Parts)
	for failures := 1; (backend.Span{Parts: parts}).Size() > 0; failures++ {
		err := b.backend.(backend.Historian).Read(ctx, b.prefix+topic, parts, func(r backend.Record) error {
			each(r)
			return ctx.Err()
		})
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err == nil, errors.Is(err, backend.ErrDropped), errors.Is(err, backend.ErrRefused):
			return err
		}
		b.log.Warn("reading was interrupted, and will go on", "topic", topic, "error", err)
		pause.Backoff(ctx, failures)
	}
	return nil
}
