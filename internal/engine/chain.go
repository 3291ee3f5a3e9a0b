// Package engine runs handlers. Start reading at [Pipeline.middlewares], which
// lists what happens to a message, in order. Each step has a file of its own.
package engine

import (
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// middlewares lists the steps between the broker and the handler, outermost first.
func (p *Pipeline) middlewares() []message.HandlerMiddleware {
	return slices.Concat(
		[]message.HandlerMiddleware{
			p.track,   // gives the message its delivery, and counts how it ends
			p.trace,   // continues the producer's trace
			p.queue,   // stores a message whose key is waiting, behind the others of that key
			p.park,    // stores a message that failed for good, so that it can be acked
			p.retry,   // tries again after a failure, or stores the message to wait
			p.suspect, // after crashes, finds the message that kills the process
			p.recover, // makes a panic a failure
			p.decode,  // reads the event, and ignores a type that the consumer does not handle
		},
		p.rt.Middleware,               // the owner's, for every consumer
		p.consumer.options.Middleware, // the owner's, for this one
		[]message.HandlerMiddleware{
			p.prepare, // fetches a schema that an emit needs, between two transactions
			p.follow,  // with SharedTx, offers the key's next messages to the same transaction
			p.guard(), // commits the marker, the handler's writes and its events together
		},
	)
}

// Attach makes the router feed the pipeline from a subscriber. The router acks a
// message when the chain returns nil, which is once it is applied, skipped, parked or stored to wait.
func Attach(p *Pipeline, router *message.Router, name string, subscriber message.Subscriber) {
	if p.consumer.orderedByEvent() {
		subscriber = orderedByEvent{subscriber, p}
	}
	// There is no publisher, because emitted events go to the outbox.
	handler := router.AddHandler(name, p.consumer.Topic, subscriber, "", nil, p.handle)
	handler.AddMiddleware(p.chain...)
}

// Handle takes one message through the chain without a router. It returns nil once the
// message could be acked, and an error only if the message's context ended first.
func (p *Pipeline) Handle(msg *message.Message) error {
	_, err := p.direct()(msg)
	return err
}

// Replay takes a parked message through the chain, with one attempt. Success deletes its
// dead letter in the handler's transaction, and a failure is recorded on it. force accepts
// a message that is too old to be proved new.
func (p *Pipeline) Replay(msg *message.Message, force bool) (Outcome, error) {
	return ReplayLetter(p, msg, nil, force)
}

// ReplayLetter is [Pipeline.Replay] for the dead letter with this digest. It finds
// that letter even if the message now reads differently, as after a change of format.
func ReplayLetter(p *Pipeline, msg *message.Message, digest []byte, force bool) (Outcome, error) {
	r := &replay{digest: digest, force: force, outcome: Parked}
	msg.SetContext(withReplay(msg.Context(), r))
	err := p.Handle(msg)
	return r.outcome, err
}

// ReplayTime returns how long a replay may take: a provider's call, the transaction after it, and some slack.
func ReplayTime(p *Pipeline) time.Duration { return 2*p.options.Timeout + 10*time.Second }
