package kafkamanage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/internal/kafka"
)

// Retire deletes the consumer's own group, and the copy of its positions. It leaves a group that was adopted.
func (c cluster) Retire(ctx context.Context, topic, group string) (note string, err error) {
	var found kafka.Description
	err = c.Admin(ctx, func(client *kgo.Client) (err error) {
		found, err = kafka.Describe(ctx, client, topic) // This names the cluster even if the topic is gone.
		if err != nil && !errors.Is(err, kerr.UnknownTopicOrPartition) {
			return err
		}
		last, err := c.LastAdopted(ctx, found.Cluster, topic, group)
		if err != nil {
			return err
		}
		if adopted := cmp.Or(last, c.Adopted[group]); adopted != "" {
			note = fmt.Sprintf("the Kafka group %q is left as it is, since it was only adopted", adopted)
			return checkUnused(ctx, client, adopted, group)
		}
		_, err = kadm.NewClient(client).DeleteGroup(ctx, group)
		return err
	})
	switch {
	case errors.Is(err, kerr.NonEmptyGroup):
		return "", backend.ErrInUse
	case err != nil && !errors.Is(err, kerr.GroupIDNotFound):
		return "", err
	case c.DB == nil:
		return note, nil
	}
	_, err = c.DB.ExecContext(ctx, `DELETE FROM millrace_broker_positions WHERE cluster = $1 AND consumer_group = $2`, found.Cluster, group)
	return note, err
}

// checkUnused fails while the consumer has a member in the group that it has adopted.
func checkUnused(ctx context.Context, client *kgo.Client, adopted, group string) error {
	members, err := kafka.MembersOf(ctx, client, adopted)
	if slices.ContainsFunc(members, func(m kadm.DescribedGroupMember) bool { return m.ClientID == kafka.AdopterID(group) }) {
		return kerr.NonEmptyGroup
	}
	return err
}

func (c cluster) Delete(ctx context.Context, topic string, groups []string) error {
	return c.Admin(ctx, func(client *kgo.Client) error {
		admin := kadm.NewClient(client)
		_, _ = admin.DeleteGroups(ctx, groups...) // A group that still has a member expires by itself.
		_, err := admin.DeleteTopic(ctx, topic)
		return err
	})
}
