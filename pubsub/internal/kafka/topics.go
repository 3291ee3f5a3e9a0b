package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
)

func (c *Cluster) Declare(ctx context.Context, topic, _ string) error {
	return c.admin(ctx, func(client *kgo.Client) error {
		_, err := describe(ctx, client, topic)
		if errors.Is(err, kerr.UnknownTopicOrPartition) {
			return c.create(ctx, client, topic)
		}
		return err
	})
}

func (c *Cluster) create(ctx context.Context, client *kgo.Client, topic string) error {
	err := mostReplicated(func(r replication) error {
		_, err := kadm.NewClient(client).CreateTopic(ctx, c.partitions, r.replicas, r.configs, topic)
		return err
	})
	if err != nil && !errors.Is(err, kerr.TopicAlreadyExists) {
		return fmt.Errorf("create the topic %s: %w", topic, err)
	}
	_, err = describeExisting(ctx, client, topic)
	return err
}

// onceKnown asks about a topic that exists until a broker knows it. Each hears of a new one in its own time.
func onceKnown(ctx context.Context, ask func() error) error {
	for deadline := time.Now().Add(AnswerTimeout); ; {
		err := ask()
		lags := errors.Is(err, kerr.UnknownTopicOrPartition) || errors.Is(err, kerr.LeaderNotAvailable)
		if !lags || time.Now().After(deadline) || !pause.For(ctx, 20*time.Millisecond) {
			return err
		}
	}
}

func describeExisting(ctx context.Context, client *kgo.Client, topic string) (found description, err error) {
	err = onceKnown(ctx, func() error {
		found, err = describe(ctx, client, topic)
		return err
	})
	return found, err
}

// description is a topic, with the cluster that has it.
type description struct {
	kmsg.MetadataResponseTopic
	cluster string
	brokers int // those that are alive
}

// describe always asks a broker. kadm would answer from the client's cache.
func describe(ctx context.Context, client *kgo.Client, topic string) (found description, err error) {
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
	found = description{MetadataResponseTopic: response.Topics[0], brokers: len(response.Brokers)}
	if response.ClusterID != nil {
		found.cluster = *response.ClusterID
	}
	if err := kerr.ErrorForCode(found.ErrorCode); err != nil {
		return found, fmt.Errorf("the topic %s: %w", topic, err)
	}
	return found, nil
}

func (c *Cluster) Check(ctx context.Context, topic, group string) (note string, err error) {
	err = c.admin(ctx, func(client *kgo.Client) error {
		if err := checkGroup(ctx, client, c.IdentityOf(group).Group); err != nil {
			return err
		}
		change, err := c.checkMove(ctx, client, topic, group)
		if err != nil {
			return err
		}
		found, err := describe(ctx, client, topic)
		if errors.Is(err, kerr.UnknownTopicOrPartition) {
			if err = c.checkCreation(ctx, client, topic); !errors.Is(err, kerr.TopicAlreadyExists) {
				note = "serve will create the topic " + topic
				return err
			}
			found, err = describeExisting(ctx, client, topic)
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
func (c *Cluster) describeStart(ctx context.Context, client *kgo.Client, topic, group string, change *move) (string, error) {
	s, err := c.takeSurvey(ctx, client, topic, group)
	if err != nil || change == nil && s.hasOffsets() {
		return "", err
	}
	span, err := s.span(ctx, kadm.NewClient(client), topic, c.Starts[group])
	if err != nil {
		return "", err
	}
	unread := span.Size() - span.Passed().Size()
	if change == nil {
		return backend.OldMessages(unread, topic, ", or name its group in the option ConsumerGroup"), nil
	}
	note := fmt.Sprintf("it goes on from the offsets of the group %q, with %d messages to read", c.IdentityOf(group).Group, unread)
	if err := c.checkAssignment(ctx, client, topic, group); errors.Is(err, errNotAlone) {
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

func (c *Cluster) checkCreation(ctx context.Context, client *kgo.Client, topic string) error {
	err := mostReplicated(func(r replication) error {
		trial, err := kadm.NewClient(client).ValidateCreateTopics(ctx, c.partitions, r.replicas, r.configs, topic)
		return cmp.Or(err, trial.Error())
	})
	if err != nil {
		return fmt.Errorf("create the topic %s: %w", topic, err)
	}
	return nil
}

func (c *Cluster) Delete(ctx context.Context, topic string, groups []string) error {
	return c.admin(ctx, func(client *kgo.Client) error {
		admin := kadm.NewClient(client)
		_, _ = admin.DeleteGroups(ctx, groups...) // A group that still has a member expires by itself.
		_, err := admin.DeleteTopic(ctx, topic)
		return err
	})
}
