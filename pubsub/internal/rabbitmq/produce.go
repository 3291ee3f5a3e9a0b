package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

type producer struct {
	server   *Server
	binder   binder
	exchange string
	conn     *Connection
	channel  *amqp.Channel
	returned chan amqp.Return
	closed   chan *amqp.Error
	runs     *runChannel // nil until the first SendRun
}

// Producer opens a connection of its own, with confirms.
func (s *Server) Producer(ctx context.Context, topic string) (backend.Producer, error) {
	conn, err := s.dial(ctx)
	if err != nil {
		return nil, err
	}
	channel, err := conn.Channel()
	if err == nil {
		err = channel.Confirm(false)
	}
	if err != nil {
		return nil, errors.Join(err, hangUp(conn))
	}
	return &producer{
		server: s, exchange: topic, conn: conn, channel: channel,
		returned: channel.NotifyReturn(make(chan amqp.Return, backend.MaxSend)),
		closed:   channel.NotifyClose(make(chan *amqp.Error, 1)),
	}, nil
}

// Send writes every message before it waits for the first confirmation.
func (p *producer) Send(ctx context.Context, msgs []*message.Message) []error {
	// A broker that is short of memory or disk stops reading, and only closing interrupts the write.
	defer context.AfterFunc(ctx, func() { p.Close() })()
	defer p.conn.passOverIfLate(ctx)

	defer func() { p.binder.sent = time.Now() }()
	if err := p.restoreBindings(ctx); err != nil {
		return slices.Repeat([]error{err}, len(msgs))
	}
	errs := make([]error, len(msgs))
	confirmations := make([]*amqp.DeferredConfirmation, len(msgs))
	for i, msg := range msgs {
		confirmations[i], errs[i] = p.publish(p.channel, msg)
	}
	for i, confirmation := range confirmations {
		if errs[i] != nil {
			continue
		}
		if stored, err := confirmation.WaitContext(ctx); !stored {
			errs[i] = cmp.Or(err, errors.New("the broker did not confirm the message; a queue may be full"))
		}
	}

	// A message that no queue took is returned, and then confirmed all the same.
	unroutable := map[string]bool{}
	for len(p.returned) > 0 {
		uuid, _ := (<-p.returned).Headers[event.UUIDHeader].(string)
		unroutable[uuid] = true
	}
	var cause error
	if len(p.closed) > 0 {
		cause = Explain(<-p.closed)
	}
	for i, msg := range msgs {
		if unroutable[msg.UUID] {
			errs[i] = backend.ErrUnroutable
		} else if errs[i] != nil {
			errs[i] = cmp.Or(cause, errs[i])
		}
	}
	return errs
}

const (
	defaultContentType = "application/json"

	// orderingKeyHeader carries the ordering key, since a routing key may be something else.
	orderingKeyHeader = "_ordering_key"
)

func (p *producer) publish(channel *amqp.Channel, msg *message.Message) (*amqp.DeferredConfirmation, error) {
	const mandatory = true
	return channel.PublishWithDeferredConfirm(p.exchange, RoutingKeyOf(msg), mandatory, false, Marshal(msg))
}

// Marshal writes what watermill-amqp does, and adds AMQP's own properties.
func Marshal(msg *message.Message) amqp.Publishing {
	publishing := amqp.Publishing{
		Body:         msg.Payload,
		Headers:      amqp.Table{event.UUIDHeader: msg.UUID},
		DeliveryMode: amqp.Persistent,
		Timestamp:    time.Now(),
		ContentType:  defaultContentType,
	}
	for name, value := range event.ForWire(msg).Metadata {
		publishing.Headers[name] = value
	}
	if contentType := msg.Metadata["content-type"]; contentType != "" && len(contentType) <= event.MaxKey {
		publishing.ContentType = contentType
	}
	if len(msg.UUID) <= event.MaxKey {
		publishing.MessageId = msg.UUID
	}
	if _, apart := msg.Metadata[event.RoutingKey]; apart || msg.Metadata[event.Key] != "" {
		publishing.Headers[orderingKeyHeader] = msg.Metadata[event.Key]
	}
	return publishing
}

// RoutingKeyOf returns the ordering key, unless the message has a routing key apart from that.
func RoutingKeyOf(msg *message.Message) string {
	if key, apart := msg.Metadata[event.RoutingKey]; apart {
		return key
	}
	return msg.Metadata[event.Key]
}

func (p *producer) Close() error { return hangUp(p.conn) }
