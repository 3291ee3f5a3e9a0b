package cron_test

import (
	"archive/zip"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/store/ticks/cron"
)

func parse(t testing.TB, text string) *cron.Line {
	line, err := cron.Parse(text)
	require.NoError(t, err, text)
	return line
}

func at(t testing.TB, text string) time.Time {
	moment, err := time.Parse(time.RFC3339, text)
	require.NoError(t, err)
	return moment
}

func TestTicksAtAChangeOfClocks(t *testing.T) {
	for _, c := range []struct{ line, after, want string }{
		{"CRON_TZ=Europe/Berlin 30 2 * * *", "2026-03-28T12:00:00Z", "29 03:30 CEST, 30 02:30 CEST, 31 02:30 CEST"},
		{"CRON_TZ=America/New_York 30 2 * * *", "2026-03-07T12:00:00Z", "08 03:30 EDT, 09 02:30 EDT, 10 02:30 EDT"},
		{"CRON_TZ=Europe/Berlin 30 2 * * *", "2026-10-24T12:00:00Z", "25 02:30 CET, 26 02:30 CET, 27 02:30 CET"},
		{"CRON_TZ=America/New_York 30 1 * * *", "2026-10-31T12:00:00Z", "01 01:30 EDT, 02 01:30 EST, 03 01:30 EST"},
		{"CRON_TZ=Europe/Berlin 30 * * * *", "2026-10-25T00:00:00Z", "25 02:30 CEST, 25 02:30 CET, 25 03:30 CET"},
		{"0 2 * * *", "2026-03-28T12:00:00Z", "29 02:00 UTC, 30 02:00 UTC, 31 02:00 UTC"},
		{"CRON_TZ=Europe/Berlin 0,30 2 * * *", "2026-03-28T12:00:00Z", "29 03:00 CEST, 29 03:30 CEST, 30 02:00 CEST"},
		{"CRON_TZ=Africa/Cairo 0 * * * FRI", "2026-04-20T12:00:00Z", "24 01:00 EEST, 24 02:00 EEST, 24 03:00 EEST"},
		{"CRON_TZ=Europe/Berlin @daily", "2040-12-30T12:00:00Z", "31 00:00 CET, 01 00:00 CET, 02 00:00 CET"},
		{"CRON_TZ=Europe/Berlin @every 24h", "2026-03-27T12:00:00Z", "28 13:00 CET, 29 14:00 CEST, 30 14:00 CEST"},
		{"0 0 29 2 *", "2096-03-01T00:00:00Z", "29 00:00 UTC, 29 00:00 UTC, 29 00:00 UTC"},
	} {
		line, tick := parse(t, c.line), at(t, c.after)
		var ticks []string
		for range 3 {
			tick = line.Next(tick)
			ticks = append(ticks, tick.In(line.Zone()).Format("02 15:04 MST"))
		}
		assert.Equal(t, c.want, strings.Join(ticks, ", "), c.line)
	}
}

func TestWeekdaySevenIsSunday(t *testing.T) {
	for weekdays, want := range map[string]string{
		"7": "Sun", "7-7": "Sun", "sun-sun": "Sun", "1,7": "Sun Mon", "5-7": "Sun Fri Sat", "FRI-SUN": "Sun Fri Sat",
		"1-7/2": "Sun Mon Wed Fri", "2-7/2": "Tue Thu Sat", "7-2": "Sun Mon Tue", "2,sat-7": "Sun Tue Sat",
		"0-7": "Sun Mon Tue Wed Thu Fri Sat", "*/7": "Sun", "5/2": "Fri",
	} {
		var days []string
		for _, tick := range parse(t, "7 7 * * "+weekdays).Last(9, at(t, "2026-03-01T00:00:00Z"), at(t, "2026-03-08T00:00:00Z")) {
			days = append(days, tick.UTC().Format("Mon"))
		}
		assert.Equal(t, want, strings.Join(days, " "), weekdays)
	}
}

var badLines = []string{
	"", "nightly", "CRON_TZ=Mars 0 2 * * *", "CRON_TZ=UTC", "0 2 30 2 *", "61 * * * *", "0 0 * * 8", "0 0 * * 5-7/0",
	", * * * * *", "TZ=Local @daily", "TZ=UTC TZ=UTC", "@every", "@every 0s", "@every -1h", "@every 1500ms", "@every 1s 1s",
}

func TestABadScheduleIsRefused(t *testing.T) {
	for _, text := range badLines {
		_, err := cron.Parse(text)
		assert.ErrorContains(t, err, "write it like", text)
	}
}

func TestTheLastTicksOfALongGap(t *testing.T) {
	after, until := at(t, "1990-01-01T00:00:07Z"), at(t, "2026-03-01T12:00:00Z")
	for text, want := range map[string]string{
		"* * * * * *": "2026-03-01T11:59:58Z", "* * * * 1 *": "2026-01-31T23:59:57Z",
		"@every 1m": "2026-03-01T11:57:07Z", "@yearly": "2024-01-01T00:00:00Z",
	} {
		ticks := parse(t, text).Last(3, after, until)
		require.Len(t, ticks, 3, text)
		assert.Equal(t, want, ticks[0].UTC().Format(time.RFC3339), text)
	}
}

