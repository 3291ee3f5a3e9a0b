package rabbitmq

import (
	"context"

	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
)

// Retire deletes the queue that has the group's name, unless a binding names that queue.
func (s *Server) Retire(ctx context.Context, topic, group string) (note string, err error) {
	for other, b := range s.bindings {
		if b.Queue != "" && s.queueOf(other) == group {
			return "the queue " + group + " is left as it is, since a Binding names it", nil
		}
	}

	// A quorum queue cannot be deleted "if unused", so this looks first. Both
	// go to one node, since one that is cut off would say that nobody consumes.
	err = s.onChannel(ctx, func(ch *amqp.Channel) error {
		queue, err := ch.QueueDeclarePassive(group, true, false, false, false, nil)
		if err != nil {
			return err
		}
		if queue.Consumers > 0 {
			return backend.ErrInUse
		}
		_, err = ch.QueueDelete(group, false, false, false)
		return err
	})
	if hasCode(err, amqp.NotFound) {
		note = "it has no queue of its own, and one that its Binding named is left as it is"
	} else if err != nil {
		return "", err
	}

	// A queue that is remembered would be made again, and reported as a loss.
	s.known.forgetQueue(topic, group)
	if s.DB == nil {
		return note, nil
	}
	_, err = s.DB.ExecContext(ctx, `DELETE FROM millrace_broker_queues WHERE broker = $1 AND queue = $2`, s.name(), group)
	return note, err
}
