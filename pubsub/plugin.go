package pubsub

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/contain"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// Plugin connects a broker that has a Watermill publisher and subscriber.
// Each function gets the broker's whole URL, and is called again after a failure.
type Plugin struct {
	// Publisher must return from Publish only once the broker has stored the message.
	Publisher func(url string) (message.Publisher, error)

	// Subscriber must be durable for the group: it delivers again whatever was not acked.
	// If it is a message.SubscribeInitializer, that is called before anything is published.
	Subscriber func(url, group string) (message.Subscriber, error)
}

// Register makes URLs that begin with scheme:// use the plugin. Call it in main, before the service starts.
func Register(scheme string, p Plugin) {
	if p.Publisher == nil || p.Subscriber == nil {
		panic("pubsub.Register: the plugin for " + scheme + " needs both a Publisher and a Subscriber")
	}
	open := func(u backend.URL, env backend.Env) (backend.Backend, error) {
		return &plugged{Plugin: p, url: u.Raw, report: env.Report}, nil
	}
	backend.Register(backend.Driver{Open: open, System: scheme}, strings.ToLower(scheme))
}

// plugged makes a Plugin a backend.
type plugged struct {
	Plugin
	url    string
	report backend.Reporter
}

func (*plugged) Close() error { return nil }

// Watermill's interfaces cannot count.
func (*plugged) Backlog(context.Context, string, string) (int64, error) {
	return 0, errors.ErrUnsupported
}

// Ping connects a publisher, which is as much as Watermill's interfaces allow.
func (p *plugged) Ping(ctx context.Context) error {
	return contain.Do(ctx, func() error {
		publisher, err := p.Publisher(p.url)
		if err != nil {
			return err
		}
		return publisher.Close()
	})
}

func (p *plugged) Declare(ctx context.Context, topic, group string) error {
	if group == "" {
		return nil
	}
	return contain.Do(ctx, func() error {
		subscriber, err := p.Subscriber(p.url, group)
		if err != nil {
			return err
		}
		defer subscriber.Close()
		if initializer, ok := subscriber.(message.SubscribeInitializer); ok {
			return initializer.SubscribeInitialize(topic)
		}
		return nil
	})
}

func (p *plugged) Consume(ctx context.Context, topic, group string, out chan<- backend.Delivery) error {
	subscriber, err := p.Subscriber(p.url, group)
	if err != nil {
		return err
	}
	defer subscriber.Close()

	subscription, unsubscribe := context.WithCancel(context.WithoutCancel(ctx))
	defer unsubscribe()
	deliveries, err := subscriber.Subscribe(subscription, topic)
	if err != nil {
		return err
	}
	p.report.Problem(group, nil)
	return backend.Feed(ctx, deliveries, out)
}

type pluggedProducer struct {
	message.Publisher
	topic string
}

func (p *plugged) Producer(_ context.Context, topic string) (backend.Producer, error) {
	publisher, err := p.Publisher(p.url)
	if err != nil {
		return nil, err
	}
	return pluggedProducer{publisher, topic}, nil
}

// Send makes headers of the ordering key and the date.
func (p pluggedProducer) Send(ctx context.Context, msgs []*message.Message) []error {
	return backend.SendEach(ctx, msgs, func(msg *message.Message) error {
		wire := event.ForWire(msg).Copy()
		event.Received(wire, msg.Metadata[event.Key], "", time.Now())
		wire.SetContext(ctx)
		return contain.Do(ctx, func() error { return p.Publish(p.topic, wire) })
	})
}
