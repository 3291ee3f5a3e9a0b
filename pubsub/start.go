package pubsub

import (
	"context"
	"errors"
	"fmt"
	"time"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
)

// StartAt makes a new group start at a time of its topic, and not at the oldest message. Call it before the group is used.
// It returns backend.ErrNoHistory on a broker that could not do that.
func (b *Broker) StartAt(group string, at time.Time) error {
	if _, keeps := b.backend.(backend.Starter); !keeps {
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
