package engine

import (
	"cmp"
	"context"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// orderedByEvent is a subscriber whose window takes each ordering key from the event.
type orderedByEvent struct {
	message.Subscriber
	p *Pipeline
}

func (o orderedByEvent) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	return o.Subscriber.Subscribe(backend.WithOrderingKey(ctx, o.p.orderingKey), topic)
}

// orderingKey waits until the message can be read, since a guess could put it out of order.
// A message that cannot be read keeps the broker's key, and the chain will park it.
func (p *Pipeline) orderingKey(ctx context.Context, msg *message.Message) (key string) {
	key = msg.Metadata[event.Key]
	defer func() { _ = recover() }() // The chain meets the same panic, and reports it.
	d := &Delivery{msg: msg}
	defer p.endWait(d)
	for failures := 1; ; failures++ {
		r, err := p.read(ctx, msg)
		if err == nil {
			return r.key(msg)
		}
		if classify(asFormatError(err)) != outage {
			return key
		}
		p.wait(d, err)
		if !pause.Backoff(ctx, failures) {
			return key
		}
	}
}

// key returns the ordering key, as the handler knows it.
func (r reading) key(msg *message.Message) string {
	if r.Event != nil && r.handler.OrderingKey != nil {
		return r.handler.OrderingKey(r.Event)
	}
	return cmp.Or(r.decoded.Key, msg.Metadata[event.Key])
}
