package rabbitmq

import (
	"context"
	"regexp"

	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/event"
)

// emittedID matches the id of an event that a service has emitted.
var emittedID = regexp.MustCompile(`^evt_[0-9a-f]{32}$`)

// onlyRouted reports whether a delivery's routing key may be there only to route it, as order.created is.
//
// It is known to be an ordering key if the producer says so, or is a service, or if the exchange does not route by it.
func (r *reader) onlyRouted(ctx context.Context, d amqp.Delivery) (bool, error) {
	_, stated := d.Headers[orderingKeyHeader]
	id, _ := d.Headers[event.UUIDHeader].(string)
	if d.RoutingKey == "" || stated || emittedID.MatchString(id) {
		return false, nil
	}
	fanout, known := r.fanout[d.Exchange]
	if !known {
		var err error
		if fanout, err = r.isFanout(ctx, d.Exchange); err != nil {
			return false, err
		}
		r.fanout[d.Exchange] = fanout
	}
	return !fanout, nil
}

// isFanout is false for an exchange that is gone, or whose kind this user may not ask about.
func (s *Server) isFanout(ctx context.Context, exchange string) (bool, error) {
	if exchange == "" { // This one routes by the queue's name.
		return false, nil
	}
	if exists, err := s.exchangeExists(ctx, exchange); err != nil || !exists {
		return false, err
	}
	kind, err := s.declareFanout(ctx, exchange)
	if hasCode(err, amqp.AccessRefused) {
		return false, nil
	}
	return kind == amqp.ExchangeFanout, err
}
