package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

const minInSync = "min.insync.replicas"

// replication is how a new topic is kept.
type replication struct {
	replicas int16
	configs  map[string]*string
}

// mostReplicated calls create with the safest replication that the cluster accepts. Asking is better than
// counting brokers: one that is restarting is not listed, and a hosted cluster may insist on its own figures.
func mostReplicated(create func(replication) error) (err error) {
	const clusterDefault = -1
	for _, r := range []replication{
		{3, map[string]*string{minInSync: new("2")}}, {3, nil}, {2, nil}, {clusterDefault, nil},
	} {
		err = create(r)
		if !errors.Is(err, kerr.InvalidReplicationFactor) && !errors.Is(err, kerr.PolicyViolation) &&
			!errors.Is(err, kerr.InvalidConfig) {
			break
		}
	}
	return err
}

// checkReplicas says why the topic could lose confirmed records along with one broker.
// That is only a note where the cluster is too small to do better.
func checkReplicas(ctx context.Context, client *kgo.Client, topic string, found description) (note string, err error) {
	replicas := math.MaxInt
	for _, partition := range found.Partitions {
		replicas = min(replicas, len(partition.Replicas))
	}
	var fault, remedy string
	switch {
	case replicas == 1:
		fault, remedy = "has one replica", "give it three with kafka-reassign-partitions.sh"
	case needsOnlyItsLeader(ctx, client, topic):
		fault, remedy = "has "+minInSync+"=1", "give it three replicas, and set that to 2 with kafka-configs.sh"
	default:
		return "", nil
	}
	note = fmt.Sprintf("the topic %s %s, so it can lose records with one broker", topic, fault)
	if found.brokers < 3 {
		return note, nil
	}
	return "", fmt.Errorf("%s; %s", note, remedy)
}

// needsOnlyItsLeader reports false if this user may not read the topic's settings.
func needsOnlyItsLeader(ctx context.Context, client *kgo.Client, topic string) bool {
	inSync, _ := topicConfig(ctx, client, topic, minInSync)
	return inSync == "1"
}

// topicConfig returns one of a topic's settings, if the broker tells it.
func topicConfig(ctx context.Context, client *kgo.Client, topic, name string) (value string, known bool) {
	var described kadm.ResourceConfigs
	_ = onceKnown(ctx, func() (err error) {
		described, err = kadm.NewClient(client).DescribeTopicConfigs(ctx, topic)
		for _, resource := range described {
			err = cmp.Or(err, resource.Err)
		}
		return err
	})
	for _, resource := range described {
		for _, config := range resource.Configs {
			if config.Key == name {
				return config.MaybeValue(), true
			}
		}
	}
	return "", false
}
