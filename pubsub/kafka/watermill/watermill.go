// Package watermill lets a Kafka URL have client=watermill, with which watermill-kafka's
// publisher and subscriber carry the messages. Import it for that effect:
//
//	import _ "example.com/millrace/pubsub/kafka/watermill"
package watermill

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/IBM/sarama"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"

	"example.com/millrace/internal/contain"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/internal/kafka"
	"example.com/millrace/pubsub/internal/wclient"
	_ "example.com/millrace/pubsub/kafka" // It makes kafka:// known.
)

func init() {
	kafka.WithWatermill = func(c *kafka.Cluster) backend.Backend { return cluster{c} }
}

// cluster leaves all but sending and consuming to the default client.
type cluster struct{ *kafka.Cluster }

// saramaConfig replaces each default that could lose, reorder or stall a message.
func (c cluster) saramaConfig() (*sarama.Config, error) {
	cfg := wkafka.DefaultSaramaSubscriberConfig()
	cfg.Net.DialTimeout = kafka.AnswerTimeout
	cfg.Net.WriteTimeout = c.Timeouts.Request
	cfg.Net.ReadTimeout = c.Timeouts.Session + c.Timeouts.Request // Joining a group may take a whole session.
	cfg.Metadata.Full = false
	cfg.Metadata.AllowAutoTopicCreation = false
	cfg.Metadata.RefreshFrequency = 10 * time.Second // This finds added partitions.

	cfg.Producer.Return.Successes = true
	cfg.Producer.RequiredAcks = sarama.WaitForAll
	cfg.Producer.Timeout = c.Timeouts.Produce
	cfg.Producer.Partitioner = sarama.NewMurmur2Partitioner

	cfg.ChannelBufferSize = 16 // This many records are read ahead in each partition, whatever their size.
	cfg.Consumer.IsolationLevel = sarama.ReadCommitted
	cfg.Consumer.MaxWaitTime = 250 * time.Millisecond
	cfg.Consumer.Offsets.Initial = sarama.OffsetOldest
	cfg.Consumer.Offsets.AutoCommit.Interval = kafka.CommitInterval
	cfg.Consumer.Group.Session.Timeout = c.Timeouts.Session
	cfg.Consumer.Group.Rebalance.Timeout = c.Timeouts.Session
	cfg.Consumer.Group.Heartbeat.Interval = c.Timeouts.Heartbeat
	cfg.Consumer.Group.Rebalance.GroupStrategies = []sarama.BalanceStrategy{ // The default client offers the same.
		sarama.NewBalanceStrategyRange(), sarama.NewBalanceStrategyRoundRobin(), sarama.NewBalanceStrategySticky(),
	}

	secure, err := c.URL.TLS(kafka.OptionNames...)
	cfg.Net.TLS.Enable, cfg.Net.TLS.Config = secure != nil, secure
	if err != nil || c.URL.User == "" {
		return cfg, err
	}
	mechanism, err := kafka.SASLMechanism(c.URL, secure != nil)
	if err != nil {
		return nil, err
	}
	cfg.Net.SASL.Enable = true
	cfg.Net.SASL.Mechanism = sarama.SASLMechanism(mechanism.Name())
	cfg.Net.SASL.User, cfg.Net.SASL.Password = c.URL.User, c.URL.Password
	if b, ok := mechanism.(kafka.Bearer); ok {
		cfg.Net.SASL.TokenProvider = tokenProvider{b}
	}
	cfg.Net.SASL.SCRAMClientGeneratorFunc = func() sarama.SCRAMClient { return &scramClient{mechanism: mechanism} }
	return cfg, nil
}

type tokenProvider struct{ bearer kafka.Bearer }

func (p tokenProvider) Token() (*sarama.AccessToken, error) {
	token, err := p.bearer.Token()
	return &sarama.AccessToken{Token: token, Extensions: p.bearer.Extensions()}, err
}

// scramClient lends sarama the SCRAM of franz-go, since it has none.
type scramClient struct {
	mechanism sasl.Mechanism
	session   sasl.Session
	done      bool
}

func (*scramClient) Begin(_, _, _ string) error { return nil }
func (s *scramClient) Done() bool               { return s.done }

func (s *scramClient) Step(challenge string) (_ string, err error) {
	var response []byte
	if s.session == nil {
		s.session, response, err = s.mechanism.Authenticate(context.Background(), "")
	} else {
		s.done, response, err = s.session.Challenge([]byte(challenge))
	}
	return string(response), err
}

// explainSarama gives one of Kafka's error codes the same advice as it gets from the default client.
func (c cluster) explainSarama(err error) error {
	if code, ok := errors.AsType[sarama.KError](err); ok && code != sarama.ErrNoError {
		err = fmt.Errorf("sarama: %w", kerr.ErrorForCode(int16(code)))
	}
	return c.Explain(err)
}

// keyedMarshaler is Watermill's own, with the ordering key as the record's key.
type keyedMarshaler struct{}

func (keyedMarshaler) Marshal(topic string, msg *message.Message) (*sarama.ProducerMessage, error) {
	record, err := wkafka.DefaultMarshaler{}.Marshal(topic, event.ForWire(msg))
	if key := msg.Metadata[event.Key]; err == nil && key != "" {
		record.Key = sarama.StringEncoder(key)
	}
	return record, err
}

func (keyedMarshaler) Unmarshal(record *sarama.ConsumerMessage) (*message.Message, error) {
	same := &kgo.Record{Key: record.Key, Value: record.Value, Timestamp: record.Timestamp}
	for _, header := range record.Headers {
		same.Headers = append(same.Headers, kgo.RecordHeader{Key: string(header.Key), Value: header.Value})
	}
	return kafka.Unmarshal(same), nil
}

type producer struct {
	cluster cluster
	topic   string
	config  wkafka.PublisherConfig

	mu        sync.Mutex        // A publish goes on after Send has given up on it, and Close must wait for it.
	publisher *wkafka.Publisher // The first publish makes it, since that connects and takes no context.
}

func (c cluster) Producer(_ context.Context, topic string) (backend.Producer, error) {
	cfg, err := c.saramaConfig()
	if err != nil {
		return nil, err
	}
	cfg.Producer.Idempotent = true
	cfg.Net.MaxOpenRequests = 1
	config := wkafka.PublisherConfig{Brokers: c.Addresses, Marshaler: keyedMarshaler{}, OverwriteSaramaConfig: cfg}
	return &producer{cluster: c, topic: topic, config: config}, nil
}

func (p *producer) Send(ctx context.Context, msgs []*message.Message) []error {
	return backend.SendEach(ctx, msgs, func(msg *message.Message) error {
		return p.cluster.explainSarama(contain.Do(ctx, func() error { return p.publish(ctx, msg) }))
	})
}

func (p *producer) publish(ctx context.Context, msg *message.Message) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if p.publisher == nil {
		if p.publisher, err = wkafka.NewPublisher(p.config, nil); err != nil {
			return err
		}
	}
	return p.publisher.Publish(p.topic, msg)
}

func (p *producer) Close() error {
	return wclient.CloseSoon(func() error {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.publisher == nil {
			return nil
		}
		return p.publisher.Close()
	})
}
