package ticks

import (
	"context"
	"time"

	"example.com/millrace/internal/postgres"
)

// resumeUnrecorded says from when a schedule goes on, if its row has a last tick and no line.
//
// The line may have changed with this deploy. So the ticks that it has missed run only if the earlier ticks bear
// it out: they are exactly this line's, and cover a longer time than has been missed, unless that is under an hour.
func (s *Schedule) resumeUnrecorded(ctx context.Context, tx postgres.SQL, last, now time.Time) (time.Time, error) {
	missed := s.Line.Next(last)
	if missed.After(now) {
		return last, nil
	}
	earlier, err := postgres.Select(ctx, tx, func(tick *time.Time) []any { return []any{tick} }, `
		SELECT id::timestamptz FROM (
			SELECT message_id AS id FROM processed_messages WHERE consumer = $1 AND message_id BETWEEN $2 AND $3
			UNION SELECT event_id FROM millrace_waiting_messages WHERE consumer = $1
			UNION SELECT message_id FROM millrace_dead_letters WHERE consumer = $1) ids
		WHERE id ~ '^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$' ORDER BY ids.id DESC LIMIT 1000`,
		s.Consumer, idOf(last.AddDate(-1, 0, 0)), idOf(last))
	if err != nil {
		return now, err
	}
	sameLine := len(earlier) > 1 && earlier[0].Equal(last)
	for i := 1; sameLine && i < len(earlier); i++ {
		sameLine = s.Line.Next(earlier[i]).Equal(earlier[i-1])
	}
	if sameLine && now.Sub(missed) < max(last.Sub(earlier[len(earlier)-1]), time.Hour) {
		return last, nil
	}
	s.Log.Warn("a schedule may have had another line, so it starts from now", "consumer", s.Consumer, "lastTick", last)
	return now, nil
}
