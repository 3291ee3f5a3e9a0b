package service

import (
	"context"
	"encoding/json"
	"slices"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/printable"
	"example.com/millrace/internal/store/timers"
)

// maxIgnoredTypes is how many of a consumer's ignored types are kept. They are the latest.
const maxIgnoredTypes = 20

// Up to maxNotes are saved each second, and keptNotes in all.
const (
	maxNotes  = 200
	keptNotes = 20_000
)

// note keeps what a lookup should know of a message that leaves no row behind. The caller holds mu.
func (m *metrics) note(n consume.Report) {
	if len(m.notes) < maxNotes {
		m.notes = append(m.notes, n)
	}
	types := m.ignored[n.Consumer]
	if n.Outcome == consume.Ignored && len(types) < maxIgnoredTypes && !slices.Contains(types, n.Detail) {
		m.ignored[n.Consumer] = append(types, n.Detail)
	}
}

// fired is the outcome of a timer. Its note has the topic in place of a consumer.
const fired consume.Outcome = "fired"

// noteFired keeps what a lookup should know of timers that have fired.
func (m *metrics) noteFired(due []timers.Fired) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, t := range due[:min(len(due), maxNotes)] {
		m.note(consume.Report{Consumer: t.Topic, Outcome: fired, Detail: t.Name, EventID: t.EventID(), Names: []string{t.Name}})
	}
}

func (m *metrics) saveNotes(ctx context.Context, db *postgres.DB) {
	m.mu.Lock()
	notes := m.notes
	m.notes = nil
	m.mu.Unlock()
	if len(notes) == 0 {
		return
	}
	for i, n := range notes {
		notes[i].Detail = printable.Line(n.Detail)
		notes[i].EventID = idempotency.StoredID(n.EventID)
		for j, name := range n.Names {
			n.Names[j] = idempotency.StoredID(name)
		}
	}
	encoded, _ := json.Marshal(notes) // They hold only strings.
	// After a failure, a lookup says that it knows nothing of them.
	_, _ = db.ExecContext(ctx, `
		WITH old AS (DELETE FROM millrace_recent_notes WHERE id < (SELECT max(id) FROM millrace_recent_notes) - $2)
		INSERT INTO millrace_recent_notes (consumer, outcome, detail, event_id, names)
		SELECT n->>'Consumer', n->>'Outcome', n->>'Detail', n->>'EventID', n->'Names' FROM jsonb_array_elements($1) n`,
		string(encoded), keptNotes)
}

func (m *metrics) saveIgnored(ctx context.Context, db *postgres.DB) {
	m.mu.Lock()
	ignored := m.ignored
	m.ignored = map[string][]string{}
	m.mu.Unlock()
	for consumer, types := range ignored {
		// After a failure, the next message of a type brings it back.
		_, _ = db.ExecContext(ctx, `
			WITH old AS (
				DELETE FROM millrace_consumer_ignored WHERE consumer = $1 AND type IN (
					SELECT type FROM millrace_consumer_ignored WHERE consumer = $1 AND type <> ALL($2)
					ORDER BY seen_at DESC OFFSET $3 - cardinality($2::text[])))
			INSERT INTO millrace_consumer_ignored (consumer, type) SELECT $1, unnest($2::text[]) ORDER BY 2
			ON CONFLICT (consumer, type) DO UPDATE SET seen_at = now()`,
			consumer, types, maxIgnoredTypes)
	}
}
