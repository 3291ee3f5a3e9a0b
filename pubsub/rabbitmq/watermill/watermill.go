// Package watermill lets a RabbitMQ URL have client=watermill, with which watermill-amqp's
// publisher and subscriber carry the messages. Import it for that effect:
//
//	import _ "example.com/millrace/pubsub/rabbitmq/watermill"
package watermill

import (
	"cmp"
	"context"
	"errors"
	"net"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/internal/rabbitmq"
	"example.com/millrace/pubsub/internal/wclient"
	_ "example.com/millrace/pubsub/rabbitmq" // It makes amqp:// known.
)

func init() {
	rabbitmq.WithWatermill = func(s *rabbitmq.Server) backend.Backend { return server{s} }
}

// server leaves all but sending and consuming to the default client.
type server struct{ *rabbitmq.Server }

// connection is a connection that is not made again once it fails. Package pubsub starts afresh, and tries every host.
type connection struct {
	*wamqp.ConnectionWrapper
	socket net.Conn
	plain  *rabbitmq.Connection // the same one, for what Watermill does not do
}

func (s server) connect(ctx context.Context, log watermill.LoggerAdapter) (*connection, error) {
	var c *connection
	plain, err := s.DialWith(ctx, func(uri string, cfg amqp.Config) (_ *amqp.Connection, err error) {
		tried := &connection{}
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
func (c *connection) Close() error {
	defer c.socket.Close()
	return wclient.CloseSoon(c.ConnectionWrapper.Close)
}

// declared leaves the exchanges and queues to Declare.
type declared struct{}

func (declared) ExchangeDeclare(*amqp.Channel, string, wamqp.Config) error { return nil }

func (declared) BuildTopology(*amqp.Channel, wamqp.BuildTopologyParams, wamqp.Config, watermill.LoggerAdapter) error {
	return nil
}

// producer is also its publisher's marshaler and topology builder.
type producer struct {
	wamqp.DefaultMarshaler
	declared
	*connection
	publisher *wamqp.Publisher
	binder    *rabbitmq.Binder
	exchange  string

	routingKey string        // This is that of the message being sent.
	channel    *amqp.Channel // It is nil until the first message.
	returned   chan amqp.Return
	closed     chan *amqp.Error
}

func (s server) Producer(ctx context.Context, topic string) (backend.Producer, error) {
	conn, err := s.connect(ctx, nil)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { conn.socket.Close() })()
	p := &producer{connection: conn, binder: s.NewBinder(conn.plain, topic), exchange: topic}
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
func (p *producer) ExchangeDeclare(channel *amqp.Channel, _ string, _ wamqp.Config) error {
	p.channel = channel
	p.returned = channel.NotifyReturn(make(chan amqp.Return, 1))
	p.closed = channel.NotifyClose(make(chan *amqp.Error, 1))
	return nil
}

func (*producer) Marshal(msg *message.Message) (amqp.Publishing, error) {
	return rabbitmq.Marshal(msg), nil
}

func (p *producer) Send(ctx context.Context, msgs []*message.Message) []error {
	defer context.AfterFunc(ctx, func() { p.socket.Close() })() // Publish has no deadline.
	var broken error
	return p.binder.Send(ctx, msgs, func(msg *message.Message) error {
		if broken != nil {
			return broken
		}
		p.routingKey = rabbitmq.RoutingKeyOf(msg)
		err := p.publisher.Publish(p.exchange, msg)
		switch {
		case p.channel != nil && p.channel.IsClosed(): // The publisher would open another, on which nobody listens.
			broken = rabbitmq.Explain(cmp.Or(<-p.closed, amqp.ErrClosed))
			return broken
		case len(p.returned) > 0:
			<-p.returned
			return backend.ErrUnroutable
		}
		return err
	})
}
