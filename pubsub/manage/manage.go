// Package manage does to a broker what consuming does not need: it checks a group, reads a topic again, and removes things.
// It links Kafka's client, whichever broker it is used on.
//
//	note, err := manage.Of(broker).Check(ctx, "orders", "billing.charge")
package manage

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/internal/kafkamanage"
)

// Broker takes the names of topics and groups without their prefix, as [pubsub.Broker] does.
type Broker struct {
	backend backend.Backend
	env     backend.Env
	name    string
}

// Of connects to nothing.
func Of(b *pubsub.Broker) Broker {
	inner, env := b.Backend()
	return Broker{backend: kafkamanage.Extend(inner), env: env, name: b.String()}
}

// A backend has those of these that its broker allows.
type (
	checker interface {
		Check(ctx context.Context, topic, group string) (note string, err error)
	}
	remover interface {
		Retire(ctx context.Context, topic, group string) (note string, err error)
		Delete(ctx context.Context, topic string, groups []string) error
	}
	lister interface {
		Topics(ctx context.Context) ([]string, error)
	}
)

// Prefix returns what goes before the name of every topic and group on the broker.
func (b Broker) Prefix() string { return b.env.Prefix }

// LeavesOutHeld reports whether the broker's backlog leaves out the messages that a running consumer holds.
func (b Broker) LeavesOutHeld() bool {
	_, ok := b.backend.(backend.Holder)
	return ok
}

// Check finds what would keep the group from consuming, and changes nothing. The note is for what may be
// intended, such as a topic that has yet to be created, or the old messages that a new group is about to read.
func (b Broker) Check(ctx context.Context, topic, group string) (note string, err error) {
	if checker, ok := b.backend.(checker); ok {
		return checker.Check(ctx, b.env.Prefix+topic, b.env.Prefix+group)
	}
	return "", nil
}

// Retire removes one group's place on the broker: its Kafka group, its RabbitMQ queue with whatever waits there, or its
// offset on sql://. The topic stays, and so does a group or queue that was only adopted: the note then says so. It succeeds if
// the place is gone already. It returns backend.ErrInUse while a replica consumes from it, and errors.ErrUnsupported on a plugin.
func (b Broker) Retire(ctx context.Context, topic, group string) (note string, err error) {
	remover, ok := b.backend.(remover)
	if !ok {
		return "", errors.ErrUnsupported
	}
	if note, err = remover.Retire(ctx, b.env.Prefix+topic, b.env.Prefix+group); err != nil {
		return "", fmt.Errorf("remove %s from %s: %w", b.env.Prefix+group, b.name, err)
	}
	return note, nil
}

// Delete removes a topic, its messages and its groups. It returns errors.ErrUnsupported on a plugin.
func (b Broker) Delete(ctx context.Context, topic string, groups ...string) error {
	remover, ok := b.backend.(remover)
	if !ok {
		return errors.ErrUnsupported
	}
	prefixed := make([]string, len(groups))
	for i, group := range groups {
		prefixed[i] = b.env.Prefix + group
	}
	return remover.Delete(ctx, b.env.Prefix+topic, prefixed)
}

// Topics lists the topics under the prefix that this user may see, without that prefix.
// It returns errors.ErrUnsupported on any broker but Kafka.
func (b Broker) Topics(ctx context.Context) (topics []string, err error) {
	lister, ok := b.backend.(lister)
	if !ok {
		return nil, errors.ErrUnsupported
	}
	all, err := lister.Topics(ctx)
	for _, name := range all {
		if topic, ours := strings.CutPrefix(name, b.env.Prefix); ours {
			topics = append(topics, topic)
		}
	}
	slices.Sort(topics)
	return topics, err
}
