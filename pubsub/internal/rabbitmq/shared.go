package rabbitmq

import (
	"context"
	"fmt"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// takes counts a delivery, and reports whether it is for this environment.
// One that is not is never acked, so it returns to its place when the reader ends.
func (r *reader) takes(ctx context.Context, exchange string) (_ bool, err error) {
	if r.limit > 0 && r.received == r.limit {
		return false, nil
	}
	r.received++
	r.lastDelivery = time.Now()
	foreign, known := r.foreign[exchange]
	if !known {
		if foreign = r.limit > 0; !foreign {
			foreign, err = r.isAnotherEnvironments(ctx, exchange, r.topic, r.group)
		}
		r.foreign[exchange] = foreign
	}
	if err != nil || !foreign {
		return true, err
	}

	r.skipped++
	r.otherExchange = exchange
	if r.onlyNamed(r.group) {
		return false, fmt.Errorf("%w: the queue %s has a message from %s, which is another environment's exchange; "+
			"give each environment's Binding a queue of its own", backend.ErrRefused, r.queue, exchange)
	}
	if r.limit == 0 && r.skipped == 1 {
		r.skipping.Store(new(fmt.Errorf("the queue %[1]s has messages from %[2]s, which are left for the environment "+
			"with that prefix; start or restart it. If they are for this consumer, give it Binding{Queue: %[1]q}",
			r.queue, exchange)))
	}
	return false, nil
}

// shouldLeave reports whether a pass has got as far as it can. Any other reader leaves
// to take over its former queue, or when another environment has come for the messages that it skipped.
func (r *reader) shouldLeave(ctx context.Context) bool {
	if r.limit == 0 {
		return r.formerFreed.Load() || r.skipped > 0 && r.turnIsTaken(ctx, r.queue)
	}
	noMoreCome := r.received == r.limit || r.skipped == r.prefetch || time.Since(r.lastDelivery) > keptEmpty
	return noMoreCome && r.unfinished.Load() == 0
}

// isAnotherEnvironments reports whether an exchange that feeds the group's queue is its topic under another prefix.
// That can only happen to a queue whose name has no prefix.
func (s *Server) isAnotherEnvironments(ctx context.Context, exchange, topic, group string) (bool, error) {
	prefix, sameTopic := strings.CutSuffix(exchange, strings.TrimPrefix(topic, s.Prefix))
	if exchange == topic || !sameTopic || prefix != "" && event.CheckName(prefix) != nil {
		return false, nil
	}
	b, bound := s.bindings[group]
	switch {
	case s.Prefix != "" && s.onlyNamed(group):
		// Without an exchange of its own, this environment can only have meant the queue as it is.
		return s.exchangeExists(ctx, topic)
	case s.Prefix != "":
		return false, nil
	case bound:
		return binds(b), nil
	}

	// The service makes only fanout exchanges. One of another kind was bound on purpose.
	if exists, err := s.exchangeExists(ctx, exchange); err != nil || !exists {
		return true, err
	}
	kind, err := s.declareFanout(ctx, exchange)
	if hasCode(err, amqp.AccessRefused) {
		return true, nil
	}
	return kind == amqp.ExchangeFanout, err
}
