package simulator

import (
	"slices"
	"time"

	"example.com/millrace/internal/consume/scheduler"
)

// strike is a kind of fault. It reports false if there was nothing to strike.
type strike struct {
	name string
	do   func(w *world, r *replica) bool
}

var strikes = []strike{
	{"kill", func(w *world, r *replica) bool { return w.replace(r, r.build, 0) }},
	{"deploy or rollback", func(w *world, r *replica) bool { return w.deploy(r, build{hasNewType: w.chance(0.5)}) }},
	{"bad build", func(w *world, r *replica) bool {
		return w.deploy(r, build{hasNewType: w.chance(0.5), badHandler: 1 + w.random.IntN(w.options.Handlers)})
	}},
	{"freeze", (*world).freeze},
	{"rebalance", func(w *world, _ *replica) bool {
		s := oneOf(w.random, w.partitions...).session
		if s != nil {
			w.takeBack(s, w.upTo(oneOf(w.random, ms, 100*ms, 2*time.Second)))
		}
		return s != nil
	}},
	{"database outage", func(w *world, _ *replica) bool { return w.outage(&w.dbBackAt) }},
	{"provider outage", func(w *world, _ *replica) bool { return w.callers > 0 && w.outage(&w.providerBack) }},
	{"pause or resume", func(w *world, _ *replica) bool {
		was := w.db.Paused
		w.db.Paused = w.chance(0.3)
		return w.db.Paused != was
	}},
	{"run a key", func(w *world, _ *replica) bool {
		return len(w.db.Keys) > 0 && w.db.RunKey(oneOf(w.random, w.db.Keys...).Name)
	}},
	{"cancel a key", (*world).cancel},
	{"discard", (*world).discard},
	{"replay", (*world).replay},
	{"reprocess", (*world).reprocess},
	{"rebuild", func(w *world, r *replica) bool { return w.mayReread(0.1) && w.rebuild(r.build) }},
}

// strikeSoon is called at each step of a replica, so that faults land in the middle of its work.
func (w *world) strikeSoon(r *replica) {
	if !w.calm && w.chance(w.strikesPerStep) {
		w.after(w.upTo(2*w.latency), func() { w.strike(r) })
	}
}

// keepStriking is for when nothing moves, such as in a pause.
func (w *world) keepStriking() {
	if !w.calm {
		w.after(w.upTo(time.Second), w.keepStriking)
		w.strike(nil)
	}
}

// strike does nothing while all that has been published is applied, since that would prove nothing.
func (w *world) strike(r *replica) {
	inHand := func(p *partition) bool {
		return slices.ContainsFunc(p.log, func(e *event) bool { return !e.hasMarker() })
	}
	if w.calm || len(w.strikes) == 0 || !slices.ContainsFunc(w.partitions, inHand) && !w.db.Paused {
		return
	}
	if !slices.Contains(w.replicas, r) {
		r = oneOf(w.random, w.replicas...)
	}
	if kind := oneOf(w.random, w.strikes...); kind.do(w, r) {
		w.fault(kind.name, r)
	}
}

func (w *world) outage(ends *time.Time) bool {
	if w.now.Before(*ends) {
		return false
	}
	*ends = w.now.Add(w.upTo(oneOf(w.random, 20*ms, 20*ms, 300*ms, 5*time.Second)))
	return true
}

// replace ends a replica after a time, and starts another at once. The broker notices a while later.
func (w *world) replace(r *replica, b build, lifeLeft time.Duration) bool {
	w.replicas[slices.Index(w.replicas, r)] = w.startReplica(b)
	w.after(lifeLeft, func() {
		r.dead = true
		for _, s := range r.sessions {
			w.after(w.upTo(oneOf(w.random, ms, time.Second)), func() { w.takeBack(s, 0) })
		}
	})
	return true
}

func (w *world) deploy(r *replica, b build) bool {
	r.after(0, func() {
		r.draining = true
		r.step(scheduler.Drain{})
	})
	return w.replace(r, b, w.upTo(500*ms))
}

// freeze may outlast the replica's sessions and its turns. It then wakes with work that others have taken over.
func (w *world) freeze(r *replica) bool {
	if r.frozenUntil.After(w.now) {
		return false
	}
	lasts := w.upTo(oneOf(w.random, 100*ms, 2*time.Second, 15*time.Second))
	r.frozenUntil = w.now.Add(lasts)
	for _, s := range r.sessions {
		if timeout := w.upTo(time.Second); timeout < lasts {
			w.after(timeout, func() { w.takeBack(s, lasts-timeout+w.upTo(time.Second)) })
		}
	}
	w.after(lasts-ms, func() { // This is the worst moment for one, and chance would seldom find it.
		if !w.calm && w.discard(r) {
			w.fault("discard", r)
		}
	})
	return true
}

func (w *world) cancel(*replica) bool {
	if len(w.db.Keys) == 0 {
		return false
	}
	k := oneOf(w.random, w.db.Keys...)
	holds := !w.options.SkipParked && k.Name[0] != 'p' // as consume.HoldsOnCancel says, which goes by the name too
	if !w.db.CancelKey(k.Name, holds) {
		return false
	}
	for _, row := range k.Rows {
		e := row.Body.(*delivery).event
		e.letGo = e.letGo || !holds
		w.note(nil, "cancels", e)
	}
	return true
}

// discard is a person's decision, and so comes no sooner after the parking than a transaction relies on a look.
func (w *world) discard(*replica) bool {
	if len(w.db.Letters) == 0 {
		return false
	}
	l := oneOf(w.random, w.db.Letters...)
	if w.now.Sub(l.parkedAt) < scheduler.LookLife+time.Second || !w.db.Discard(l) {
		return false
	}
	w.note(nil, "discards", l.Body.(*delivery).event)
	return true
}

// command starts an operator's process, which may be frozen or killed too.
func (w *world) command(name string, b build) *replica {
	r := w.startProcess(name, b)
	r.ignoresPause = true
	if !w.calm && w.chance(0.2) {
		w.after(w.upTo(200*ms), func() {
			if r.dead = r.dead || w.chance(0.5); !r.dead {
				w.freeze(r)
			}
		})
	}
	return r
}

func (w *world) replay(like *replica) bool {
	if len(w.db.Letters) == 0 || w.rebuilder != nil {
		return false
	}
	l := oneOf(w.random, w.db.Letters...)
	if !w.db.MayReplay(l) {
		return false
	}
	l.replayingUntil = w.now.Add(5 * time.Second)
	r := w.command("replay", like.build)
	m := r.read(l.Body.(*delivery).event, r.resets, func(scheduler.Outcome) { l.replayingUntil = time.Time{} })
	m.Replayed, m.Ignored = true, false
	m.Overdue = l.Body.(*delivery).hookFailed
	if w.chance(0.5) { // The operator has mended the hook.
		l.Body.(*delivery).hookFails = false
	}
	r.step(scheduler.Arrived{Source: &scheduler.Source{}, Messages: []*scheduler.Message{m}})
	return true
}

// mayReread limits rereadings. Their own steps draw faults, so each could start more than one other.
func (w *world) mayReread(chance float64) bool {
	const most = 30
	return w.rereadings < most && w.chance(chance)
}

// reprocess reads what the consumer has passed, but for what waits or is parked.
func (w *world) reprocess(like *replica) bool {
	if w.rebuilder != nil || !w.mayReread(0.2) {
		return false
	}
	var events []*event
	for _, p := range w.partitions {
		for _, e := range p.log[:p.passed()] {
			if w.db.keyOf(e) == nil && w.db.LetterOf(e) == nil {
				events = append(events, e)
			}
		}
	}
	r := w.command("reprocess", like.build)
	w.reread(r, events, func() {})
	w.after(20*time.Second, func() { r.dead = true })
	return len(events) > 0
}

func (w *world) rebuild(b build) bool {
	w.db.Reset()
	for _, e := range w.events {
		e.applied, e.letGo = false, false
	}
	var events []*event
	for _, p := range w.partitions {
		events = append(events, p.log...)
	}
	if earlier := w.rebuilder; earlier != nil {
		earlier.after(time.Second, func() { earlier.dead = true }) // It notices that it has been overtaken.
	}
	r := w.command("rebuild", b)
	w.rebuilder, r.rebuilds = r, true
	r.after(pollInterval, r.poll)
	w.reread(r, events, func() {
		if w.rebuilder == r {
			w.note(r, "has finished", nil)
			w.rebuilder, w.rebuiltAt = nil, w.now
		}
	})
	return true
}

func (w *world) reread(r *replica, events []*event, finished func()) {
	w.rereadings++
	left := len(events) + 1
	ended := func(scheduler.Outcome) {
		if left--; left == 0 {
			r.after(0, func() {
				r.dead = true
				finished()
			})
		}
	}
	arrived := scheduler.Arrived{Source: &scheduler.Source{}}
	for _, e := range events {
		arrived.Messages = append(arrived.Messages, r.read(e, r.resets, ended))
	}
	r.step(arrived)
	ended(scheduler.Unfinished)
}

// calmDown ends the faults. The newest build is deployed, and a rebuild that has not finished is run again.
func (w *world) calmDown() {
	w.note(nil, "the faults end", nil)
	w.calm, w.db.Paused = true, false
	w.dbBackAt, w.providerBack = w.now, w.now
	w.rateWasted = max(w.rateFreeAt.Sub(w.now), 0)
	good := build{hasNewType: true}
	for _, r := range w.replicas {
		if r.build != good || r.frozenUntil.After(w.now) {
			w.replace(r, good, 0)
		}
	}
	if w.rebuilder != nil {
		w.rebuild(good)
	}
}
