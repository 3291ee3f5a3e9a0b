package deadletter

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"regexp"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/event"
)

// Digest tells one of a consumer's parked, waiting or discarded messages from another.
//
// An id or a type that could not be read may be in a header that only another format knows.
// Then the key and the headers count, but for those that change from copy to copy.
func Digest(e event.Envelope, msg *message.Message) []byte {
	if e.ID != "" && e.Type != "" {
		return hash(fmt.Sprintf("%q %q ", e.ID, e.Type), msg.Payload)
	}
	stable := &message.Message{UUID: msg.UUID, Metadata: maps.Clone(msg.Metadata)}
	maps.DeleteFunc(stable.Metadata, func(name, _ string) bool { return changingHeader.MatchString(name) })
	return UntypedDigest(event.PackHeaders(stable), msg.Payload)
}

var changingHeader = regexp.MustCompile(
	`^(` + event.Timestamp + `|` + event.Finished + `|traceparent|tracestate|x-(delivery|acquired)-count|x-(first-|last-)?death.*)$`)

// UntypedDigest is the digest of data formats 1 and 2. Two events share it if only a header gives their types.
func UntypedDigest(eventID string, body []byte) []byte {
	return hash(fmt.Sprintf("%d:%s", len(eventID), eventID), body)
}

func hash(name string, body []byte) []byte {
	sum := sha256.New()
	sum.Write([]byte(name))
	sum.Write(body)
	return sum.Sum(nil)
}

// Under returns what has these digests: a dead letter's message, or nil for a discard, which keeps none.
func Under(ctx context.Context, db postgres.Querier, consumer string, digests [][]byte) (map[string]*message.Message, error) {
	type row struct {
		digest, headers string
		body            []byte
		discarded       bool
	}
	rows, err := postgres.Select(ctx, db, func(r *row) []any { return []any{&r.digest, &r.headers, &r.body, &r.discarded} }, `
		SELECT found.* FROM `+eachDigest+`, LATERAL (
			(SELECT digest, headers, body, false FROM millrace_dead_letters`+thatOne+`)
			UNION ALL (SELECT digest, '', '', true FROM millrace_discarded_letters`+thatOne+`)) found`, consumer, digests)
	found := map[string]*message.Message{}
	for _, r := range rows {
		found[r.digest] = nil
		if !r.discarded {
			found[r.digest] = event.Unpack(r.headers, r.body)
		}
	}
	return found, err
}

// These select a consumer's rows by their digests, with a plan that is kept. One that was made for = ANY
// while the table was small would read all of the consumer's rows, so that parking many would take ever longer.
const (
	eachDigest = `unnest((SELECT $2::bytea[])) AS asked`
	thatOne    = ` WHERE consumer = $1 AND digest = asked LIMIT 1`
	these      = ` WHERE id = ANY(ARRAY(SELECT (SELECT id FROM millrace_dead_letters` + thatOne + `) FROM ` + eachDigest + `))`
)
