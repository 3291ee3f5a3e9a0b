package rabbitmq

import (
	"context"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	// kindHidden is the kind of an exchange that this user may not configure, and so cannot ask about.
	kindHidden = "hidden from this user"

	// kindUnknown is that of a plugin's exchange, or of one whose server's answers do not settle it.
	kindUnknown = "unknown"
)

// declareFanout creates the exchange, or returns the kind of an existing one.
//
// AMQP has no way to read that, so it declares each kind in turn, and the one that is accepted is right. An exchange with
// flags or arguments of its own accepts none. Its kind is known only if the server has named the kind as the fault
// of all but one, as RabbitMQ does. So words that are not understood can only leave the kind unknown.
func (s *Server) declareFanout(ctx context.Context, exchange string) (kind string, err error) {
	var possible []string
	for _, kind := range []string{amqp.ExchangeFanout, amqp.ExchangeTopic, amqp.ExchangeDirect, amqp.ExchangeHeaders} {
		err := s.onChannel(ctx, func(ch *amqp.Channel) error {
			const durable = true
			return ch.ExchangeDeclare(exchange, kind, durable, false, false, false, nil)
		})
		if !hasCode(err, amqp.PreconditionFailed) {
			return kind, err
		}
		if !strings.Contains(err.Error(), "inequivalent arg 'type'") {
			possible = append(possible, kind)
		}
	}
	if len(possible) == 1 {
		return possible[0], nil
	}
	return kindUnknown, nil
}
