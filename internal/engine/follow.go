package engine

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/pubsub/backend"
)

// follow lets one key fill a transaction. The window delivers a key's messages one at a time,
// so the first brings those behind it along as its followers.
//
// A follower is acked only if that transaction commits. Otherwise nothing has happened to
// it, and it comes down the chain in its turn. So a follower never waits or is parked.
func (p *Pipeline) follow(next message.HandlerFunc) message.HandlerFunc {
	// Followers skip the steps above this one, and the owner's middleware must see every message.
	hasMiddleware := len(p.rt.Middleware) > 0 || len(p.options.Middleware) > 0 || p.rt.Guard != nil
	if !p.options.SharedTx || hasMiddleware {
		return next
	}
	return func(msg *message.Message) ([]*message.Message, error) {
		ctx := msg.Context()
		leader := deliveryOf(msg)
		arrival, _ := backend.ArrivalOf(ctx)
		var followers []follower
		leader.followers = func(limit int) (msgs []*message.Message) {
			if p.rt.watch.active() { // After crashes, suspect must see each message run.
				return nil
			}
			followers = p.readFollowers(ctx, leader, arrival.Behind(limit))
			for _, f := range followers {
				msgs = append(msgs, f.msg)
			}
			return msgs
		}
		started := time.Now()
		_, err := next(msg)
		for _, f := range followers {
			p.finishFollower(f, time.Since(started))
		}
		return nil, err
	}
}

func followersOf(msg *message.Message, limit int) []*message.Message {
	if d := deliveryOf(msg); d.followers != nil {
		return d.followers(limit)
	}
	return nil
}

// Lead makes messages that have been decoded follow another. It is for the test kit, which has no window.
func Lead(leader *message.Message, followers []*message.Message) {
	deliveryOf(leader).followers = func(int) []*message.Message { return followers }
}

type follower struct {
	*Delivery
	span trace.Span
}

// readFollowers decodes messages, and stops at the first that cannot share the transaction.
func (p *Pipeline) readFollowers(ctx context.Context, leader *Delivery, msgs []*message.Message) (followers []follower) {
	defer func() { _ = recover() }() // The chain meets the same panic when that message's turn comes.
	for _, msg := range msgs {
		d := p.newDelivery(msg)
		d.waitKey = leader.waitKey
		var err error
		d.reading, err = p.read(ctx, msg)
		if errors.Is(err, errUnhandled) && !p.options.ParkUnhandled {
			continue // It will be ignored, which has no place in the order.
		}
		if err != nil || !p.shares(d.handler) || p.identify(d) != nil {
			break
		}
		// The leader's span is taken out, so that it does not become the parent of this one.
		msg.SetContext(context.WithValue(trace.ContextWithSpan(ctx, nil), deliveryKey{}, d))
		followers = append(followers, follower{d, p.startSpan(d)})
	}
	return followers
}

func (p *Pipeline) finishFollower(f follower, took time.Duration) {
	select {
	case <-f.msg.Acked():
		f.took = took
		p.observe(f.outcome, f.Delivery)
		p.endSpan(f.span, f.Delivery)
	default: // Its span is never ended, and so never sent.
	}
}
