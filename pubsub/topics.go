package pubsub

import (
	"context"
	"errors"
	"slices"
	"strings"

	"example.com/millrace/pubsub/backend"
)

// Prefix returns what goes before the name of every topic and group on the broker.
func (b *Broker) Prefix() string { return b.prefix }

// Keeps reports whether the broker keeps messages once they are consumed, so that they can be read again.
func (b *Broker) Keeps() bool {
	_, keeps := b.backend.(backend.Historian)
	return keeps
}

// Topics lists the topics under the prefix that this user may see, without that prefix.
// It returns errors.ErrUnsupported on any broker but Kafka.
func (b *Broker) Topics(ctx context.Context) (topics []string, err error) {
	lister, ok := b.backend.(interface {
		Topics(ctx context.Context) ([]string, error)
	})
	if !ok {
		return nil, errors.ErrUnsupported
	}
	all, err := lister.Topics(ctx)
	for _, name := range all {
		if topic, ours := strings.CutPrefix(name, b.prefix); ours {
			topics = append(topics, topic)
		}
	}
	slices.Sort(topics)
	return topics, err
}
