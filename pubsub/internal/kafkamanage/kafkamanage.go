// Package kafkamanage is Kafka's part of package manage.
package kafkamanage

import (
	"context"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/internal/kafka"
)

// Extend adds this package's methods to a Kafka backend, and returns any other as it is.
func Extend(b backend.Backend) backend.Backend {
	if k, ok := b.(interface{ Default() *kafka.Cluster }); ok {
		return cluster{k.Default()}
	}
	return b
}

type cluster struct{ *kafka.Cluster }

// Topics lists all but Kafka's own.
func (c cluster) Topics(ctx context.Context) (names []string, err error) {
	err = c.Admin(ctx, func(client *kgo.Client) error {
		topics, err := kadm.NewClient(client).ListTopics(ctx)
		names = topics.Names()
		return err
	})
	return names, err
}
