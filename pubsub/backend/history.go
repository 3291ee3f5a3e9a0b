package backend

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Historian is a backend that keeps a topic's messages after they are consumed.
type Historian interface {
	// Span returns what the topic holds from a time on. The zero time stands for all of it.
	Span(ctx context.Context, topic, group string, since time.Time) (Span, error)

	// Read calls each for every message of the parts, in each part's order. It moves their From on as it
	// goes, so after an error it can be called again. No group's position changes.
	Read(ctx context.Context, topic string, parts []Part, each func(Record) error) error

	// Start puts a group that has no position yet at a time of a declared topic.
	Start(ctx context.Context, topic, group string, at time.Time) error
}

// Span is a topic from some time up to the moment of asking.
type Span struct {
	Parts []Part

	// Cut says that the broker has dropped messages that may belong to it.
	Cut bool

	// Oldest is the date of its first message, or zero if it has none.
	Oldest time.Time

	// Elsewhere says that the group has also consumed this topic on another broker.
	Elsewhere bool
}

// Part is a span's positions in one partition, from From up to just before To.
type Part struct {
	Partition int32
	From, To  int64

	// Next is the first position that the group has not finished.
	Next int64
}

// Size counts the positions that are left to read. Not each of them holds a message.
func (s Span) Size() (size int64) {
	for _, p := range s.Parts {
		size += max(p.To-p.From, 0)
	}
	return size
}

// Record is a message that is read again.
type Record struct {
	Message   *message.Message
	Origin    Origin
	Partition int32
	Position  int64
	Finished  bool // The group had passed it.
}

var (
	// ErrNoHistory is the error of a broker that is no [Historian].
	ErrNoHistory = errors.New("this broker keeps no messages once they are consumed")

	// ErrDropped says that the broker has deleted messages while they were being read again.
	ErrDropped = errors.New("the broker has dropped messages that were still to be read")
)

// ReadElsewhere reports whether the database remembers the group on another broker than here, which is a Kafka cluster's id or "sql".
func (e Env) ReadElsewhere(ctx context.Context, topic, group, here string) (elsewhere bool, err error) {
	if e.DB == nil || group == "" {
		return false, nil
	}
	err = e.DB.QueryRowContext(ctx, `
		SELECT EXISTS (SELECT FROM broker_queues WHERE queue = $2)
		    OR EXISTS (SELECT FROM broker_positions WHERE topic = $1 AND consumer_group = $2 AND position > 0 AND cluster <> $3)
		    OR EXISTS (SELECT FROM broker_offsets WHERE topic = $1 AND consumer_group = $2 AND position > 0 AND $3 <> 'sql')`,
		topic, group, here).Scan(&elsewhere)
	return elsewhere, err
}
