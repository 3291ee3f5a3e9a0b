package interop

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	dto "github.com/prometheus/client_model/go"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/process"
	"example.com/millrace/internal/testenv"
)

// twice sends each message again, as a producer does that has not heard back.
type twice struct{ message.Publisher }

func (p twice) Publish(topic string, msgs ...*message.Message) error {
	return errors.Join(p.Publisher.Publish(topic, msgs...), p.Publisher.Publish(topic, msgs...))
}

func connect(t *testing.T, url string) (publisher message.Publisher, subscriber message.Subscriber) {
	var publisherErr, subscriberErr error
	if strings.HasPrefix(url, "amqp") {
		cfg := wamqp.NewDurablePubSubConfig(url, wamqp.GenerateQueueNameTopicNameWithSuffix("cqrs"))
		cfg.Publish.ChannelPoolSize = 1
		publisher, publisherErr = wamqp.NewPublisher(cfg, watermill.NopLogger{})
		subscriber, subscriberErr = wamqp.NewSubscriber(cfg, watermill.NopLogger{})
	} else {
		cfg := wkafka.SubscriberConfig{Brokers: kafkaHosts(url), OverwriteSaramaConfig: wkafka.DefaultSaramaSubscriberConfig()}
		cfg.OverwriteSaramaConfig.Consumer.Offsets.Initial = sarama.OffsetOldest
		publisher, publisherErr = wkafka.NewPublisher(wkafka.PublisherConfig{Brokers: cfg.Brokers}, watermill.NopLogger{})
		subscriber, subscriberErr = wkafka.NewSubscriber(cfg, watermill.NopLogger{})
	}
	require.NoError(t, errors.Join(publisherErr, subscriberErr))
	t.Cleanup(func() { publisher.Close() })
	return publisher, subscriber
}

func TestWatermillsCQRS(t *testing.T) {
	for _, broker := range []string{"apache-kafka", "rabbitmq"} {
		t.Run(broker+"/JSON", func(t *testing.T) {
			throughCQRS(t, broker, []string{"out=watermill"}, cqrs.JSONMarshaler{},
				func(n float64) *Counter { return &Counter{n} }, func(e *Counter) float64 { return e.Value })
		})
		t.Run(broker+"/Protobuf", func(t *testing.T) {
			throughCQRS(t, broker, []string{"in=watermill", "out=watermill-protobuf"}, cqrs.ProtoMarshaler{},
				func(n float64) *dto.Counter { return &dto.Counter{Value: new(n)} }, (*dto.Counter).GetValue)
		})
	}
}

// throughCQRS sends events with an event bus, and reads the service's own with an event processor.
func throughCQRS[E any](
	t *testing.T, broker string, formats []string, marshaler cqrs.CommandEventMarshaler,
	event func(float64) *E, valueOf func(*E) float64,
) {
	url := testenv.URL(t, broker)
	r := start(t, process.Settings{BrokerURL: url, TopicFormats: formats})
	publisher, subscriber := connect(t, url)

	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	require.NoError(t, err)
	defer router.Close()
	processor, err := cqrs.NewEventProcessorWithConfig(router, cqrs.EventProcessorConfig{
		Marshaler:              marshaler,
		GenerateSubscribeTopic: func(cqrs.EventProcessorGenerateSubscribeTopicParams) (string, error) { return r.out, nil },
		SubscriberConstructor: func(cqrs.EventProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return subscriber, nil
		},
	})
	require.NoError(t, err)
	values := make(chan float64, 10*events)
	require.NoError(t, processor.AddHandlers(cqrs.NewEventHandler("read", func(_ context.Context, e *E) error {
		values <- valueOf(e)
		return nil
	})))
	go func() { _ = router.Run(t.Context()) }() // The test fails if nothing arrives.
	testenv.Receive(t, router.Running())

	bus, err := cqrs.NewEventBusWithConfig(twice{publisher}, cqrs.EventBusConfig{
		Marshaler:            marshaler,
		GeneratePublishTopic: func(cqrs.GenerateEventPublishTopicParams) (string, error) { return r.in, nil },
	})
	require.NoError(t, err)
	for n := range events {
		require.NoError(t, bus.Publish(t.Context(), event(float64(n+1))))
	}
	r.awaitEachOnce()
	awaitValues(t, values)
}
