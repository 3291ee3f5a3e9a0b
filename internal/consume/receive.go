package consume

import (
	"cmp"
	"context"
	"database/sql"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/order"
	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
)

// source is where a message came from.
type source int

const (
	fromBroker   source = iota
	fromStore           // It has been waiting in the database.
	fromOperator        // It is a dead letter that is replayed.
)

// delivery is a message on its way through a consumer. It travels in the message's context.
type delivery struct {
	// These are set before it enters its line.
	source  source
	msg     *message.Message
	arrived time.Time
	number  int64
	origin  backend.Origin
	key     string // names its line: the ordering key as it is stored, or what line.go puts in its place
	keyless bool   // It has no ordering key of its own, and so holds nothing back once it is parked.
	replay  Replay
	reread  bool      // An operator has its topic read again.
	resetAt time.Time // of the read model that it is for
	turn    order.Turn
	reading

	rebuilding      bool // A rebuild has read it from the topic.
	unwanted        bool // It is dated before the consumer's start, and is ignored whatever it holds.
	holdsUpItsQueue bool // All the later messages with no key wait for it.

	// horizon is how far pruning had come when it was stored, if it had no marker then.
	horizon sql.NullTime

	// withdraw leaves a stored message and those behind it in the database, and ends the turn at their key.
	withdraw func()

	storedWithOthers atomic.Bool // The first of its line has stored it too.
	refused          atomic.Bool // Its provider has answered that it came too soon.

	// These are what its tries have spent.
	attempts, outages int
	failingSince      time.Time
	alone             bool   // It shares no more transactions, or it would spoil one after another.
	prepared          string // the last topic whose format was prepared for it

	span    trace.Span
	stalled bool   // It counts towards the consumer's problem.
	result  result // is set when it is acked
}

type deliveryKey struct{}

func deliveryOf(ctx context.Context) *delivery { return ctx.Value(deliveryKey{}).(*delivery) }

// Receive takes a message from a broker. Call it in the broker's order. It returns when the message is in its line.
func (c *Consumer) Receive(b backend.Delivery) {
	d := &delivery{source: fromBroker, msg: b.Message, arrived: b.At, origin: b.Origin, unwanted: b.BeforeStart}
	c.accept(b.Message.Context(), d, func(acked bool) {
		if acked {
			b.Ack()
		}
	})
}

// Run receives messages as if from a broker. It returns nil when all are acked, and an error only if ctx ends first.
func (c *Consumer) Run(ctx context.Context, msgs ...*message.Message) error {
	return c.RunFrom(ctx, backend.Origin{}, msgs...)
}

// RunFrom is [Consumer.Run] for messages of one origin.
func (c *Consumer) RunFrom(ctx context.Context, origin backend.Origin, msgs ...*message.Message) (err error) {
	ends := make(chan bool, len(msgs))
	for _, msg := range msgs {
		d := &delivery{source: fromBroker, msg: msg.Copy(), arrived: time.Now(), origin: origin}
		c.accept(ctx, d, func(acked bool) { ends <- acked })
	}
	for range msgs {
		if !<-ends {
			err = cmp.Or(ctx.Err(), context.Canceled)
		}
	}
	return err
}

// accept decodes a message and puts it in its key's line, among those of the same ctx. It calls done in any case.
func (c *Consumer) accept(ctx context.Context, d *delivery, done func(acked bool)) {
	c.arrive(ctx, d)
	c.lineUp(ctx, d, done)
}

// arrive numbers a message, and decodes it.
func (c *Consumer) arrive(ctx context.Context, d *delivery) {
	d.number = c.arrivals.Add(1)
	d.resetAt = *c.resetAt.Load()
	d.arrived = cmp.Or(d.arrived, time.Now())
	c.read(ctx, d)
	if d.unwanted {
		d.err = errIgnored
	}
	if d.source == fromBroker {
		c.awaitKey(ctx, d)
	}
}

func (c *Consumer) lineUp(ctx context.Context, d *delivery, done func(acked bool)) {
	if d.source == fromBroker {
		c.awaitRoutingKey(ctx, d)
	}
	c.chooseLine(d)

	budget := c.brokerBytes
	if d.source == fromStore {
		budget = c.storedBytes
	}
	size := min(int64(d.size), backend.WindowBytes)
	if budget.Acquire(ctx, size) != nil {
		done(false)
		return
	}

	d.msg.SetContext(context.WithValue(ctx, deliveryKey{}, d))
	d.turn = order.Turn{
		Key:     order.Key{Source: ctx, Name: d.key},
		Message: d.msg,
		Follows: c.follows(d),
		Done: func(acked bool) {
			budget.Release(size)
			done(acked)
		},
	}
	if d.isIgnored() { // It has no place in the order, and so does not break a run of its key.
		d.turn.Key.Name = ""
	}
	c.lines.Add(&d.turn)
}

// awaitKey waits until a message can be read, if its ordering key is in the event. A guess could put it out of order.
// An operator's command waits in any case, since it decides by what the message holds.
func (c *Consumer) awaitKey(ctx context.Context, d *delivery) {
	defer c.observer.unstall(d)
	for failures := 1; (c.decoder.orderedByEvent || d.reread) && failure.IsOutage(d.err); failures++ {
		c.observer.waited(d, d.err)
		if !pause.Backoff(ctx, failures) {
			return
		}
		d.arrived = time.Now()
		c.read(ctx, d)
	}
}
