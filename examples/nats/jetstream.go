package main

import (
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats.go"

	"example.com/millrace/pubsub"
)

// jetStream keeps a stream for each topic, and a durable consumer for each group.
// JetStream allows no dots in those names, so topics must have none.
var jetStream = pubsub.Plugin{
	Publisher: func(url string) (message.Publisher, error) {
		return wnats.NewPublisher(wnats.PublisherConfig{
			URL:       url,
			JetStream: wnats.JetStreamConfig{AutoProvision: true},
		}, watermill.NopLogger{})
	},
	Subscriber: func(url, group string) (message.Subscriber, error) {
		durable := strings.ReplaceAll(group, ".", "_")
		return wnats.NewSubscriber(wnats.SubscriberConfig{
			URL:              url,
			QueueGroupPrefix: durable,
			CloseTimeout:     time.Second,
			JetStream: wnats.JetStreamConfig{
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
