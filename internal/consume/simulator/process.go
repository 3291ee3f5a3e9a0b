package simulator

import (
	"example.com/millrace/internal/consume/scheduler"
)

// This file models what lets a process end: the note of a call, the provider's own books, OnlyIf and OnGiveUp.

// process is what has become of an event, other than being applied.
type process struct {
	givenUp, skipped bool
	hookFailed       bool // It has been parked for that.
	note             note
	tookEffect       bool // at the provider, whatever it has answered
}

// note is an event's row in millrace_provider_calls.
type note struct{ exists, repeated bool }

func (e *event) hasMarker() bool { return e.applied || e.givenUp || e.skipped }

func (w *world) hasDeadline(e *event) bool { return e.handler <= w.givingUp && w.options.MaxAge > 0 }

// call is what the transaction before a call has decided.
type call int

const (
	noCall call = iota
	failedBefore
	firstCall
	repeatedCall
)

// beforeCall is that transaction.
func (r *replica) beforeCall(d *delivery) {
	w := r.w
	switch {
	case w.now.Before(w.dbBackAt), d.resets != w.db.Resets:
		d.call = failedBefore
	case d.hasMarker(), !d.note.exists && d.needless > 0 && w.elapsed() >= d.needless:
		d.call = noCall
	case d.note.exists:
		d.call, d.note.repeated = repeatedCall, true
	default:
		d.call, d.note.exists = firstCall, true
	}
}

// skip is the end of a run that has made no call. The real one is a single transaction, so this one fails if another has come between.
func skip(d *delivery) scheduler.Result {
	if d.note.exists || d.needless == 0 {
		return failure(scheduler.Outage)
	}
	return scheduler.Result{}
}

// afterCall keeps the provider's books. One failure in four leaves a doubt, and half of those have taken effect.
func (r *replica) afterCall(m *scheduler.Message, result scheduler.Result) {
	w, d := r.w, m.Body.(*delivery)
	if !m.Calls || d.call < firstCall {
		return
	}
	inDoubt := result.Failure != 0 && !w.calm && w.chance(0.25)
	if result.Failure == 0 || inDoubt && w.chance(0.5) {
		d.tookEffect = true
	} else if !inDoubt && d.call == firstCall && !d.note.repeated && !w.now.Before(w.dbBackAt) {
		d.note = note{}
	}
	w.checkOneEnd(d.event)
}

func (r *replica) runHook(d *delivery) scheduler.Result {
	switch {
	case d.note.exists:
		return failure(scheduler.Unsettled)
	case d.hookFails:
		return failure(scheduler.Error)
	}
	return scheduler.Result{}
}

// mark commits a message's marker, and returns its outcome.
func (r *replica) mark(m *scheduler.Message) (outcome scheduler.Outcome) {
	w, d := r.w, m.Body.(*delivery)
	switch {
	case d.hasMarker():
		return scheduler.Duplicate
	case m.GiveUp != nil:
		r.checkGivingUp(m)
		outcome, d.givenUp = scheduler.GivenUp, true
	case m.Calls && d.call == noCall:
		outcome, d.skipped = scheduler.Skipped, true
	default:
		outcome, d.applied = scheduler.Applied, true
	}
	w.checkMarking(r, d.event, outcome)
	w.checkOneEnd(d.event)
	return outcome
}

func (w *world) checkOneEnd(e *event) {
	if (e.givenUp || e.skipped) && (e.applied || e.tookEffect) {
		w.fail("%s has taken effect, and is also given up or skipped", e)
	}
}

// checkGivingUp fails if that is done too soon, or for what may be the build's fault.
func (r *replica) checkGivingUp(m *scheduler.Message) {
	w, e := r.w, m.Body.(*delivery).event
	since := m.FailingSince
	if !m.StoredAt.IsZero() && m.StoredAt.Before(since) {
		since = m.StoredAt
	}
	outOfTime := w.options.MaxAge > 0 && w.now.Sub(since) >= w.options.MaxAge
	switch kind := kindOf(m.GiveUp); {
	case kind == scheduler.Permanent && e.fate != invalidEmit:
	case m.Overdue:
	case m.Replayed:
		w.fail("%s is given up by a replay, for %s", e, m.GiveUp)
	case kind == scheduler.Postponed && w.options.MaxAge > 0:
	case kind == scheduler.Outage && outOfTime:
	case kind != scheduler.Error || !outOfTime && e.errors < w.options.MaxAttempts:
		w.fail("%s is given up too soon, for %s", e, m.GiveUp)
	case r.build.badHandler == e.handler:
		if r.givenUpByBadBuild++; r.givenUpByBadBuild > w.options.FailureThreshold {
			w.fail("%s is given up by a bad build, which has failed for key after key", e)
		}
	}
}

// checkNotGivenUp fails if a message is parked, and so left half-way, for what OnGiveUp is there for.
func (w *world) checkNotGivenUp(m *scheduler.Message, why error) {
	e, kind := m.Body.(*delivery).event, kindOf(why)
	refused := kind == scheduler.Permanent && e.fate != invalidEmit
	if m.MayGiveUp && (refused || kind == scheduler.Outage || kind == scheduler.Postponed) {
		w.fail("%s is parked for %s, and not given up", e, why)
	}
}
