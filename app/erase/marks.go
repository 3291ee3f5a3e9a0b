package erase

import (
	"context"
	"embed"
	"fmt"

	"example.com/millrace/app/erase/internal/match"
	"example.com/millrace/app/internal/operate"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
)

//go:embed migrations
var migrations embed.FS

const moduleName = "millrace_erase"

// Module brings the table of the records that are erased, but that their broker still holds. List it among the service's modules.
func Module() handlers.Module { return handlers.Module{Name: moduleName, Migrations: migrations} }

// mark is a record that holds the text, on a broker that cannot remove it.
type mark struct {
	topic  string
	digest operate.Digest
}

func (m mark) store(ctx context.Context, db *postgres.DB) error {
	_, err := db.ExecContext(ctx, `INSERT INTO millrace_erased_records VALUES ($1, $2) ON CONFLICT DO NOTHING`, m.topic, m.digest[:])
	return err
}

// searchRecord searches one record of a broker that cannot remove it. It is unread if a consumer has yet to come to it.
func (s *Search) searchRecord(ctx context.Context, broker, topic string, r backend.Record, unread bool) {
	found := s.text.InMessage(ctx, s.svc.Runtime.Formats[topic], r.Message)
	if found.Verdict == match.Absent {
		return
	}
	label := fmt.Sprintf("%s partition %d offset %d", topic, r.Partition, r.Position)
	if s.count(broker, "They go when the topic's retention ends.", label, found) != match.Whole {
		return
	}
	s.marks = append(s.marks, mark{topic, operate.DigestOf(r.Message)})
	if unread {
		s.count("what consumers have yet to read of those", "They are still to be applied. Delete what they bring, and erase again.",
			label, match.Match{Verdict: match.Whole})
	}
}
