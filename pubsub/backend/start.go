package backend

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/event"
)

// Starter is a backend that keeps messages once they are consumed, so that a new group can start among them.
type Starter interface {
	// Start puts a group that has no position yet at a time of a declared topic, or returns [ErrNotYet].
	//
	// Where producers date the records, earlier ones may lie beyond any position. It then
	// returns the time at which it started the group, now or long ago, and otherwise zero.
	Start(ctx context.Context, topic, group string, at time.Time) (notBefore time.Time, err error)
}

// Record is a message that is read again.
type Record struct {
	Message   *message.Message
	Origin    Origin
	Partition int32
	Position  int64
	Finished  bool // The group had passed it.

	// ByProducer says that its time is its producer's, and so does not tell when it came.
	ByProducer bool
}

// DatedBefore reports whether a message has a time from its broker, and that is before t. Kafka's are in milliseconds.
func DatedBefore(msg *message.Message, t time.Time) bool {
	if t.IsZero() {
		return false
	}
	date, err := time.Parse(time.RFC3339Nano, msg.Metadata[event.Timestamp])
	return err == nil && date.Before(t.Truncate(time.Millisecond))
}

var (
	// ErrNoHistory is the error of a broker that is no [Starter].
	ErrNoHistory = errors.New("this broker keeps no messages once they are consumed")

	// ErrNotYet says that a new group's time has yet to come. Until then nobody knows where in the topic that is.
	ErrNotYet = errors.New("the group's start is in the future")
)
