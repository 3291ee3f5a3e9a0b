package pubsub

import (
	"context"

	"example.com/millrace/pubsub/backend"
)

// Adopt makes a group go on under the name of a Kafka group that exists, or under its own if name is empty.
// Other brokers ignore it. Call it before the group is used.
func (b *Broker) Adopt(group, name string) { b.env.Adopted[b.prefix+group] = name }

// CheckAdoption returns backend.ErrRefused if the group would not go on from where it stood: the one
// that it is to adopt has no offsets, or it has run under another name. [Broker.Consume] checks that too.
func (b *Broker) CheckAdoption(ctx context.Context, topic, group string) error {
	if adopter, ok := b.backend.(backend.Adopter); ok {
		return adopter.CheckAdoption(ctx, b.prefix+topic, b.prefix+group)
	}
	return nil
}

// AwaitAlone returns nil once no other program reads the group's messages, as far as the broker tells. Try again after an error.
func (b *Broker) AwaitAlone(ctx context.Context, topic, group string) error {
	if shared, ok := b.backend.(backend.Shared); ok {
		return shared.AwaitAlone(ctx, b.prefix+topic, b.prefix+group)
	}
	return nil
}
