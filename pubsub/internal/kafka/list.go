package kafka

import (
	"context"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

// Topics lists all but Kafka's own.
func (c *Cluster) Topics(ctx context.Context) (names []string, err error) {
	err = c.admin(ctx, func(client *kgo.Client) error {
		topics, err := kadm.NewClient(client).ListTopics(ctx)
		names = topics.Names()
		return err
	})
	return names, err
}
