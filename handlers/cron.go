package handlers

import (
	"context"
	"time"

	"example.com/millrace/internal/engine"
)

// Cron runs a function in a transaction once for each tick of a schedule, however many replicas there are.
// List it among a module's consumers: a tick is retried, parked and paused as a message is.
//
// line is like "0 2 * * *", in UTC, or "CRON_TZ=Europe/Berlin 0 2 * * *", or "@every 90s".
// Ticks that were missed run late and in order, up to the last 1,000. run gets the tick's own time.
func Cron(name, line string, run func(ctx context.Context, tx *Tx, tick time.Time) error) Consumer {
	var c Consumer
	handle := func(ctx context.Context, tx *Tx, tick engine.Tick) error {
		return run(ctx, tx, tick.At.In(engine.CronZone(c)))
	}
	c = engine.Scheduled(Plain(name, "", handle), line)
	return c
}
