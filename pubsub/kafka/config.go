package kafka

import (
	"cmp"
	"errors"
	"strings"
	"time"

	"github.com/IBM/sarama"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/xdg-go/scram"

	"example.com/millrace/pubsub/backend"
)

// configure replaces the defaults that lose or stall messages.
func configure(u backend.URL) (*sarama.Config, error) {
	c := wkafka.DefaultSaramaSubscriberConfig()
	c.ClientID = "millrace"

	// A member that dies holds its partitions for the session timeout, unless
	// its successor has the same instance_id. Nothing waits for handlers at a
	// rebalance, so that can be short too, and with it the read timeout that
	// finds a silent connection.
	c.Consumer.Group.InstanceId = u.Options.Get("instance_id")
	c.Consumer.Group.Session.Timeout = 10 * time.Second
	c.Consumer.Group.Heartbeat.Interval = time.Second
	c.Consumer.Group.Rebalance.Timeout = 10 * time.Second
	c.Consumer.Group.Rebalance.Retry.Backoff = 250 * time.Millisecond
	c.Net.DialTimeout = 5 * time.Second
	c.Net.ReadTimeout = 15 * time.Second
	c.Net.WriteTimeout = 15 * time.Second

	c.Consumer.Offsets.Initial = sarama.OffsetOldest
	c.Consumer.Offsets.AutoCommit.Interval = 200 * time.Millisecond
	c.Consumer.IsolationLevel = sarama.ReadCommitted
	c.Consumer.MaxWaitTime = 100 * time.Millisecond // commits queue behind a waiting fetch
	c.Consumer.Retry.Backoff = 250 * time.Millisecond
	c.Consumer.Fetch.MaxBytes = backend.WindowBytes
	c.ChannelBufferSize = 16 // per partition, and outside the window's byte limit

	c.Producer.RequiredAcks = sarama.WaitForAll
	c.Producer.Idempotent = true
	c.Net.MaxOpenRequests = 1
	c.Producer.Return.Successes = true
	c.Producer.Partitioner = sarama.NewMurmur2Partitioner // as Java's client

	c.Metadata.Full = false
	c.Metadata.AllowAutoTopicCreation = false
	c.Metadata.RefreshFrequency = 30 * time.Second // finds added partitions

	var err error
	if c.Net.TLS.Config, err = u.TLS("sasl", "partitions", "instance_id"); err != nil {
		return nil, err
	}
	c.Net.TLS.Enable = c.Net.TLS.Config != nil
	if err := configureSASL(c, u); err != nil {
		return nil, err
	}
	return c, c.Validate()
}

func configureSASL(c *sarama.Config, u backend.URL) error {
	mechanism := strings.ToUpper(u.Options.Get("sasl"))
	if u.User == "" && mechanism == "" {
		return nil
	}
	if u.User == "" || u.Password == "" {
		return errors.New("SASL needs user:password@ before the host")
	}
	if c.Net.TLS.Enable { // without TLS, sending the password as it is must be asked for
		mechanism = cmp.Or(mechanism, sarama.SASLTypePlaintext)
	}
	sasl := &c.Net.SASL
	sasl.Enable, sasl.User, sasl.Password, sasl.Mechanism = true, u.User, u.Password, sarama.SASLMechanism(mechanism)
	switch mechanism {
	case sarama.SASLTypePlaintext:
	case sarama.SASLTypeSCRAMSHA256:
		sasl.SCRAMClientGeneratorFunc = func() sarama.SCRAMClient { return &scramClient{hash: scram.SHA256} }
	case sarama.SASLTypeSCRAMSHA512:
		sasl.SCRAMClientGeneratorFunc = func() sarama.SCRAMClient { return &scramClient{hash: scram.SHA512} }
	default:
		return errors.New("the option sasl must be plain, scram-sha-256 or scram-sha-512")
	}
	return nil
}

type scramClient struct {
	hash scram.HashGeneratorFcn
	*scram.ClientConversation
}

// Begin skips SASLprep, as Kafka does.
func (s *scramClient) Begin(user, password, authzID string) error {
	client, err := s.hash.NewClientUnprepped(user, password, authzID)
	if err == nil {
		s.ClientConversation = client.NewConversation()
	}
	return err
}
