package operator

import (
	"context"
	"database/sql"
	"errors"
	"net/url"
	"regexp"
	"time"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/printable"
	"example.com/millrace/pubsub/event"
)

// TimerSummary describes the timers that have not fired.
type TimerSummary struct {
	Pending        int64   `json:"pending"`
	OverdueSeconds float64 `json:"overdueSeconds"` // of the one that is most overdue
}

// summariseTimers counts them.
func (o *Operator) summariseTimers(ctx context.Context) (s TimerSummary, err error) {
	err = o.svc.DB.QueryRowContext(ctx, `
		SELECT (SELECT count(*) FROM millrace_timers),
		       greatest(extract(epoch FROM now() - (SELECT min(due_at) FROM millrace_timers)), 0)`).
		Scan(&s.Pending, &s.OverdueSeconds)
	return s, err
}

// Timer describes a timer that has not fired.
type Timer struct {
	Name  string    `json:"name"`
	DueAt time.Time `json:"dueAt"`
	Topic string    `json:"topic"`
}

func (t *Timer) columns() []any { return []any{&t.Name, &t.DueAt, &t.Topic} }

// Timers returns the timers that are due first.
func (o *Operator) Timers(ctx context.Context, skip, limit int) ([]Timer, error) {
	found, err := postgres.Select(ctx, o.svc.DB, (*Timer).columns,
		`SELECT name, due_at, topic FROM millrace_timers ORDER BY due_at, name OFFSET $1 LIMIT $2`, skip, limit)
	return found, o.svc.Explain(err)
}

// findTimers returns the timers that have this name or this ordering key.
func (o *Operator) findTimers(ctx context.Context, name string, limit int) ([]Timer, error) {
	return postgres.Select(ctx, o.svc.DB, (*Timer).columns,
		`SELECT name, due_at, topic FROM millrace_timers WHERE name = $1 OR strpos(headers || '&', $2) > 0 LIMIT $3`,
		idempotency.StoredID(name), event.Key+"="+url.QueryEscape(name)+"&", limit)
}

// ErrNoTimer is the error of an action on a timer that is gone.
var ErrNoTimer = errors.New("there is no such timer; it may have fired, or been cancelled or set again")

// RunTimer makes a timer due. Its event keeps its date.
//
// It takes the name as a handler gave it, or as [Operator.Timers] shows it. Unless DueAt is zero, the timer must still have that time.
func (o *Operator) RunTimer(ctx context.Context, t Timer) (Action, error) {
	return o.Record(ctx, "run", "the timer "+printable.Shorten(200, t.Name), func() (string, error) {
		return "any running replica fires it within a second", o.changeTimer(ctx, t, `UPDATE millrace_timers SET due_at = least(due_at, now())`)
	})
}

// CancelTimer withdraws a timer, which is given as to [Operator.RunTimer].
func (o *Operator) CancelTimer(ctx context.Context, t Timer) (Action, error) {
	return o.Record(ctx, "cancel", "the timer "+printable.Shorten(200, t.Name), func() (string, error) {
		return "it will not fire", o.changeTimer(ctx, t, `DELETE FROM millrace_timers`)
	})
}

func (o *Operator) changeTimer(ctx context.Context, t Timer, statement string) error {
	if !hashedName.MatchString(t.Name) {
		t.Name = idempotency.StoredID(t.Name)
	}
	err := o.svc.DB.QueryRowContext(ctx, statement+` WHERE name = $1 AND ($2 OR due_at = $3) RETURNING name`,
		t.Name, t.DueAt.IsZero(), t.DueAt).Scan(&t.Name)
	if errors.Is(err, sql.ErrNoRows) {
		return ErrNoTimer
	}
	return err
}

var hashedName = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

// TimersByTopic counts the timers that have not fired.
func (o *Operator) TimersByTopic(ctx context.Context) (map[string]int64, error) {
	type row struct {
		topic string
		count int64
	}
	rows, err := postgres.Select(ctx, o.svc.DB, func(r *row) []any { return []any{&r.topic, &r.count} },
		`SELECT topic, count(*) FROM millrace_timers GROUP BY 1`)
	counts := map[string]int64{}
	for _, r := range rows {
		counts[r.topic] = r.count
	}
	return counts, o.svc.Explain(err)
}
