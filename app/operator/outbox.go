package operator

import (
	"context"

	"example.com/millrace/internal/postgres"
)

// Unsent describes one topic's unsent rows.
type Unsent struct {
	Topic         string  `json:"topic"`
	Rows          int64   `json:"rows"`
	OldestSeconds float64 `json:"oldestSeconds"`
	Failed        int64   `json:"failed"` // rows whose last send failed
	Error         string  `json:"error,omitempty"`
}

// unsent lists the topics that have unsent rows.
func (o *Operator) unsent(ctx context.Context) ([]Unsent, error) {
	columns := func(w *Unsent) []any { return []any{&w.Topic, &w.Rows, &w.OldestSeconds, &w.Failed, &w.Error} }
	return postgres.Select(ctx, o.svc.DB, columns, `
		SELECT topic, count(*), greatest(extract(epoch FROM now() - min(created_at)), 0),
			count(last_error), coalesce(min(last_error), '')
		FROM millrace_outbox GROUP BY topic ORDER BY topic`)
}

// IsStuck reports whether a send has failed, or the relay is far behind.
func (u Unsent) IsStuck() bool { return u.Failed > 0 || u.OldestSeconds > late.Seconds() }
