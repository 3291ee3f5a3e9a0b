package consume

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// delivery is a message with what was read from it. How it is getting on is in state, which belongs to the scheduler.
type delivery struct {
	backend.Delivery
	reading
	state scheduler.Message

	resetAt time.Time    // of the read model that it is for
	replay  Replay       // is set by an operator's command
	reread  bool         // An operator has its topic read again.
	horizon sql.NullTime // is how far pruning had come when it was stored, if it had no marker then

	source context.Context        // ends if the message is taken back
	weight int64                  // that it holds of Consumer.decoded
	ended  func(scheduler.Result) // is optional
	span   trace.Span

	prepared string // the last topic whose format was prepared for it
}

func deliveryOf(m *scheduler.Message) *delivery { return m.Body.(*delivery) }

func (d *delivery) done(r scheduler.Result) {
	if d.Ack != nil && r.Outcome != scheduler.Unfinished {
		d.Ack()
	}
	if d.ended != nil {
		d.ended(r)
	}
}

// Receive takes a broker's next messages, which all have one context. It returns when the scheduler has them.
func (c *Consumer) Receive(received []backend.Delivery) {
	deliveries := make([]*delivery, len(received))
	for i, b := range received {
		deliveries[i] = &delivery{Delivery: b}
	}
	c.accept(received[0].Message.Context(), deliveries, c.submit)
}

// Run receives messages as if from a broker. It returns nil when all are acked, and an error only if ctx ends first.
func (c *Consumer) Run(ctx context.Context, msgs ...*message.Message) error {
	return c.RunFrom(ctx, backend.Origin{}, msgs...)
}

