// Package ticks makes a waiting message of each tick of a schedule, so that it is retried, parked and marked like any message.
//
// One line is in force at any time: that of the replica that started last, for as long as a replica with that line runs.
// Every time here is read from the database's clock.
package ticks

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/internal/store/ticks/cron"
	"example.com/millrace/internal/store/waiting"
)

const (
	// key is the ordering key of every tick.
	key = "ticks"

	defaultMaxWaiting = 1000

	// A replica looks at its schedule's row at each tick, and at least once in a heartbeat.
	// A line that nobody has looked at for a lease has no replicas left.
	heartbeat = 5 * time.Second
	lease     = 3 * heartbeat
)

// Tick is the event of a schedule. Its message is in the flat format.
type Tick struct {
	At time.Time `json:"at"`
}

// Validate accepts every tick.
func (Tick) Validate() error { return nil }

// Schedule is one replica's part in a schedule. One goroutine may use it at a time.
type Schedule struct {
	Consumer string
	Line     *cron.Line
	// MaxWaiting is how many ticks may wait: the first in the queue, and the latest. Zero means 1,000.
	MaxWaiting int
	Log        *slog.Logger

	// These are when this replica first read the row, since when it has done so without a break, and when it last did.
	started, watchingSince, looked time.Time
}

// Run stores ticks as they fall due, until ctx ends.
func (s *Schedule) Run(ctx context.Context, db *postgres.DB) {
	for failures := 0; ctx.Err() == nil; {
		untilNext, err := s.Store(ctx, db, 0)
		if err != nil && ctx.Err() == nil {
			s.Log.Warn("cannot store a schedule's ticks, will try again", "consumer", s.Consumer, "error", err)
			failures++
			pause.Backoff(ctx, failures)
			continue
		}
		failures = 0
		pause.For(ctx, min(untilNext, heartbeat))
	}
}

// row is a schedule's row in millrace_cron_ticks.
type row struct {
	tick               time.Time // The next tick is the first after this.
	line               string
	deployedAt, seenAt time.Time
}

// Store stores the ticks that are due, and returns how long it is until the next.
// The test kit sets ahead, which is added to the database's clock.
func (s *Schedule) Store(ctx context.Context, db *postgres.DB, ahead time.Duration) (untilNext time.Duration, err error) {
	tx, err := db.Begin(ctx)
	if err != nil {
		return 0, err
	}
	defer tx.Rollback()

	// This locks the row, so that one replica stores each tick.
	var r row
	var now time.Time
	if err := tx.QueryRowContext(ctx, `
		INSERT INTO millrace_cron_ticks AS c (consumer, tick, line) VALUES ($1, clock_timestamp() + make_interval(secs => $3), $2)
		ON CONFLICT (consumer) DO UPDATE SET tick = c.tick
		RETURNING tick, coalesce(line, ''), coalesce(deployed_at, 'epoch'), coalesce(seen_at, tick),
		          clock_timestamp() + make_interval(secs => $3)`,
		s.Consumer, s.Line.String(), ahead.Seconds()).Scan(&r.tick, &r.line, &r.deployedAt, &r.seenAt, &now); err != nil {
		return 0, err
	}
	s.noteLook(now)

	from := r.tick
	switch {
	case r.line == s.Line.String():
	case r.line == "":
		from, err = s.resumeUnrecorded(ctx, tx, r.tick, now)
	case s.started.After(r.deployedAt): // This is a deploy or a rollback. The old line was in force until now.
		from = now
		if old, unreadable := cron.Parse(r.line); unreadable == nil {
			_, err = s.storeDue(ctx, tx, old, r.tick, now)
		}
	case now.Sub(later(r.seenAt, s.watchingSince)) > lease: // The newer replicas have gone, and this one has run since.
		from = r.seenAt
	default: // Newer replicas keep the schedule.
		return heartbeat, nil
	}
	if err != nil {
		return 0, err
	}

	last, err := s.storeDue(ctx, tx, s.Line, from, now)
	if err != nil {
		return 0, err
	}
	if _, err := tx.ExecContext(ctx, `
		UPDATE millrace_cron_ticks
		SET tick = $2, line = $3, seen_at = $4, deployed_at = greatest($5, CASE WHEN line = $3 THEN deployed_at END)
		WHERE consumer = $1`, s.Consumer, last, s.Line.String(), now, s.started); err != nil {
		return 0, err
	}
	return s.Line.Next(last).Sub(now), tx.Commit()
}

// noteLook keeps an outage of the database from counting against the lease of other replicas, which were cut off too.
func (s *Schedule) noteLook(now time.Time) {
	if s.started.IsZero() {
		s.started = now
	}
	if now.Sub(s.looked) > lease {
		s.watchingSince = now
	}
	s.looked = now
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// storeDue stores a line's ticks from after one time up to now. It returns the last, or that time if there is none.
func (s *Schedule) storeDue(ctx context.Context, tx postgres.SQL, line *cron.Line, after, now time.Time) (time.Time, error) {
	limit := cmp.Or(s.MaxWaiting, defaultMaxWaiting)
	due := line.Last(limit, after, now)
	if len(due) == 0 {
		return after, nil
	}
	if missed := line.Next(after); missed.Before(due[0]) {
		s.Log.Error("a schedule missed too many ticks, and skips the earliest",
			"consumer", s.Consumer, "from", missed, "before", due[0])
	}
	for _, tick := range due {
		if err := waiting.Store(ctx, tx, s.Consumer, key, waiting.Wait{}, messageOf(tick)); err != nil {
			return after, err
		}
	}
	return due[len(due)-1], s.trim(ctx, tx, limit)
}

// trim skips the ticks that wait beyond the limit. The first stays, since it may be running or have spent attempts.
func (s *Schedule) trim(ctx context.Context, tx postgres.SQL, limit int) error {
	var skipped int
	err := tx.QueryRowContext(ctx, `
		WITH behind AS (SELECT id FROM millrace_waiting_messages WHERE consumer = $1 AND key = $2 ORDER BY id OFFSET 1),
		skipped AS (DELETE FROM millrace_waiting_messages WHERE id IN (SELECT id FROM behind ORDER BY id DESC OFFSET $3) RETURNING id)
		SELECT count(*) FROM skipped`, s.Consumer, key, limit-1).Scan(&skipped)
	if skipped > 0 {
		s.Log.Warn("a schedule has too many ticks waiting, and skips some", "consumer", s.Consumer, "skipped", skipped)
	}
	return err
}

// messageOf has no date, since a tick that was missed must not be too old.
func messageOf(tick time.Time) waiting.Message {
	id := idOf(tick)
	body := fmt.Appendf(nil, `{"eventId":%[1]q,"type":"Tick","at":%[1]q}`, id)
	return waiting.Message{
		EventID: id,
		Digest:  deadletter.UntypedDigest(id, body),
		Message: message.NewMessage("", body),
	}
}

// idOf returns a tick's event id, which its marker is stored under.
func idOf(tick time.Time) string { return tick.UTC().Format(time.RFC3339) }
