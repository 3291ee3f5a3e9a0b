package cron

import (
	"sort"
	"time"
)

// Next returns the first tick after a time. An @every line counts from that time.
//
// A line for every hour ticks whenever the clock on the wall shows one of its times.
// A line that names its hours ticks once for each of its times: one that the clocks skip
// ticks as much later as they skipped, and one that they repeat ticks once.
func (l *Line) Next(after time.Time) time.Time {
	after = after.Truncate(time.Second)
	if l.every > 0 {
		return after.Add(l.every)
	}
	// Each stretch between two changes of the clocks is searched with its own offset.
	// One that has ended may still owe a skipped time, and clocks have skipped as much as a day.
	var first time.Time
	for start := after.Add(-25 * time.Hour); first.IsZero() || start.Before(first); start = l.endOfStretch(start) {
		_, from := l.handover(start)
		until, _ := l.handover(l.endOfStretch(start))
		searchAfter := from.Add(-time.Second)
		if after.After(searchAfter) {
			searchAfter = after
		}
		offset := l.offset(start)
		wall := l.fields.Next(searchAfter.Add(offset)) // It is zero if there is none in five years.
		tick := wall.Add(-offset)
		if !wall.IsZero() && tick.Before(until) && (first.IsZero() || tick.Before(first)) {
			first = tick
		}
	}
	return first
}

// endOfStretch returns the next change of the clocks, or some later time than start if none is near.
func (l *Line) endOfStretch(start time.Time) time.Time {
	_, end := start.In(l.zone).ZoneBounds()
	switch {
	case end.IsZero():
		return start.AddDate(1, 0, 0)
	case !end.After(start): // ZoneBounds ends a leap year a day early.
		return start.Add(24 * time.Hour)
	}
	return end
}

// handover says until when the old offset gives ticks at a change of the clocks, and from when the new one does.
func (l *Line) handover(change time.Time) (oldUntil, newFrom time.Time) {
	const everyHour = 1<<24 - 1
	if l.fields.Hour&everyHour == everyHour {
		return change, change
	}
	before, after := l.offset(change.Add(-time.Second)), l.offset(change)
	// The offsets share out the times on the wall, at this distance from the change. The old one has all that
	// are skipped. Of those that are repeated, it has the ones that time.Date gives it.
	split := max(after, min(before, 0))
	return change.Add(split - before), change.Add(split - after)
}

func (l *Line) offset(t time.Time) time.Duration {
	_, seconds := t.In(l.zone).Zone()
	return time.Duration(seconds) * time.Second
}

// Last returns the last n ticks that are later than after and no later than until.
// Its cost follows n, however many ticks come before those.
func (l *Line) Last(n int, after, until time.Time) []time.Time {
	ticks := l.first(n+1, after, until)
	if len(ticks) <= n {
		return ticks
	}
	step := max(l.every, time.Second)
	stepsOn := func(steps int) time.Time { return after.Add(time.Duration(steps) * step) }
	skip := sort.Search(int(until.Sub(after)/step), func(steps int) bool {
		return len(l.first(n+1, stepsOn(steps), until)) <= n
	})
	return l.first(n, stepsOn(skip), until)
}

func (l *Line) first(n int, after, until time.Time) (ticks []time.Time) {
	for tick := l.Next(after); len(ticks) < n && !tick.After(until); tick = l.Next(tick) {
		ticks = append(ticks, tick)
	}
	return ticks
}
