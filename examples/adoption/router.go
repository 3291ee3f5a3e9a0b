package main

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
)

// This file is the service as it was before Millrace.

var log = watermill.NewSlogLogger(slog.Default())

// newRouter returns a router with the handlers that have not moved, or nil if all have.
func newRouter(pool *pgxpool.Pool, brokerURL string, moved []string) (*message.Router, error) {
	all := []cqrs.EventHandler{
		cqrs.NewEventHandler("charge", func(ctx context.Context, e *OrderPlaced) error { return charge(ctx, pool, *e) }),
		cqrs.NewEventHandler("reward", func(ctx context.Context, e *OrderPlaced) error { return reward(ctx, pool, *e) }),
	}
	left := slices.DeleteFunc(all, func(h cqrs.EventHandler) bool { return slices.Contains(moved, h.HandlerName()) })
	if len(left) == 0 {
		return nil, nil
	}
	router, err := message.NewRouter(message.RouterConfig{}, log)
	if err != nil {
		return nil, err
	}
	processor, err := cqrs.NewEventProcessorWithConfig(router, cqrs.EventProcessorConfig{
		GenerateSubscribeTopic: func(cqrs.EventProcessorGenerateSubscribeTopicParams) (string, error) { return "orders", nil },
		SubscriberConstructor: func(p cqrs.EventProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return newSubscriber(brokerURL, p.HandlerName)
		},
		Marshaler: cqrs.JSONMarshaler{},
		Logger:    log,
	})
	if err != nil {
		return nil, err
	}
	return router, processor.AddHandlers(left...)
}

// newSubscriber gives the handler charge the Kafka group billing-charge, or the queue orders_charge.
func newSubscriber(brokerURL, handler string) (message.Subscriber, error) {
	address, isKafka := strings.CutPrefix(brokerURL, "kafka://")
	if !isKafka {
		return amqp.NewSubscriber(amqp.NewDurablePubSubConfig(brokerURL, amqp.GenerateQueueNameTopicNameWithSuffix(handler)), log)
	}
	config := kafka.DefaultSaramaSubscriberConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.Group.Session.Timeout = 6 * time.Second
	config.Consumer.Group.Heartbeat.Interval = time.Second
	address, _, _ = strings.Cut(address, "?")
	return kafka.NewSubscriber(kafka.SubscriberConfig{
		Brokers: []string{address}, ConsumerGroup: "billing-" + handler, Unmarshaler: kafka.DefaultMarshaler{}, OverwriteSaramaConfig: config,
	}, log)
}
