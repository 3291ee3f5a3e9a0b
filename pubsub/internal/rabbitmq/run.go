package rabbitmq

import (
	"context"
	"errors"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// runChannel is a channel in transaction mode.
type runChannel struct {
	*amqp.Channel
	returned chan amqp.Return
}

// SendRun publishes in an AMQP transaction. With confirms, a full queue could refuse one message and take
// the next. At a commit the broker hands all of them over in one step, so a quorum queue takes all or none.
//
// A classic queue decides on each message even then, and AMQP cannot tell
// which kinds are bound to an exchange. So the URL must vouch for them.
func (p *producer) SendRun(ctx context.Context, msgs []*message.Message) error {
	if !p.server.onlyQuorum {
		return errors.ErrUnsupported
	}
	for _, msg := range msgs {
		if _, apart := msg.Metadata[event.RoutingKey]; apart {
			// One of a key's messages might find a queue, and another none.
			return errors.ErrUnsupported
		}
	}
	defer context.AfterFunc(ctx, func() { p.Close() })()
	defer p.conn.passOverIfLate(ctx)
	if err := p.openRuns(); err != nil {
		return err
	}
	for _, msg := range msgs {
		if _, err := p.publish(p.runs.Channel, msg); err != nil {
			return err
		}
	}
	if err := p.runs.TxCommit(); err != nil {
		return err
	}
	if len(p.runs.returned) > 0 {
		return backend.ErrUnroutable
	}
	return nil
}

func (p *producer) openRuns() error {
	if p.runs != nil {
		return nil
	}
	channel, err := p.conn.Channel()
	if err != nil {
		return err
	}
	p.runs = &runChannel{channel, channel.NotifyReturn(make(chan amqp.Return, backend.MaxSend))}
	return channel.Tx()
}
