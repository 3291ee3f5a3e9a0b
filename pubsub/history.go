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
	b.env.Starts[b.prefix+group] = at
	return nil
}

// awaitStart declares a group, which for a new one waits until its time has come.
func (b *Broker) awaitStart(ctx context.Context, topic, group string) (notBefore time.Time, err error) {
	for {
		notBefore, err = b.declare(ctx, topic, group)
		if !errors.Is(err, backend.ErrNotYet) {
			return notBefore, err
		}
		at := b.env.Starts[b.prefix+group]
		b.env.Report.Problem(b.prefix+group, fmt.Errorf("the consumer starts at %s", at.UTC().Format(time.RFC3339)))
		if !pause.For(ctx, time.Until(at)) {
			return notBefore, ctx.Err()
		}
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
	return b.through(ctx, topic, span, func(historian backend.Historian, parts []backend.Part) error {
		return historian.Read(ctx, b.prefix+topic, parts, func(r backend.Record) error {
			each(r)
			return ctx.Err()
		})
	})
}

// Removed counts the positions of a span that the broker has emptied, as compaction does. It waits out an outage.
func (b *Broker) Removed(ctx context.Context, topic string, span backend.Span) (int64, error) {
	removed := span.Size()
	err := b.through(ctx, topic, span, func(historian backend.Historian, parts []backend.Part) error {
		present, err := historian.Count(ctx, b.prefix+topic, parts)
		removed -= present
		return err
	})
	return removed, err
}

// through calls read until that has come to the end of the span.
func (b *Broker) through(ctx context.Context, topic string, span backend.Span, read func(backend.Historian, []backend.Part) error) error {
	span.Parts = slices.Clone(span.Parts)
	for failures := 1; span.Size() > 0; failures++ {
		err := read(b.backend.(backend.Historian), span.Parts)
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case err == nil, errors.Is(err, backend.ErrDropped), errors.Is(err, backend.ErrRefused):
			return err
		}
		b.env.Log.Warn("reading was interrupted, and will go on", "topic", topic, "error", err)
		pause.Backoff(ctx, failures)
	}
	return nil
}
