package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"net"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
)

// watermillServer is the backend with client=watermill: watermill-amqp's publisher and subscriber carry the messages.
type watermillServer struct{ *server }

// watermillConn is a connection that is not made again once it fails. Package pubsub starts afresh, and tries every host.
type watermillConn struct {
	*wamqp.ConnectionWrapper
	socket net.Conn
	plain  *connection // the same one, for what Watermill does not do
}

func (s watermillServer) connect(ctx context.Context, log watermill.LoggerAdapter) (*watermillConn, error) {
	var c *watermillConn
	plain, err := s.dialWith(ctx, func(uri string, cfg amqp.Config) (_ *amqp.Connection, err error) {
		tried := &watermillConn{}
		dial := cfg.Dial
		cfg.Dial = func(network, address string) (_ net.Conn, err error) {
			if tried.socket != nil {
				return nil, net.ErrClosed
			}
			tried.socket, err = dial(network, address)
			return tried.socket, err
		}
		tried.ConnectionWrapper, err = wamqp.NewConnection(wamqp.ConnectionConfig{AmqpURI: uri, AmqpConfig: &cfg}, log)
		if err != nil {
			return nil, err
		}
		c = tried
		return tried.Connection(), nil
	})
	if err != nil {
		return nil, err
	}
	c.plain = plain
	return c, nil
}

// Close cuts the socket if the broker does not answer.
func (c *watermillConn) Close() error {
	defer c.socket.Close()
	return backend.CloseSoon(c.ConnectionWrapper.Close)
}

// declared leaves the exchanges and queues to Declare.
type declared struct{}

func (declared) ExchangeDeclare(*amqp.Channel, string, wamqp.Config) error { return nil }

func (declared) BuildTopology(*amqp.Channel, wamqp.BuildTopologyParams, wamqp.Config, watermill.LoggerAdapter) error {
	return nil
}

// watermillProducer is also its publisher's marshaler and topology builder.
type watermillProducer struct {
	wamqp.DefaultMarshaler
	declared
	*watermillConn
	publisher *wamqp.Publisher
	bindings  producer // It only keeps the queues bound.

	routingKey string        // This is that of the message being sent.
	channel    *amqp.Channel // It is nil until the first message.
	returned   chan amqp.Return
	closed     chan *amqp.Error
}

func (s watermillServer) Producer(ctx context.Context, topic string) (backend.Producer, error) {
	conn, err := s.connect(ctx, nil)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { conn.socket.Close() })()
	p := &watermillProducer{watermillConn: conn, bindings: producer{server: s.server, exchange: topic, conn: conn.plain}}
	cfg := wamqp.NewDurablePubSubConfig("", nil)
	cfg.Marshaler, cfg.TopologyBuilder = p, p
	cfg.Publish = wamqp.PublishConfig{
		GenerateRoutingKey: func(string) string { return p.routingKey },
		Mandatory:          true,
		ConfirmDelivery:    true,
		ChannelPoolSize:    1, // Every message then takes the channel that ExchangeDeclare listens on.
	}
	if p.publisher, err = wamqp.NewPublisherWithConnection(cfg, watermill.NopLogger{}, conn.ConnectionWrapper); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return p, nil
}

// ExchangeDeclare is the one place where the publisher shows its channel. The publisher
// itself does not listen for returns, and so counts a message that no queue took as sent.
func (p *watermillProducer) ExchangeDeclare(channel *amqp.Channel, _ string, _ wamqp.Config) error {
	p.channel = channel
	p.returned = channel.NotifyReturn(make(chan amqp.Return, 1))
	p.closed = channel.NotifyClose(make(chan *amqp.Error, 1))
	return nil
}

func (*watermillProducer) Marshal(msg *message.Message) (amqp.Publishing, error) { return marshal(msg) }

func (p *watermillProducer) Send(ctx context.Context, msgs []*message.Message) []error {
	defer context.AfterFunc(ctx, func() { p.socket.Close() })() // Publish has no deadline.
	defer p.plain.passOverIfLate(ctx)
	defer func() { p.bindings.binder.sent = time.Now() }()
	broken := p.bindings.restoreBindings(ctx)
	return backend.SendEach(ctx, msgs, func(msg *message.Message) error {
		if broken != nil {
			return broken
		}
		p.routingKey = routingKeyOf(msg)
		err := p.publisher.Publish(p.bindings.exchange, msg)
		switch {
		case p.channel != nil && p.channel.IsClosed(): // The publisher would open another, on which nobody listens.
			broken = explain(cmp.Or(<-p.closed, amqp.ErrClosed))
			return broken
		case len(p.returned) > 0:
			<-p.returned
			return backend.ErrUnroutable
		}
		return err
	})
}
