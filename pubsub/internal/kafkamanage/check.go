package kafkamanage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"example.com/millrace/pubsub/internal/kafka"
	"example.com/millrace/pubsub/topiclog"
)

func (c cluster) Check(ctx context.Context, topic, group string) (note string, err error) {
	err = c.Admin(ctx, func(client *kgo.Client) error {
		if err := checkGroup(ctx, client, c.IdentityOf(group).Group); err != nil {
			return err
		}
		change, err := c.CheckMove(ctx, client, topic, group)
		if err != nil {
			return err
		}
		found, err := kafka.Describe(ctx, client, topic)
		if errors.Is(err, kerr.UnknownTopicOrPartition) {
			if err = c.checkCreation(ctx, client, topic); !errors.Is(err, kerr.TopicAlreadyExists) {
				note = "serve will create the topic " + topic
				return err
			}
			found, err = kafka.DescribeExisting(ctx, client, topic)
		}
		if err != nil {
			return err
		}
		allowed := kadm.DecodeACLOperations(found.AuthorizedOperations)
		if len(allowed) > 0 && !slices.Contains(allowed, kadm.OpRead) {
			return fmt.Errorf("read the topic %s: %w", topic, kerr.TopicAuthorizationFailed)
		}
		note, err = checkReplicas(ctx, client, topic, found)
		if len(allowed) > 0 && !slices.Contains(allowed, kadm.OpWrite) {
			note += "; this user may not write to " + topic + ", which matters if a handler emits to it"
		}
		if err != nil {
			return err
		}
		start, err := c.describeStart(ctx, client, topic, group, change)
		note = strings.Trim(start+"; "+strings.TrimPrefix(note, "; "), "; ")
		return err
	})
	return note, err
}

// describeStart says how many records a consumer that has not run is about to read.
func (c cluster) describeStart(ctx context.Context, client *kgo.Client, topic, group string, change *kafka.Move) (string, error) {
	s, err := c.TakeSurvey(ctx, client, topic, group)
	if err != nil || change == nil && s.HasOffsets() {
		return "", err
	}
	span, err := spanOf(ctx, s, kadm.NewClient(client), topic, c.Starts[group])
	if err != nil {
		return "", err
	}
	unread := span.Size() - span.Passed().Size()
	if change == nil {
		return topiclog.OldMessages(unread, topic, ", or name its group in the option ConsumerGroup"), nil
	}
	note := fmt.Sprintf("it goes on from the offsets of the group %q, with %d messages to read", c.IdentityOf(group).Group, unread)
	if err := c.CheckAssignment(ctx, client, topic, group); errors.Is(err, kafka.ErrNotAlone) {
		return note + "; " + err.Error(), nil
	} else if err != nil {
		return "", err
	}
	return note, nil
}

// checkGroup sends the heartbeat of a member that does not exist. Kafka checks the permission first.
func checkGroup(ctx context.Context, client *kgo.Client, group string) error {
	request := kmsg.NewPtrHeartbeatRequest()
	request.Group = group
	request.MemberID = "check"
	response, err := request.RequestWith(ctx, client)
	if err == nil && response.ErrorCode == kerr.GroupAuthorizationFailed.Code {
		err = kerr.GroupAuthorizationFailed
	}
	if err != nil {
		return fmt.Errorf("the group %s: %w", group, err)
	}
	return nil
}

func (c cluster) checkCreation(ctx context.Context, client *kgo.Client, topic string) error {
	err := kafka.MostReplicated(func(r kafka.Replication) error {
		trial, err := kadm.NewClient(client).ValidateCreateTopics(ctx, c.Partitions, r.Replicas, r.Configs, topic)
		return cmp.Or(err, trial.Error())
	})
	if err != nil {
		return fmt.Errorf("create the topic %s: %w", topic, err)
	}
	return nil
}

// checkReplicas says why the topic could lose confirmed records along with one broker.
// That is only a note where the cluster is too small to do better.
func checkReplicas(ctx context.Context, client *kgo.Client, topic string, found kafka.Description) (note string, err error) {
	replicas := math.MaxInt
	for _, partition := range found.Partitions {
		replicas = min(replicas, len(partition.Replicas))
	}
	var fault, remedy string
	switch {
	case replicas == 1:
		fault, remedy = "has one replica", "give it three with kafka-reassign-partitions.sh"
	case needsOnlyItsLeader(ctx, client, topic):
		fault, remedy = "has "+kafka.MinInSync+"=1", "give it three replicas, and set that to 2 with kafka-configs.sh"
	default:
		return "", nil
	}
	note = fmt.Sprintf("the topic %s %s, so it can lose records with one broker", topic, fault)
	if found.Brokers < 3 {
		return note, nil
	}
	return "", fmt.Errorf("%s; %s", note, remedy)
}

// needsOnlyItsLeader reports false if this user may not read the topic's settings.
func needsOnlyItsLeader(ctx context.Context, client *kgo.Client, topic string) bool {
	inSync, _ := topicConfig(ctx, client, topic, kafka.MinInSync)
	return inSync == "1"
}

// topicConfig returns one of a topic's settings, if the broker tells it.
func topicConfig(ctx context.Context, client *kgo.Client, topic, name string) (value string, known bool) {
	var described kadm.ResourceConfigs
	_ = kafka.OnceKnown(ctx, func() (err error) {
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
