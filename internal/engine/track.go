package engine

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/idempotency"
)

// track starts a message's delivery, and reports its outcome when it has one.
func (p *Pipeline) track(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		growStack(0)
		ctx := msg.Context()
		d := p.newDelivery(msg)
		d.replay, _ = ctx.Value(replayKey{}).(*replay)
		if d.woken, _ = ctx.Value(wokenKey{}).(*woken); d.woken != nil {
			d.woken.restore(d)
		}
		msg.SetContext(context.WithValue(ctx, deliveryKey{}, d))
		defer p.endWait(d)

		if _, err := next(msg); err != nil {
			return nil, err
		}
		p.observe(d.outcome, d)
		if d.replay != nil {
			d.replay.outcome = d.outcome
		}
		return nil, nil
	}
}

// growStack gives the router's new goroutine the stack that the chain needs, while there is little on it to copy.
// Growing it in the middle of the decoder took a sixth of a busy consumer's time.
//
//go:noinline
func growStack(i int) byte {
	var frame [9 << 10]byte
	return frame[i]
}

func (p *Pipeline) newDelivery(msg *message.Message) *Delivery {
	return &Delivery{rt: p.rt, number: p.arrivals.Add(1), msg: msg, body: msg.Payload}
}

func (p *Pipeline) observe(outcome Outcome, d *Delivery) {
	if p.rt.Observe != nil {
		p.rt.Observe(p.consumer.Name, outcome, d.took)
	}
}

// Delivery is what the chain has learned about a message. It travels in the message's context.
type Delivery struct {
	// These are set by track and trace.
	rt     *Runtime
	number int64
	msg    *message.Message
	body   []byte  // as it arrived, whatever a middleware makes of it
	replay *replay // nil unless an operator asked for this
	woken  *woken  // nil unless it has been waiting in the database
	span   trace.SpanContext

	// This is set by queue: the ordering key as it is stored, or a name of its own for a message without one.
	waitKey string

	// These are set by decode.
	reading
	businessKey string
	marker      idempotency.Marker
	seed        string // the same whenever this work is repeated

	// These change with each try.
	tries        int // all of them
	attempts     int // those that failed by the message's own fault
	failingSince time.Time
	probe        *probe                             // set while it is let through an open breaker
	followers    func(limit int) []*message.Message // set by follow
	took         time.Duration
	waiting      bool // it has met an outage
	outcome      Outcome
	// Answer is what the provider said, for the handler that records it.
	Answer any
}

type deliveryKey struct{}

func deliveryOf(msg *message.Message) *Delivery {
	return msg.Context().Value(deliveryKey{}).(*Delivery)
}

// replay is an operator's request to run a parked message again.
type replay struct {
	digest  []byte // of its dead letter, if known
	force   bool
	outcome Outcome
}

type replayKey struct{}

func withReplay(ctx context.Context, r *replay) context.Context {
	return context.WithValue(ctx, replayKey{}, r)
}