// plainLine is a line, and the same line as a test of the clock on the wall.
type plainLine struct {
	text      string
	everyHour bool
	matches   func(wall time.Time) bool
}

// search goes through the minutes, and reads the clock on the wall at each.
func (p plainLine) search(zone *time.Location, from, until time.Time) (ticks []int64) {
	wallAt := func(t time.Time) time.Time {
		_, offset := t.In(zone).Zone()
		return t.UTC().Add(time.Duration(offset) * time.Second)
	}
	for t := from; t.Before(until); t = t.Add(time.Minute) {
		wall := wallAt(t)
		if p.matches(wall) {
			once := time.Date(wall.Year(), wall.Month(), wall.Day(), wall.Hour(), wall.Minute(), 0, 0, zone)
			if p.everyHour || once.Equal(t) {
				ticks = append(ticks, t.Unix())
			}
		}
		expected := wallAt(t.Add(-time.Minute)).Add(time.Minute)
		for skipped := expected; !p.everyHour && skipped.Before(wall); skipped = skipped.Add(time.Minute) {
			if p.matches(skipped) {
				ticks = append(ticks, t.Add(skipped.Sub(expected)).Unix())
			}
		}
	}
	slices.Sort(ticks)
	return slices.Compact(ticks)
}

// linesAround returns lines that tick on the day of a change, in the hours around it, and all the time.
func linesAround(wall time.Time) []plainLine {
	day, hour, next := wall.Weekday(), wall.Hour(), (wall.Hour()+1)%24
	return []plainLine{
		{"*/20 * * * *", true, func(w time.Time) bool { return w.Minute()%20 == 0 }},
		{fmt.Sprintf("0 * * * %d", day), true, func(w time.Time) bool { return w.Minute() == 0 && w.Weekday() == day }},
		{"10,35 0-3,22,23 * * *", false, func(w time.Time) bool {
			return (w.Minute() == 10 || w.Minute() == 35) && (w.Hour() <= 3 || w.Hour() >= 22)
		}},
		{fmt.Sprintf("0,30 %d * * *", hour), false, func(w time.Time) bool { return w.Minute()%30 == 0 && w.Hour() == hour }},
		{fmt.Sprintf("15 %d,%d %d * *", hour, next, wall.Day()), false, func(w time.Time) bool {
			return w.Minute() == 15 && (w.Hour() == hour || w.Hour() == next) && w.Day() == wall.Day()
		}},
	}
}

func zoneNames(t *testing.T) (names []string) {
	root, err := exec.CommandContext(t.Context(), "go", "env", "GOROOT").Output()
	require.NoError(t, err)
	zones, err := zip.OpenReader(filepath.Join(strings.TrimSpace(string(root)), "lib", "time", "zoneinfo.zip"))
	require.NoError(t, err)
	defer zones.Close()
	for _, file := range zones.File {
		names = append(names, file.Name)
	}
	return names
}

// Changes with the same offsets at the same time of day are alike, so one of each kind is searched.
func TestNextAgreesWithAPlainSearchInEveryZone(t *testing.T) {
	seen := map[string]bool{}
	for _, name := range zoneNames(t) {
		zone, err := time.LoadLocation(name)
		require.NoError(t, err)
		for change := at(t, "2010-01-01T00:00:00Z"); ; {
			_, before := change.In(zone).Zone()
			if _, change = change.In(zone).ZoneBounds(); change.IsZero() || change.Year() > 2027 {
				break
			}
			_, after := change.Zone()
			kind := fmt.Sprint(before, after, change.Format("15:04"))
			if before == after || seen[kind] {
				continue
			}
			seen[kind] = true
			for _, plain := range linesAround(change.UTC().Add(time.Duration(min(before, after)) * time.Second)) {
				from, until := change.Add(-30*time.Hour), change.Add(30*time.Hour)
				want := plain.search(zone, from, until)
				line := parse(t, "CRON_TZ="+name+" "+plain.text)
				for probe := from.Add(-time.Minute); len(want) > 0; probe = probe.Add(7 * time.Minute) {
					if want = slices.DeleteFunc(want, func(tick int64) bool { return tick <= probe.Unix() }); len(want) > 0 {
						require.Equal(t, want[0], line.Next(probe).Unix(), "%s after %s", line, probe)
					}
				}
			}
		}
	}
	assert.Greater(t, len(seen), 100, "kinds of change")
}

func FuzzLine(f *testing.F) {
	for _, text := range append(badLines, "TZ=Pacific/Apia */7 1-5 2,3 ? jan-dec fri-7/2", "@every 90s", "@weekly") {
		f.Add(text, uint32(1_325_200_000))
	}
	f.Fuzz(func(t *testing.T, text string, seconds uint32) {
		line, err := cron.Parse(text)
		if err != nil {
			return
		}
		after := time.Unix(int64(seconds), 0)
		tick := line.Next(after)
		require.True(t, tick.After(after))
		require.True(t, tick.Equal(parse(t, line.String()).Next(after)))
		require.Len(t, line.Last(2, after, tick), 1)
	})
}
