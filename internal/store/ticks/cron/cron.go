// Package cron reads a schedule's line, and says when it ticks.
package cron

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	_ "time/tzdata" // An image may have no time zones of its own.

	robfig "github.com/robfig/cron/v3"
)

// Line is a schedule. It ticks at whole seconds.
type Line struct {
	text string
	zone *time.Location

	// A line has one of these two.
	every  time.Duration
	fields *robfig.SpecSchedule // It is asked in UTC, as a clock that never changes.
}

// Parse reads a line like "0 2 * * *", "CRON_TZ=Europe/Berlin 0 0 2 * * *", "@hourly" or "@every 90s".
func Parse(text string) (*Line, error) {
	line, err := parse(strings.Fields(text))
	if err != nil {
		return nil, fmt.Errorf(`its schedule: %w; write it like "CRON_TZ=Europe/Berlin 0 2 * * *"`, err)
	}
	return line, nil
}

// String returns the line in a form that [Parse] reads.
func (l *Line) String() string { return l.text }

// Zone returns the line's time zone.
func (l *Line) Zone() *time.Location { return l.zone }

func parse(words []string) (l *Line, err error) {
	l = &Line{text: strings.Join(words, " "), zone: time.UTC}
	if len(words) > 0 && namesZone(words[0]) {
		_, name, _ := strings.Cut(words[0], "=")
		if l.zone, err = time.LoadLocation(name); err != nil {
			return nil, err
		}
		words = words[1:]
	}
	switch {
	case l.zone == time.Local:
		return nil, errors.New("the zone Local may differ between replicas, so name the zone")
	case slices.ContainsFunc(words, namesZone):
		return nil, errors.New("it has one zone, which comes first")
	case len(words) == 2 && words[0] == "@every":
		l.every, err = parseInterval(words[1])
	default:
		l.fields, err = parseFields(words)
	}
	return l, err
}

func namesZone(word string) bool {
	return strings.HasPrefix(word, "TZ=") || strings.HasPrefix(word, "CRON_TZ=")
}

func parseInterval(text string) (time.Duration, error) {
	every, err := time.ParseDuration(text)
	if err == nil && (every <= 0 || every%time.Second != 0) {
		err = errors.New("@every takes a whole number of seconds, from 1s up")
	}
	return every, err
}

var parser = robfig.NewParser(
	robfig.SecondOptional | robfig.Minute | robfig.Hour | robfig.Dom | robfig.Month | robfig.Dow | robfig.Descriptor)

func parseFields(words []string) (*robfig.SpecSchedule, error) {
	if len(words) >= 5 {
		items := strings.Split(words[len(words)-1], ",")
		for i, item := range items {
			items[i] = withSundayAsZero(item)
		}
		words[len(words)-1] = strings.Join(items, ",")
	}
	schedule, err := parser.Parse(strings.Join(words, " "))
	if err != nil {
		return nil, err
	}
	fields := schedule.(*robfig.SpecSchedule) // Only @every gives another type.
	fields.Location = time.UTC
	if min(fields.Second, fields.Minute, fields.Hour) == 0 || fields.Next(time.Unix(0, 0)).IsZero() {
		return nil, errors.New("it never ticks")
	}
	return fields, nil
}

// withSundayAsZero rewrites one item of the weekdays for the parser, whose week ends at 6. "5-7" becomes "5-6,0".
func withSundayAsZero(item string) string {
	span, step, hasStep := strings.Cut(strings.ToLower(item), "/")
	if !hasStep {
		step = "1"
	}
	stride, err := strconv.Atoi(step)
	from, to, _ := strings.Cut(span, "-")
	first, known := weekdays[from]
	switch {
	case err != nil || stride < 1 || !known:
		return item
	case span == "7" || span == "7-7":
		return "0"
	case first == 7:
		return "0" + item[1:]
	case to != "7" && (to != "sun" || first == 0):
		return item
	case (7-first)%stride == 0:
		return from + "-6/" + step + ",0"
	}
	return from + "-6/" + step
}

var weekdays = map[string]int{
	"0": 0, "1": 1, "2": 2, "3": 3, "4": 4, "5": 5, "6": 6, "7": 7,
	"sun": 0, "mon": 1, "tue": 2, "wed": 3, "thu": 4, "fri": 5, "sat": 6,
}
