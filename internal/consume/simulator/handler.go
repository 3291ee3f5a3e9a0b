package simulator

import (
	"errors"
	"time"

	"example.com/millrace/internal/consume/scheduler"
)

const newType = "NewType"

// cause is an error that remembers its kind, so that the checks need not take the scheduler's word for it.
type cause scheduler.Failure

func (c cause) Error() string {
	return [...]string{"", "error", "outage", "postponed", "for another version", "permanent error", "outcome unknown", "unhandled"}[c]
}

func failure(kind scheduler.Failure) scheduler.Result {
	return scheduler.Result{Failure: kind, Cause: cause(kind)}
}

// run is a worker. Its transaction takes effect at one moment, which the markers' locks see to in PostgreSQL.
func (r *replica) run(run *scheduler.Run) {
	w := r.w
	opening := w.hop() + w.openingTakes
	took := w.upTo(w.handleTime) + time.Duration(len(run.Messages))*w.eachTakes
	if sharers := time.Duration(r.running + 1); w.oneCore {
		opening, took = sharers*opening, sharers*took
	}
	if !w.calm && w.chance(w.flakiness/20) {
		w.fault("slow handler", r)
		took += w.upTo(12 * time.Second)
	}
	r.running++
	r.lastRun = len(run.Messages)
	finish := func() {
		r.transact(run)
		if len(run.Messages) > 1 {
			run.Opening = opening
		}
		if !w.batch {
			run.InTurn = took
		}
		r.after(w.hop(), func() {
			r.running--
			r.step(run)
		})
	}
	if first := run.Messages[0]; first.Calls && first.GiveUp == nil {
		r.after(opening, func() {
			r.beforeCall(first.Body.(*delivery))
			r.after(took, finish)
		})
		return
	}
	r.after(opening+took, finish)
}

func (r *replica) transact(run *scheduler.Run) {
	w := r.w
	failed := func(result scheduler.Result) {
		clear(run.Results)
		if run.RolledBack = len(run.Messages) > 1; !run.RolledBack {
			run.Results[0] = result
		}
	}
	for _, m := range run.Messages {
		if result := r.handle(m, len(run.Messages) == 1); result.Outcome != scheduler.Unfinished || result.Failure != 0 {
			failed(result)
			return
		}
	}

	commit := func() error {
		for _, m := range run.Messages {
			if d := m.Body.(*delivery); d.resets != w.db.Resets || checksLetters(w, m) && w.db.isDiscarded(d) {
				return errReset
			}
		}
		for i, m := range run.Messages {
			d := m.Body.(*delivery)
			if checksLetters(w, m) {
				w.db.Release(d)
			}
			run.Results[i].Outcome = r.mark(m)
			d.note = note{}
		}
		return nil
	}
	// A transaction's commit cannot come late, since it holds the markers that any later one would wait for.
	switch lost := !w.calm && w.chance(w.lostReplies); {
	case lost && w.chance(0.5):
		w.fault("lost reply to a commit", r)
		_ = commit() // That is the reply.
		failed(failure(scheduler.Outage))
	case lost:
		w.fault("lost connection", r)
		failed(failure(scheduler.Outage))
	case commit() != nil:
		failed(failure(scheduler.Outage))
	}
}

func checksLetters(w *world, m *scheduler.Message) bool {
	return w.now.Sub(m.NoLetterAsOf) >= scheduler.LookLife
}

// handle returns what keeps a message from being applied, if anything does.
func (r *replica) handle(m *scheduler.Message, alone bool) scheduler.Result {
	w, d := r.w, m.Body.(*delivery)
	result := r.attempt(m, d)
	if m.GiveUp == nil {
		result.ByOwner = result.Failure == scheduler.Permanent && d.fate != unreadable && d.fate != invalidEmit
		r.afterCall(m, result)
	}
	if (result.Failure == scheduler.Error || result.ByOwner) && alone && m.GiveUp == nil {
		d.errors++
	}
	if result.Failure != 0 {
		w.note(r, result.Cause.Error(), d.event)
	} else if checksLetters(w, m) && w.db.isDiscarded(d) {
		result.Outcome = scheduler.Discarded
	}
	return result
}

func (r *replica) attempt(m *scheduler.Message, d *delivery) scheduler.Result {
	w := r.w
	switch {
	case d.fate == ignored: // It was stored behind others, parked by a cancel, and is now replayed.
		w.db.Release(d)
		return scheduler.Result{Outcome: scheduler.Ignored}
	case d.fate == unreadable:
		return failure(scheduler.Permanent)
	case d.fate == unhandled:
		return failure(scheduler.Unhandled)
	case m.Handler == 0:
		return scheduler.Result{Failure: scheduler.OtherVersion, Cause: cause(scheduler.OtherVersion), Needs: newType}
	case w.now.Before(w.dbBackAt), d.resets != w.db.Resets:
		return failure(scheduler.Outage)
	case d.hasMarker():
		return scheduler.Result{}
	case m.GiveUp != nil:
		return r.runHook(d)
	case m.Calls && d.call == noCall:
		return skip(d)
	case m.Calls && d.call == failedBefore:
		return failure(scheduler.Outage)
	case d.fate == poison, r.build.badHandler == d.handler:
		return failure(scheduler.Error)
	case d.fate == refused, d.fate == invalidEmit:
		return failure(scheduler.Permanent)
	case d.fate == locked, m.Calls && w.now.Before(w.providerBack):
		return failure(scheduler.Outage)
	case w.elapsed() < d.notBefore:
		return scheduler.Result{Failure: scheduler.Postponed, Cause: cause(scheduler.Postponed), Delay: d.notBefore - w.elapsed()}
	case w.calm || !w.chance(w.flakiness):
		return scheduler.Result{}
	}
	kind := oneOf(w.random, scheduler.Error, scheduler.Error, scheduler.Error, scheduler.Outage, scheduler.Outage,
		scheduler.Postponed, scheduler.Postponed, scheduler.Permanent, scheduler.Unsettled)
	w.faults["failing handler"]++
	result := failure(kind)
	result.Delay = w.upTo(3 * time.Second)
	return result
}

func kindOf(err error) scheduler.Failure {
	c, _ := errors.AsType[cause](err)
	return scheduler.Failure(c)
}
