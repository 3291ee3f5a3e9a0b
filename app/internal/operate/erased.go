package operate

import (
	"context"
	"crypto/sha256"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// A Digest names a record by all that is in it: its time, key, headers and body.
//
// An offset would not do. It names another record once the topic is made anew or the broker is swapped,
// and it misses the same record in a mirror of the topic. Whatever has the same digest holds the erased text too.
type Digest [sha256.Size]byte

// DigestOf takes a record's message as the broker gave it.
func DigestOf(msg *message.Message) Digest {
	hash := sha256.New()
	for _, part := range []string{msg.Metadata[event.Timestamp], msg.Metadata[event.Key], event.PackHeaders(event.ForWire(msg))} {
		fmt.Fprintf(hash, "%d:%s", len(part), part)
	}
	hash.Write(msg.Payload)
	return Digest(hash.Sum(nil))
}

// Erased tells which records of one topic are erased. Its zero value knows only those that were blanked.
type Erased struct{ digests map[Digest]bool }

// ReadErased reads what has been erased from a topic, which is named without TOPIC_PREFIX.
func (s Service) ReadErased(ctx context.Context, topic string) (Erased, error) {
	if exists, err := s.HasTable(ctx, "millrace_erased_records"); err != nil || !exists {
		return Erased{}, err
	}
	stored, err := postgres.Select(ctx, s.DB, func(d *[]byte) []any { return []any{d} },
		`SELECT digest FROM millrace_erased_records WHERE topic = $1`, topic)
	if err != nil {
		return Erased{}, fmt.Errorf("read which records of %s are erased: %w", topic, err)
	}
	marked := Erased{make(map[Digest]bool, len(stored))}
	for _, d := range stored {
		marked.digests[Digest(d)] = true
	}
	return marked, nil
}

// Has reports whether a record was blanked on sql://, or was found by an erasure on a broker that cannot remove it.
// The record must be as the broker gave it.
func (m Erased) Has(r backend.Record) bool {
	if r.Message.Metadata[event.Erased] != "" {
		return true
	}
	return len(m.digests) > 0 && m.digests[DigestOf(r.Message)]
}
