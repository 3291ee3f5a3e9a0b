package handlers

import (
	"context"
	"time"

	"example.com/millrace/internal/job"
	"example.com/millrace/internal/store/ticks"
	"example.com/millrace/internal/store/ticks/cron"
)

// Cron runs a function in a transaction once for each tick of a schedule, however many replicas there are.
// List it among a module's consumers: a tick is retried, parked and paused as a message is.
//
// line is like "0 2 * * *", in UTC, or "CRON_TZ=Europe/Berlin 0 2 * * *", or "@every 90s". A changed line starts from its deploy.
// Ticks that were missed run late and in order, and run gets the tick's own time.
// Up to 1,000 ticks wait, or the option MaxWaiting. With a MaxWaiting of 1, ticks are skipped while one runs.
func Cron(name, line string, run func(ctx context.Context, tx *Tx, tick time.Time) error) Consumer {
	schedule, err := cron.Parse(line)
	handle := func(ctx context.Context, tx *Tx, tick ticks.Tick) error {
		return run(ctx, tx, tick.At.In(schedule.Zone()))
	}
	c := Plain(name, "", handle)
	c.Schedule = &job.Schedule{Line: schedule, Err: err}
	return c
}
