package kafka

import (
	"context"
	"errors"
	"slices"

	"github.com/IBM/sarama"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

type producer struct {
	cluster *cluster
	topic   string
	sync    sarama.SyncProducerContext
}

func (c *cluster) Producer(_ context.Context, topic string) (backend.Producer, error) {
	sync, err := sarama.NewSyncProducer(c.addresses, c.config)
	if err != nil {
		return nil, c.explain(err)
	}
	return &producer{c, topic, sync.(sarama.SyncProducerContext)}, nil
}

func (p *producer) Send(ctx context.Context, msgs []*message.Message) []error {
	records := make([]*sarama.ProducerMessage, len(msgs))
	for i, msg := range msgs {
		record, err := wkafka.DefaultMarshaler{}.Marshal(p.topic, event.ForWire(msg))
		if err != nil {
			return slices.Repeat([]error{err}, len(msgs))
		}
		if key := msg.Metadata[event.Key]; key != "" {
			record.Key = sarama.StringEncoder(key)
		}
		record.Metadata = i
		records[i] = record
	}
	err := p.sync.SendMessagesContext(ctx, records)
	failures, ok := errors.AsType[sarama.ProducerErrors](err)
	if !ok {
		return slices.Repeat([]error{err}, len(msgs))
	}
	errs := make([]error, len(msgs))
	for _, failure := range failures {
		errs[failure.Msg.Metadata.(int)] = p.cluster.explain(failure.Err)
	}
	return errs
}

// Close does not wait for messages that Send has already reported as failed.
func (p *producer) Close() error {
	go p.sync.Close()
	return nil
}
