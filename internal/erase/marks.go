package erase

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"embed"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

//go:embed migrations
var migrations embed.FS

// Schema creates the table of the records that are erased, but that their broker still holds.
var Schema = postgres.Schema{Name: "erase", Files: migrations}

// A digest names a record by all that is in it: its time, key, headers and body.
//
// An offset would not do. It names another record once the topic is made anew or the broker is swapped,
// and it misses the same record in a mirror of the topic. Whatever has the same digest holds the erased text too.
type digest [sha256.Size]byte

func digestOf(msg *message.Message) digest {
	hash := sha256.New()
	for _, part := range []string{msg.Metadata[event.Timestamp], msg.Metadata[event.Key], event.PackHeaders(event.ForWire(msg))} {
		fmt.Fprintf(hash, "%d:%s", len(part), part)
	}
	hash.Write(msg.Payload)
	return digest(hash.Sum(nil))
}

// Marked tells which records of one topic are erased. Its zero value knows only those that were blanked.
type Marked struct{ digests map[digest]bool }

// Marks reads what has been erased from a topic, which is named without TOPIC_PREFIX.
func Marks(ctx context.Context, db *sql.DB, topic string) (Marked, error) {
	stored, err := postgres.Select(ctx, db, func(d *[]byte) []any { return []any{d} },
		`SELECT digest FROM millrace_erased_records WHERE topic = $1`, topic)
	if err != nil {
		return Marked{}, fmt.Errorf("read which records of %s are erased: %w", topic, err)
	}
	marked := Marked{make(map[digest]bool, len(stored))}
	for _, d := range stored {
		marked.digests[digest(d)] = true
	}
	return marked, nil
}

// Has reports whether a record was blanked on sql://, or was found by an erasure on a broker that cannot remove it.
// The record must be as the broker gave it.
func (m Marked) Has(r backend.Record) bool {
	if r.Message.Metadata[event.Erased] != "" {
		return true
	}
	return len(m.digests) > 0 && m.digests[digestOf(r.Message)]
}

// mark is a record that holds the text, on a broker that cannot remove it.
type mark struct {
	topic  string
	digest digest
}

func (m mark) store(ctx context.Context, db *sql.DB) error {
	_, err := db.ExecContext(ctx, `INSERT INTO millrace_erased_records VALUES ($1, $2) ON CONFLICT DO NOTHING`, m.topic, m.digest[:])
	return err
}

// Record searches one record of a broker that cannot remove it. It is unread if a consumer has yet to come to it.
func (s *Search) Record(ctx context.Context, broker, topic string, r backend.Record, unread bool) {
	found := s.Text.InMessage(ctx, s.Formats[topic], r.Message)
	if found.Verdict == Absent {
		return
	}
	label := fmt.Sprintf("%s partition %d offset %d", topic, r.Partition, r.Position)
	if s.count(broker, "They go when the topic's retention ends.", label, found) != Whole {
		return
	}
	s.marks = append(s.marks, mark{topic, digestOf(r.Message)})
	if unread {
		s.count("what consumers have yet to read of those", "They are still to be applied. Delete what they bring, and erase again.",
			label, Match{Verdict: Whole})
	}
}
