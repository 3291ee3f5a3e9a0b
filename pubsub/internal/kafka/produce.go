package kafka

import (
	"cmp"
	"context"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// maxRequestBytes holds the largest record batch. Azure Event Hubs closes the connection past 1,046,528.
const maxRequestBytes = 1_040_000

type producer struct {
	cluster *Cluster
	client  *kgo.Client
}

// Producer keeps the client's defaults: it is idempotent, waits for all in-sync
// replicas, and hashes keys as Java's client does.
func (c *Cluster) Producer(ctx context.Context, topic string) (backend.Producer, error) {
	client, err := c.NewClient(ctx,
		kgo.DefaultProduceTopic(topic), kgo.ProducerBatchCompression(kgo.NoCompression()), kgo.ManualFlushing(),
		kgo.BrokerMaxWriteBytes(maxRequestBytes), kgo.ProduceRequestTimeout(c.Timeouts.Produce))
	if err != nil {
		return nil, err
	}
	return &producer{c, client}, nil
}

func (p *producer) Send(ctx context.Context, msgs []*message.Message) []error {
	records := make([]*kgo.Record, len(msgs))
	for i, msg := range msgs {
		records[i] = marshal(msg)
	}

	// An idempotent producer waits for the fate of what it has sent, and only closing interrupts that.
	defer context.AfterFunc(ctx, p.client.Close)()
	errs := make([]error, len(msgs))
	var answered sync.WaitGroup
	answered.Add(len(records))
	for i, record := range records {
		p.client.Produce(ctx, record, func(_ *kgo.Record, err error) {
			if err != nil {
				errs[i] = p.cluster.Explain(cmp.Or(ctx.Err(), err))
			}
			answered.Done()
		})
	}
	_ = p.client.Flush(ctx) // Each record gets an error of its own.
	answered.Wait()
	return errs
}

// SendRun is Send. Nothing leaves the client before the flush, so each
// partition gets one record batch, which Kafka stores whole or not at all.
func (p *producer) SendRun(ctx context.Context, msgs []*message.Message) error {
	return cmp.Or(p.Send(ctx, msgs)...)
}

func (p *producer) Close() error {
	p.client.Close()
	return nil
}

func marshal(msg *message.Message) *kgo.Record {
	record := &kgo.Record{Value: msg.Payload, Headers: []kgo.RecordHeader{{Key: event.UUIDHeader, Value: []byte(msg.UUID)}}}
	for name, value := range event.ForWire(msg).Metadata {
		record.Headers = append(record.Headers, kgo.RecordHeader{Key: name, Value: []byte(value)})
	}
	if key := msg.Metadata[event.Key]; key != "" {
		record.Key = []byte(key)
	}
	return record
}
