package operator

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"example.com/millrace/internal/consume/scheduler"
)

// Episode is one line of a lookup's story.
type Episode struct {
	At     time.Time
	State  string // applied, given up, skipped, parked, discarded, waiting, scheduled, fired, ignored, retried, or that of a [Trace]
	Where  string // a consumer, or a timer's topic
	Detail string
	Letter int64 // set if it is parked
}

// Story returns all that was found, in the order of time.
func (l Lookup) Story() (story []Episode) {
	for _, t := range l.Traces {
		story = append(story, Episode{At: t.At, State: t.State, Where: t.Where, Detail: t.Detail})
	}
	for _, p := range l.Processed {
		story = append(story, p.episode())
	}
	for _, p := range l.Parked {
		detail := fmt.Sprintf("dead letter %d: %s", p.ID, p.Reason)
		story = append(story, Episode{p.ParkedAt, "parked", p.Consumer, detail, p.ID})
	}
	for _, d := range l.Discarded {
		detail := fmt.Sprintf("it was dead letter %d: %s", d.ID, d.Reason)
		story = append(story, Episode{d.DiscardedAt, "discarded", d.Consumer, detail, 0})
	}
	for _, k := range l.Waiting {
		detail := fmt.Sprintf("under the key %s, %s", k.Key, k.State())
		if k.Ahead > 0 {
			detail += fmt.Sprintf(", behind %d that came earlier", k.Ahead)
		} else if k.Cause != "" {
			detail += ": " + k.Cause
		}
		story = append(story, Episode{k.Since, "waiting", k.Consumer, detail, 0})
	}
	for _, t := range l.Timers {
		story = append(story, Episode{t.DueAt, "scheduled", t.Topic, "the timer " + t.Name, 0})
	}
	for _, n := range l.Notes {
		switch {
		case n.Outcome == fired:
			story = append(story, Episode{n.At, "fired", n.Consumer, "the timer " + n.Detail + ", as event " + n.EventID, 0})
		case n.Outcome == string(scheduler.Ignored):
			story = append(story, Episode{n.At, "ignored", n.Consumer, "it does not handle the type " + n.Detail, 0})
		case !l.hasEnded(n):
			story = append(story, Episode{n.At, "retried", n.Consumer, "its latest try failed: " + n.Detail, 0})
		}
	}
	slices.SortStableFunc(story, func(a, b Episode) int { return a.At.Compare(b.At) })
	return story
}

// Unsearched says in a sentence what was not searched.
func (l Lookup) Unsearched() string {
	return "Not searched: " + strings.Join(l.NotSearched, "; ") + "."
}

// hasEnded reports whether the event of a failed try has a row since, which says more than that try does.
func (l Lookup) hasEnded(n Note) bool {
	is := func(consumer, eventID string) bool { return consumer == n.Consumer && eventID == n.EventID }
	return l.More && n.At.Before(l.Processed[0].ProcessedAt) ||
		slices.ContainsFunc(l.Processed, func(p Processed) bool { return is(p.Consumer, p.EventID) }) ||
		slices.ContainsFunc(l.Parked, func(p Letter) bool { return is(p.Consumer, p.MessageID) }) ||
		slices.ContainsFunc(l.Discarded, func(d Discarded) bool { return is(d.Consumer, d.MessageID) }) ||
		slices.ContainsFunc(l.Waiting, func(k Key) bool { return k.Consumer == n.Consumer })
}

// fired is the outcome of a timer. Its note has the topic in place of a consumer.
const fired = "fired"
