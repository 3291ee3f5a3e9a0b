// Package topiclog describes what a broker keeps of a topic once it has been consumed. Package manage reads that.
package topiclog

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"example.com/millrace/pubsub/backend"
)

// ErrDropped says that the broker has deleted messages while they were being read again.
var ErrDropped = errors.New("the broker has dropped messages that were still to be read")

// Historian is a backend that keeps a topic's messages after they are consumed.
type Historian interface {
	// Span returns what the topic holds from a time on. The zero time stands for all of it.
	Span(ctx context.Context, topic, group string, since time.Time) (Span, error)

	// Read calls each for every message of the parts, in each part's order. It moves their From on as it
	// goes, so after an error it can be called again. No group's position changes.
	Read(ctx context.Context, topic string, parts []Part, each func(backend.Record) error) error

	// Count returns how many positions of the parts still hold something, if only a producer's aborted record
	// or the end of its transaction. It moves their From on as Read does, and counts up to there even if it fails.
	Count(ctx context.Context, topic string, parts []Part) (int64, error)
}

// Span is a topic from some time up to the moment of asking.
type Span struct {
	Parts []Part

	// Cut says that the broker has dropped messages that may belong to it.
	Cut bool

	// CutSinceSaved says that it has dropped some beyond the position that the database has for the group.
	// After a restore, those are messages whose work the backup may lack.
	CutSinceSaved bool

	// Compacted says that the broker may remove any message whose key comes again. With MayBeCompacted, it would not tell.
	Compacted, MayBeCompacted bool

	// ProducersDate says that a record's time may be its producer's. Records that
	// are dated before the span's time may then lie in it, and may have come at any time.
	ProducersDate bool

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

	// Adopted is where the consumer took over from older code, whose work has no markers. It is at most 0 if it did not.
	Adopted int64
}

// Size counts the positions that are left to read. Not each of them holds a message.
func (s Span) Size() (size int64) {
	for _, p := range s.Parts {
		size += max(p.To-p.From, 0)
	}
	return size
}

// Passed returns the part of the span that the group has finished.
func (s Span) Passed() Span {
	s.Parts = slices.Clone(s.Parts)
	for i, p := range s.Parts {
		s.Parts[i].To = min(p.To, p.Next)
	}
	return s
}

// SinceAdoption returns the part of the span that was not the older code's.
func (s Span) SinceAdoption() Span {
	s.Parts = slices.Clone(s.Parts)
	for i, p := range s.Parts {
		s.Parts[i].From = max(p.From, p.Adopted)
	}
	return s
}

// OldMessages is the note of a check for a consumer that has not run. otherWay is a further remedy that the broker has.
func OldMessages(count int64, source, otherWay string) string {
	if count == 0 {
		return ""
	}
	return fmt.Sprintf("it is new, and is about to read %d old messages from %s. "+
		"If older code has handled any of them, make their markers with app/adopt%s", count, source, otherWay)
}

// ReadElsewhere reports whether the database remembers the group on another broker than here, which is a Kafka cluster's id or "sql".
func ReadElsewhere(ctx context.Context, e backend.Env, topic, group, here string) (elsewhere bool, err error) {
	if e.DB == nil || group == "" {
		return false, nil
	}
	var hasLog bool // Only a database that has had sql:// has its tables.
	err = e.DB.QueryRowContext(ctx, `
		SELECT to_regclass('millrace_broker_offsets') IS NOT NULL,
		       EXISTS (SELECT FROM millrace_broker_queues WHERE queue = $2)
		    OR EXISTS (SELECT FROM millrace_broker_positions WHERE topic = $1 AND consumer_group = $2 AND position > 0 AND cluster <> $3)`,
		topic, group, here).Scan(&hasLog, &elsewhere)
	if err != nil || elsewhere || !hasLog || here == "sql" {
		return elsewhere, err
	}
	err = e.DB.QueryRowContext(ctx, `
		SELECT EXISTS (SELECT FROM millrace_broker_offsets WHERE topic = $1 AND consumer_group = $2 AND position > 0)`,
		topic, group).Scan(&elsewhere)
	return elsewhere, err
}
