package check

import (
	"context"
	"fmt"
	"time"

	"example.com/millrace/internal/postgres"
)

// maxClockDifference is how far a replica's clock may be from the database's.
const maxClockDifference = 5 * time.Second

// checkClock compares this machine's clock with the database's.
// Schedules go by the database's alone, but handlers date their events and set their timers by this one.
func (s checker) checkClock(ctx context.Context) []error {
	var theirs time.Time
	asked := time.Now()
	if err := s.Config.DB.QueryRowContext(ctx, `SELECT clock_timestamp()`).Scan(&theirs); err != nil {
		return []error{postgres.ExplainSetting(err)}
	}
	difference, direction := asked.Sub(theirs), "ahead of"
	if behind := time.Until(theirs); behind > 0 {
		difference, direction = behind, "behind"
	}
	if difference <= maxClockDifference {
		return nil
	}
	return []error{fmt.Errorf("this machine's clock is %s %s the database's, so timers set here are off by as much; "+
		"set both by NTP", difference.Round(time.Second), direction)}
}
