package kafka

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"example.com/millrace/internal/pause"
)

// Declare creates the topic if it is missing. A group needs no creating.
func (c *Cluster) Declare(ctx context.Context, topic, _ string) error {
	return c.Admin(ctx, func(client *kgo.Client) error {
		_, err := Describe(ctx, client, topic)
		if errors.Is(err, kerr.UnknownTopicOrPartition) {
			return c.create(ctx, client, topic)
		}
		return err
	})
}

func (c *Cluster) create(ctx context.Context, client *kgo.Client, topic string) error {
	err := MostReplicated(func(r Replication) error {
		_, err := kadm.NewClient(client).CreateTopic(ctx, c.Partitions, r.Replicas, r.Configs, topic)
		return err
	})
	if err != nil && !errors.Is(err, kerr.TopicAlreadyExists) {
		return fmt.Errorf("create the topic %s: %w", topic, err)
	}
	_, err = DescribeExisting(ctx, client, topic)
	return err
}

// OnceKnown asks about a topic that exists until a broker knows it. Each hears of a new one in its own time.
func OnceKnown(ctx context.Context, ask func() error) error {
	for deadline := time.Now().Add(AnswerTimeout); ; {
		err := ask()
		lags := errors.Is(err, kerr.UnknownTopicOrPartition) || errors.Is(err, kerr.LeaderNotAvailable)
		if !lags || time.Now().After(deadline) || !pause.For(ctx, 20*time.Millisecond) {
			return err
		}
	}
}

// DescribeExisting is [Describe] for a topic that may be new to some brokers.
func DescribeExisting(ctx context.Context, client *kgo.Client, topic string) (found Description, err error) {
	err = OnceKnown(ctx, func() error {
		found, err = Describe(ctx, client, topic)
		return err
	})
	return found, err
}

// Description is a topic, with the cluster that has it.
type Description struct {
	kmsg.MetadataResponseTopic
	Cluster string
	Brokers int // those that are alive
}

// Describe always asks a broker. kadm would answer from the client's cache.
func Describe(ctx context.Context, client *kgo.Client, topic string) (found Description, err error) {
	request := kmsg.NewPtrMetadataRequest()
	request.Topics = []kmsg.MetadataRequestTopic{{Topic: &topic}}
	request.IncludeTopicAuthorizedOperations = true
	response, err := request.RequestWith(ctx, client)
	if err != nil {
		return found, err
	}
	if len(response.Topics) != 1 {
		return found, fmt.Errorf("asked about the topic %s, and was told of %d", topic, len(response.Topics))
	}
	found = Description{MetadataResponseTopic: response.Topics[0], Brokers: len(response.Brokers)}
	if response.ClusterID != nil {
		found.Cluster = *response.ClusterID
	}
	if err := kerr.ErrorForCode(found.ErrorCode); err != nil {
		return found, fmt.Errorf("the topic %s: %w", topic, err)
	}
	return found, nil
}

// MinInSync is a setting of a topic.
const MinInSync = "min.insync.replicas"

// Replication is how a new topic is kept.
type Replication struct {
	Replicas int16
	Configs  map[string]*string
}

// MostReplicated calls create with the safest replication that the cluster accepts. Asking is better than
// counting brokers: one that is restarting is not listed, and a hosted cluster may insist on its own figures.
func MostReplicated(create func(Replication) error) (err error) {
	const clusterDefault = -1
	for _, r := range []Replication{
		{3, map[string]*string{MinInSync: new("2")}}, {3, nil}, {2, nil}, {clusterDefault, nil},
	} {
		err = create(r)
		if !errors.Is(err, kerr.InvalidReplicationFactor) && !errors.Is(err, kerr.PolicyViolation) &&
			!errors.Is(err, kerr.InvalidConfig) {
			break
		}
	}
	return err
}
