package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/topiclog"
)

var errNotRabbitMQ = errors.New("the permissions were not checked, since the server is not RabbitMQ")

// Check tries each permission with a request that has an invalid argument. RabbitMQ
// checks the permission first, and then turns the request down, so nothing changes.
func (s *Server) Check(ctx context.Context, topic, group string) (note string, err error) {
	if b, bound := s.bindings[group]; bound {
		err = s.findTheirs(ctx, topic, group, b)
	} else {
		note, err = s.checkOwn(ctx, topic, group)
	}
	if err != nil {
		return "", err
	}
	old, err := s.describeStart(ctx, group)
	if err != nil {
		return "", err
	}
	note = strings.Trim(old+"; "+note, "; ")
	err = s.checkPermissions(ctx, topic, group)
	if errors.Is(err, errNotRabbitMQ) {
		return strings.TrimPrefix(note+"; "+err.Error(), "; "), nil
	}
	return note, err
}

// describeStart says how many messages wait in a queue from which no replica has consumed.
func (s *Server) describeStart(ctx context.Context, group string) (string, error) {
	used, _, unknown := s.recall(ctx, group)
	if used {
		return "", nil
	}
	queue, err := s.inspect(ctx, s.queueOf(group))
	if _, err := found(err); err != nil {
		return "", err
	}
	note := topiclog.OldMessages(int64(queue.Messages), "the queue "+s.queueOf(group), "")
	if unknown != nil && note != "" { // A check may come before the migration, of a new service or of an upgraded one.
		note = "the database cannot tell yet whether it has run, so presumably " + note
	}
	if queue.Consumers > 0 && s.onlyNamed(group) {
		note += fmt.Sprintf("; %d other consumers read the queue %s, and what they hold is not counted", queue.Consumers, queue.Name)
	}
	return note, nil
}

// checkOwn is for a group that has no binding.
func (s *Server) checkOwn(ctx context.Context, topic, group string) (note string, err error) {
	hasExchange, err := s.exchangeExists(ctx, topic)
	if err != nil {
		return "", err
	}
	kind := amqp.ExchangeFanout
	if hasExchange {
		if kind, err = s.declareExchange(ctx, topic); err != nil {
			return "", err
		}
	}
	hasQueue, err := s.queueExists(ctx, group)
	switch {
	case err != nil, hasQueue && kind == amqp.ExchangeFanout:
		return "", err
	case hasQueue:
		return fmt.Sprintf("the queue %s gets only what its own bindings to %s (kind: %s) let in; "+
			"see that it has some with rabbitmqctl list_bindings", group, topic, kind), nil
	case kind == kindHidden:
		note = `, and bind it with "#". This user may not ask what kind of exchange ` + topic +
			" is; if it is direct, give the consumer a Binding, or it gets nothing"
	}
	return "serve will create the queue " + group + note, s.checkBindable(ctx, topic, kind, group)
}

func (s *Server) checkPermissions(ctx context.Context, topic, group string) error {
	hasExchange, err := s.exchangeExists(ctx, topic)
	if err == nil && !hasExchange && !s.onlyNamed(group) {
		err = s.permitted(ctx, func(ch *amqp.Channel) error {
			return ch.ExchangeDeclare(topic, amqp.ExchangeFanout, true, false, false, false, amqp.Table{"alternate-exchange": 0})
		})
	}
	if err != nil {
		return err
	}
	queue := s.queueOf(group)
	hasQueue, err := s.queueExists(ctx, queue)
	if err != nil {
		return err
	}
	if err := s.onShared(ctx, func(conn *Connection) error { return conn.confirmNode(topic, queue) }); err != nil {
		return err
	}
	return s.permitted(ctx, func(ch *amqp.Channel) (err error) {
		if hasQueue {
			_, err = ch.Consume(queue, "", false, false, false, false, amqp.Table{"x-priority": "invalid"})
		} else {
			_, err = ch.QueueDeclare(queue, true, false, false, false, amqp.Table{"x-max-length": "invalid"})
		}
		return err
	})
}

func (s *Server) permitted(ctx context.Context, invalidRequest func(*amqp.Channel) error) error {
	err := s.onShared(ctx, func(conn *Connection) error {
		if !conn.isRabbitMQ() { // It might carry the request out.
			return errNotRabbitMQ
		}
		return conn.withChannel(invalidRequest)
	})
	if hasCode(err, amqp.PreconditionFailed) {
		return nil
	}
	return err
}
