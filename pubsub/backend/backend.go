// Package backend is what a broker must provide, and the parts that all brokers share.
package backend

import (
	"context"
	"errors"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Backend is one kind of broker. Its methods fail while the broker is away;
// package pubsub tries again.
type Backend interface {
	// Declare creates the topic and, unless group is empty, the group's place
	// on it. What exists is used as it is.
	Declare(ctx context.Context, topic, group string) error

	// Producer connects for sending to a declared topic.
	Producer(ctx context.Context, topic string) (Producer, error)

	// Consume feeds out, in the broker's order and through a [Window], until ctx ends or the connection fails.
	Consume(ctx context.Context, topic, group string, out chan<- Delivery) error

	// Backlog counts the messages that wait for the group. It may return [ErrMissing].
	Backlog(ctx context.Context, topic, group string) (int64, error)

	Ping(ctx context.Context) error
	Close() error
}

// Adopter is a backend whose groups can go on under the names in [Env.Adopted].
type Adopter interface {
	// CheckAdoption returns [ErrRefused] if the group would not go on from where it stood. It changes nothing.
	CheckAdoption(ctx context.Context, topic, group string) error
}

// Shared is a backend on which another program may be reading a group's messages.
type Shared interface {
	// AwaitAlone returns nil once none does. Until then it waits, or returns an error that says who does.
	AwaitAlone(ctx context.Context, topic, group string) error
}

// Binding says how a group is fed on RabbitMQ, where its topic is the name of an exchange that someone else has made.
type Binding struct {
	// Queue names the queue. With Keys or Headers, the topics' prefix goes before it. Without
	// them it is someone else's: it must exist under this very name, and its bindings are left alone.
	// Default: the group's name.
	Queue string

	// Keys are bound on a direct or topic exchange, such as "order.*". Removing one here does not unbind it.
	Keys []string

	// Headers are bound on a headers exchange. A message must have them all, unless "x-match" is "any".
	Headers map[string]string
}

// Holder is a backend whose Backlog leaves out the messages that a running consumer holds.
type Holder interface {
	// Held counts those of this process.
	Held(group string) int64
}

// Bindable is a backend that has bindings.
type Bindable interface {
	// Bind is called before the group is used.
	Bind(group string, b Binding)
}

// Reporter hears what an operator should know about a group.
type Reporter interface {
	// Problem says why the group makes no progress. A nil error says that it does again.
	Problem(group string, err error)

	// Lost says that the broker dropped messages before the group had read them.
	// The count is 1 if the broker cannot tell.
	Lost(group string, messages int64, cause string)
}

// Producer sends to one topic, for one caller at a time.
type Producer interface {
	// Send takes up to MaxSend messages. It returns an error for each, nil
	// only if the broker confirmed that it has stored that message.
	Send(ctx context.Context, msgs []*message.Message) []error
	Close() error
}

// RunProducer is a producer that can send several messages of one ordering key without waiting for each.
type RunProducer interface {
	Producer

	// SendRun takes up to MaxSend messages and MaxRunBytes, right after a Send that succeeded. It returns nil if
	// all are stored. After an error, those of a key that are stored must be its first ones, with no gap.
	// It may return errors.ErrUnsupported, and send nothing.
	SendRun(ctx context.Context, msgs []*message.Message) error
}

// MaxRunBytes is the most in one SendRun. It fits in one of Kafka's record batches.
const MaxRunBytes = 512 << 10

// MaxSend is the most messages in one Send.
const MaxSend = 1000

var (
	// ErrRefused marks a no that waiting will not change: wrong credentials,
	// an untrusted certificate, a missing permission.
	ErrRefused = errors.New("refused")

	// ErrTakenBack is the cause with which a message's context ends when the broker
	// will deliver it again, here or elsewhere, and the service itself goes on.
	ErrTakenBack = errors.New("the broker took the message back")

	// ErrMissing says that the broker has no such topic or queue.
	ErrMissing = errors.New("it does not exist")

	// ErrInUse says that a group cannot be retired yet.
	ErrInUse = errors.New("a replica still consumes from it; stop that one first")

	// ErrTooLarge marks a message that was too large, or was sent along with one.
	ErrTooLarge = errors.New("too large for the broker")

	// ErrUnroutable marks a message that no queue would have received.
	ErrUnroutable = errors.New("unroutable: no queue is bound to the exchange")
)