// RunFrom is [Consumer.Run] for messages of one origin.
func (c *Consumer) RunFrom(ctx context.Context, origin backend.Origin, msgs ...*message.Message) error {
	acks := make(chan struct{}, len(msgs))
	deliveries := make([]*delivery, len(msgs))
	for i, msg := range msgs {
		ack := func() { acks <- struct{}{} }
		deliveries[i] = &delivery{Delivery: backend.Delivery{Message: msg.Copy(), At: time.Now(), Origin: origin, Ack: ack}}
	}
	c.accept(ctx, deliveries, c.submit)
	for range msgs {
		select {
		case <-acks:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// accept decodes messages and passes them on, some at a time and in their order, until ctx ends.
//
// If a message's ordering key is in the event, it waits here until it can be read, since a guess could
// put it out of order. A rereading waits in any case, since it decides by what the message holds.
func (c *Consumer) accept(ctx context.Context, deliveries []*delivery, next func(context.Context, []*delivery)) {
	mustWait := func(d *delivery) bool {
		return failure.IsOutage(d.err) && (c.decoder.orderedByEvent && !d.state.Replayed || d.reread)
	}
	for failures := 0; len(deliveries) > 0 && ctx.Err() == nil; {
		some := c.readSome(ctx, deliveries)
		if i := slices.IndexFunc(some, mustWait); i >= 0 {
			some = some[:i]
		}
		if d := deliveries[0]; len(some) == 0 {
			if failures++; failures == 1 {
				defer c.observer.setProblem("decoding", nil)
			}
			c.observer.setProblem("decoding", d.err)
			c.observer.report(d, scheduler.Result{Outcome: scheduler.Waited, Cause: d.err})
			pause.Backoff(ctx, failures)
			d.At = time.Now()
			continue
		}
		for _, d := range some {
			d.resetAt = *c.resetAt.Load()
		}
		next(ctx, some)
		deliveries = deliveries[len(some):]
	}
}

// submit gives decoded messages to the scheduler, once there is room for them in memory.
func (c *Consumer) submit(ctx context.Context, deliveries []*delivery) {
	arrived := scheduler.Arrived{Source: c.sourceOf(ctx)}
	var total int64
	for _, d := range deliveries {
		d.source = ctx
		d.weight = min(int64(d.size), backend.WindowBytes-total)
		total += d.weight
		c.chooseQueue(d)
		arrived.Messages = append(arrived.Messages, c.describe(d))
	}
	if c.decoded.Acquire(ctx, total) == nil {
		c.post(arrived)
	}
}

// sourceOf returns the source of all the messages that have this context, and revokes it when that ends.
func (c *Consumer) sourceOf(ctx context.Context) *scheduler.Source {
	known, loaded := c.sources.LoadOrStore(ctx, &scheduler.Source{})
	source := known.(*scheduler.Source)
	if !loaded {
		context.AfterFunc(ctx, func() {
			c.sources.Delete(ctx)
			c.post(scheduler.Revoked{Source: source})
		})
	}
	return source
}

// describe tells the scheduler what has been read. A batch has one event of each key, unless it has SharedTx, and any number with no key.
func (c *Consumer) describe(d *delivery) *scheduler.Message {
	m := &d.state
	m.Body = d
	m.Ignored = d.isIgnored() && !m.Replayed // A replay has a dead letter to delete.
	if d.err == nil {
		m.Handler = 1 + c.decoder.indexOf(d.handler)
		m.Calls = d.handler.Call != nil
		m.MayGiveUp = d.handler.GiveUp != nil
		m.Shares = d.handler.Batch || c.options.SharedTx && !m.Calls
		m.Follows = c.options.SharedTx || m.Ordering == scheduler.ByPartition
	}
	return m
}

// noKey begins the name under which a queue's or a partition's messages with no ordering key stand and wait.
const noKey = "(no key)"

// chooseQueue sets the name that a message is ordered by, and would be stored under.
func (c *Consumer) chooseQueue(d *delivery) {
	m := &d.state
	switch own := d.ownKey(); {
	case d.isIgnored(): // It has no place in the order, and so does not break a run of its key.
		m.Ordering = scheduler.Unordered
		return
	case own != "":
		m.Key = idempotency.StoredID(own)
	case !c.options.Unordered:
		m.Key, m.Ordering = strings.TrimSpace(noKey+" "+d.Origin.Partition), scheduler.ByPartition
	case d.envelope.ID != "": // Only copies wait for each other, so that of two in conflict the first wins.
		m.Key, m.Ordering = idempotency.StoredID(d.envelope.ID), scheduler.Unordered
	default:
		m.Key, m.Ordering = fmt.Sprintf("message:%.16x", deadletter.Digest(event.Envelope{}, d.Message)), scheduler.Unordered
	}
	// Messages may be stored under a routing key from when that was taken for an ordering key.
	if d.Origin.OnlyRouted && !d.keyIsFromEvent && !c.options.Unordered {
		m.Behind = idempotency.StoredID(d.Message.Metadata[event.Key])
	}
}

// orderingUnder is for a stored message, which has its queue already.
func (c *Consumer) orderingUnder(key string, d *delivery) scheduler.Ordering {
	switch own := d.ownKey(); {
	case own != "" && (own == key || !strings.HasPrefix(key, noKey)):
		return scheduler.ByKey
	case c.options.Unordered && c.spec.Schedule == nil:
		return scheduler.Unordered
	}
	return scheduler.ByPartition
}

// HoldsOnCancel reports whether the messages that wait under a key would hold it, if an operator parked them.
func HoldsOnCancel(c handlers.Consumer, key string) bool {
	return !c.Options.SkipParked && c.Schedule == nil && !strings.HasPrefix(key, noKey)
}

// ownKey returns the message's ordering key, or "".
func (d *delivery) ownKey() string {
	sent := d.Message.Metadata[event.Key]
	switch {
	case d.keyIsFromEvent:
		return d.orderingKey
	case !d.Origin.OnlyRouted:
		return cmp.Or(sent, d.orderingKey)
	case d.orderingKey != sent: // Its format has found one.
		return d.orderingKey
	}
	return ""
}
