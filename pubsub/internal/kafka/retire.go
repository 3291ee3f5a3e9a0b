package kafka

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
)

// Retire deletes the consumer's own group, and the copy of its positions. It leaves a group that was adopted.
func (c *Cluster) Retire(ctx context.Context, topic, group string) (note string, err error) {
	var found description
	err = c.admin(ctx, func(client *kgo.Client) (err error) {
		found, err = describe(ctx, client, topic) // This names the cluster even if the topic is gone.
		if err != nil && !errors.Is(err, kerr.UnknownTopicOrPartition) {
			return err
		}
		last, err := c.lastAdopted(ctx, found.cluster, topic, group)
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
	_, err = c.DB.ExecContext(ctx, `DELETE FROM millrace_broker_positions WHERE cluster = $1 AND consumer_group = $2`, found.cluster, group)
	return note, err
}

// checkUnused fails while the consumer has a member in the group that it has adopted.
func checkUnused(ctx context.Context, client *kgo.Client, adopted, group string) error {
	members, err := membersOf(ctx, client, adopted)
	if slices.ContainsFunc(members, func(m kadm.DescribedGroupMember) bool { return m.ClientID == clientID+"."+group }) {
		return kerr.NonEmptyGroup
	}
	return err
}
