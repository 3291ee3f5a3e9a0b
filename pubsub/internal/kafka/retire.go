package kafka

import (
	"context"
	"errors"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/pubsub/backend"
)

// Retire deletes the group, and the copy of its positions.
func (c *Cluster) Retire(ctx context.Context, topic, group string) error {
	var found description
	err := c.admin(ctx, func(client *kgo.Client) (err error) {
		found, err = describe(ctx, client, topic) // This names the cluster even if the topic is gone.
		if err != nil && !errors.Is(err, kerr.UnknownTopicOrPartition) {
			return err
		}
		_, err = kadm.NewClient(client).DeleteGroup(ctx, group)
		return err
	})
	switch {
	case errors.Is(err, kerr.NonEmptyGroup):
		return backend.ErrInUse
	case err != nil && !errors.Is(err, kerr.GroupIDNotFound):
		return err
	case c.DB == nil:
		return nil
	}
	_, err = c.DB.ExecContext(ctx, `DELETE FROM millrace_broker_positions WHERE cluster = $1 AND consumer_group = $2`, found.cluster, group)
	return err
}
