package admin

import (
	"context"
	"database/sql"
	"slices"
)

// maxIgnoredTypes is how many of a consumer's ignored types are kept. They are the latest.
const maxIgnoredTypes = 20

// Ignore notes the type of a message that a consumer acked without a handler.
func (m *Metrics) Ignore(consumer, eventType string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if types := m.ignored[consumer]; len(types) < maxIgnoredTypes && !slices.Contains(types, eventType) {
		m.ignored[consumer] = append(types, eventType)
	}
}

func (m *Metrics) saveIgnored(ctx context.Context, db *sql.DB) {
	m.mu.Lock()
	ignored := m.ignored
	m.ignored = map[string][]string{}
	m.mu.Unlock()
	for consumer, types := range ignored {
		// After a failure, the next message of a type brings it back.
		_, _ = db.ExecContext(ctx, `
			WITH old AS (
				DELETE FROM consumer_ignored WHERE consumer = $1 AND type IN (
					SELECT type FROM consumer_ignored WHERE consumer = $1 AND type <> ALL($2)
					ORDER BY seen_at DESC OFFSET $3 - cardinality($2::text[])))
			INSERT INTO consumer_ignored (consumer, type) SELECT $1, unnest($2::text[]) ORDER BY 2
			ON CONFLICT (consumer, type) DO UPDATE SET seen_at = now()`,
			consumer, types, maxIgnoredTypes)
	}
}
