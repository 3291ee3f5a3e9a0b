package main

import (
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	watermillnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats.go"

	"example.com/millrace/pubsub"
)

// jetStream keeps a stream for each topic, and a durable consumer for each group.
// JetStream allows no dots in those names, so topics must have none.
var jetStream = pubsub.Plugin{
	Publisher: func(url string) (message.Publisher, error) {
		return watermillnats.NewPublisher(watermillnats.PublisherConfig{
			URL:       url,
			JetStream: watermillnats.JetStreamConfig{AutoProvision: true},
		}, watermill.NopLogger{})
	},
	Subscriber: func(url, group string) (message.Subscriber, error) {
		durable := strings.ReplaceAll(group, ".", "_")
		return watermillnats.NewSubscriber(watermillnats.SubscriberConfig{
			URL:              url,
			QueueGroupPrefix: durable,
			CloseTimeout:     time.Second,
			JetStream: watermillnats.JetStreamConfig{
				AutoProvision: true,
				DurablePrefix: durable,
				// With one message out at a time, a redelivery cannot overtake a later message.
				SubscribeOptions: []nats.SubOpt{
					nats.DeliverAll(), nats.ManualAck(), nats.MaxAckPending(1), nats.AckWait(5 * time.Second),
				},
			},
		}, watermill.NopLogger{})
	},
}
