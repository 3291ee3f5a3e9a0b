package engine

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/event"
)

// Pipeline is one consumer's chain of middlewares, with the state that its messages share.
type Pipeline struct {
	rt       *Runtime
	consumer Consumer
	options  Options // with the defaults filled in
	format   event.Format
	handled  event.Handled

	chain  []message.HandlerMiddleware
	direct func() message.HandlerFunc // the chain around the handler, for use without a router

	running     slots // one for each handler or batch that is running
	connections slots // one for each database connection in use
	stall       stall
	ignored     ignoredTypes
	keys        waitingKeys
	usage       usage
	breaker     breaker
	paused      latch
	watched     atomic.Int64 // messages that suspect has watched

	// Deliveries are numbered as they arrive. Those up to neverParked have no dead letter.
	arrivals    atomic.Int64
	neverParked atomic.Int64
}

// Pipeline builds c's pipeline.
func (rt *Runtime) Pipeline(c Consumer) *Pipeline {
	p := &Pipeline{rt: rt, consumer: c, options: rt.withDefaults(c.options)}
	p.format = rt.Formats[c.Topic]
	p.handled = c.structOf
	p.breaker.untried = make(slots, 1)
	p.breaker.tried = make(slots, 1)
	if c.cron != nil {
		p.format = event.Flat
	}
	p.ignored.seen = map[string]bool{}
	p.running = make(slots, p.options.Concurrency)
	// A consumer may ask for more than its share of connections, but must leave one share to the others.
	p.connections = make(slots, min(p.options.Concurrency, 2*rt.share()))

	p.chain = p.middlewares()
	p.direct = sync.OnceValue(func() message.HandlerFunc {
		handler := p.handle
		for _, middleware := range slices.Backward(p.chain) {
			handler = middleware(handler)
		}
		return handler
	})
	return p
}
