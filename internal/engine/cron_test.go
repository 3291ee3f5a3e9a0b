package engine

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTicksAtAChangeOfClocks(t *testing.T) {
	for _, c := range []struct{ line, after, want string }{
		{"CRON_TZ=Europe/Berlin 30 2 * * *", "2026-03-28T12:00:00Z", "29 03:30 CEST, 30 02:30 CEST, 31 02:30 CEST"},
		{"CRON_TZ=America/New_York 30 2 * * *", "2026-03-07T12:00:00Z", "08 03:30 EDT, 09 02:30 EDT, 10 02:30 EDT"},
		{"CRON_TZ=Europe/Berlin 30 2 * * *", "2026-10-24T12:00:00Z", "25 02:30 CET, 26 02:30 CET, 27 02:30 CET"},
		{"CRON_TZ=America/New_York 30 1 * * *", "2026-10-31T12:00:00Z", "01 01:30 EDT, 02 01:30 EST, 03 01:30 EST"},
		{"CRON_TZ=Europe/Berlin 30 * * * *", "2026-10-25T00:00:00Z", "25 02:30 CEST, 25 02:30 CET, 25 03:30 CET"},
		{"0 2 * * *", "2026-03-28T12:00:00Z", "29 02:00 UTC, 30 02:00 UTC, 31 02:00 UTC"},
	} {
		line := Scheduled(Consumer{}, c.line).cron
		tick, err := time.Parse(time.RFC3339, c.after)
		require.NoError(t, errors.Join(err, line.err))
		var ticks []string
		for range 3 {
			tick = line.next(tick)
			ticks = append(ticks, tick.In(line.zone).Format("02 15:04 MST"))
		}
		assert.Equal(t, c.want, strings.Join(ticks, ", "), c.line)
	}
}

func TestABadScheduleIsRefused(t *testing.T) {
	for _, line := range []string{"", "nightly", "CRON_TZ=Mars 0 2 * * *", "CRON_TZ=UTC", "0 2 30 2 *", "61 * * * *"} {
		assert.ErrorContains(t, Scheduled(Consumer{}, line).cron.err, "write it like", line)
	}
}
