package simulator

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"example.com/millrace/internal/consume/scheduler"
)

// checkMarking is called as an event gets its marker. That happens only once, so what can go wrong is the order.
func (w *world) checkMarking(r *replica, e *event, outcome scheduler.Outcome) {
	w.note(r, "marks as "+string(outcome), e)
	if w.db.isDiscarded(e) {
		w.fail("%s is %s after it was discarded", e, outcome)
	}
	for earlier := e.before; earlier != nil; earlier = earlier.before {
		if !earlier.hasMarker() && !earlier.letGo && earlier.fate != ignored && !w.db.isDiscarded(earlier) {
			w.fail("%s overtakes %s", e, earlier)
		}
	}
}

func (w *world) isSafe(e *event) bool {
	return e.hasMarker() || e.fate == ignored || w.db.keyOf(e) != nil || w.db.LetterOf(e) != nil || w.db.isDiscarded(e)
}

func (w *world) checkEnd(r *replica, end scheduler.End) {
	d := end.Body.(*delivery)
	switch {
	case d.ended:
		w.fail("%s ends twice", d.event)
	case end.Outcome == scheduler.Unfinished, d.resets != w.db.Resets: // A rebuild reads it again.
	case !w.isSafe(d.event):
		w.fail("%s is acked as %s, and nothing of it has been committed", d.event, end.Outcome)
	}
	if d.ended = true; end.Outcome != scheduler.Unfinished && d.ack != nil {
		w.note(r, "acks", d.event)
	}
	if end.Outcome == scheduler.Applied && w.options.CallInterval > 0 {
		if r.calls++; r.calls > r.booked {
			w.fail("%s makes more calls than it has booked", r)
		}
	}
}

func (w *world) checkStart(r *replica, run *scheduler.Run) {
	switch {
	case r.draining:
		w.fail("%s starts work while it drains", r)
	case r.running >= w.options.Concurrency || len(run.Messages) > w.options.BatchSize:
		w.fail("%s runs more than its options allow", r)
	}
	for i, m := range run.Messages {
		follows := slices.ContainsFunc(run.Messages[:i], func(other *scheduler.Message) bool { return other.Key == m.Key })
		if len(run.Messages) > 1 && !m.Shares || follows && !m.Follows {
			w.fail("%s is in a transaction that it may not share", m.Body.(*delivery).event)
		}
	}
}

func (w *world) checkParking(r *replica, m *scheduler.Message, l scheduler.Letter) {
	e, kind := m.Body.(*delivery).event, kindOf(l.Cause)
	w.note(r, "parks", e)
	forGood := kind == scheduler.Permanent || kind == scheduler.Unhandled || kind == scheduler.Unsettled
	w.checkNotGivenUp(m, l.Cause)
	e.hookFailed = errors.Is(l.Cause, scheduler.ErrGiveUpFailed)
	if !forGood && !m.Replayed && !e.hookFailed && w.options.MaxAge == 0 && e.errors < w.options.MaxAttempts {
		w.fail("%s is parked after %d errors of its own", e, e.errors)
	}
	goesOn := kind == scheduler.Unhandled || kind == scheduler.Permanent && !w.options.HoldKey
	e.letGo = e.letGo || goesOn || w.options.SkipParked || e.ordering != scheduler.ByKey
}

// bound is how long all may take to end once the faults have.
func (w *world) bound() time.Duration {
	const leasesAndBackoffs = 40 * time.Second
	bound := leasesAndBackoffs + w.rateWasted
	each := 4*w.options.CallInterval + 20*w.latency + 2*w.handleTime
	failsForGood := slices.ContainsFunc(w.events, func(e *event) bool { return e.fate == poison || e.fate == locked })
	if failsForGood || slices.ContainsFunc(w.db.Keys, func(k *Key) bool { return k.HeldBy != nil }) {
		each += 4 * time.Second // With no message that could show a failing handler to work, they are stored at one a second.
	}
	for _, e := range w.events {
		if e.fate == poison {
			bound += 6 * time.Minute // It may be parked only after the longest rest.
		}
	}
	if w.givingUp > 0 {
		bound += 2 * w.options.MaxAge // One deadline does for all of a key's messages.
	}
	return bound + 2*each*time.Duration(len(w.traffic))
}

// firstUnsettled describes an event that has neither ended nor is held by something that status names, or returns "".
func (w *world) firstUnsettled() string {
	hasProblem := slices.ContainsFunc(w.replicas, func(r *replica) bool { return r.problem != nil })
	full := w.db.waiting() >= w.db.MaxWaiting
	if r := w.rebuilder; r != nil {
		if full && r.problem != nil {
			return ""
		}
		return "the rebuild has not finished"
	}
	for _, e := range w.events {
		k := w.db.keyOf(e)
		switch {
		case e.hasMarker(), e.fate == ignored, w.db.LetterOf(e) != nil, w.db.isDiscarded(e):
		case k != nil && k.HeldBy != nil:
		case k == nil && full && hasProblem:
		case k != nil && k.Cause != "" && w.mayFailForGood(k.Rows[0].Body.(*delivery).event):
		case k == nil && hasProblem && w.mayFailForGood(e):
		default:
			return fmt.Sprintf("%s has not ended", e)
		}
	}
	return ""
}

// mayFailForGood is true of an event whose tenant is locked, and of those behind it. It is also true of a bad one that
// would hold its key anyway, or holds nothing up. Its failures may be taken for its handler's, and spend no attempts.
func (w *world) mayFailForGood(e *event) bool {
	for ; e != nil; e = e.before {
		if e.fate == locked && w.hasDeadline(e) {
			continue
		}
		blocksQueue := e.ordering == scheduler.ByPartition || e.ordering == scheduler.ByKey && w.options.SkipParked
		if e.fate == locked || e.fate == poison && !blocksQueue {
			return true
		}
	}
	return false
}

// checkDueKeysAreTaken fails if a stored key has long been due though a replica has a turn for every key.
func (w *world) checkDueKeysAreTaken() {
	if w.rebuilder != nil || w.elapsed() < w.stormLasts+3*time.Second || w.options.Turns < len(w.events) {
		return
	}
	for _, k := range w.db.Keys {
		if w.db.isDue(k) && w.now.Sub(later(k.due, k.freedAt, w.rebuiltAt)) > 2*time.Second {
			w.fail("the key %s is due, and no replica takes it", k.Name)
		}
	}
}

func later(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }
