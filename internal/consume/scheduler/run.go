package scheduler

import (
	"context"
	"slices"
	"time"
)

// Run is one transaction's messages, with each key's together and in order. Fill in the rest, and give it back.
type Run struct {
	roundTrip
	Messages []*Message

	// Results has a failure only for a message that has failed by itself.
	Results []Result

	// RolledBack says that the messages shared a transaction, which failed.
	RolledBack bool

	// Opening is how long that transaction took to reach its handlers, and InTurn how long plain ones took, one after another.
	Opening, InTurn time.Duration
}

const (
	// Two transactions may always run, so that one is prepared while the other commits.
	alwaysRunning = 2

	// linger is how long a further one waits for more members, unless it is full.
	linger = 2 * time.Millisecond

	// slowBatch is too long for plain handlers to hold their locks. With a distant database, smaller batches are faster too.
	slowBatch = 250 * time.Millisecond

	// lateness is how far calls may catch up with their rate after a tick that came late.
	lateness = 5 * time.Millisecond
)

type batching struct {
	running    int
	size       int           // of the next shared transaction, at most
	opening    time.Duration // of the last one that has ended
	sharedAt   time.Time     // when the last one started
	readySince time.Time     // of the first queue that is ready
	startAt    time.Time     // when a run that is put off may start

	// These are the consumer's turn at its rate.
	booking            bool
	calls              int
	nextCall, turnEnds time.Time
}

func (s *Scheduler) makeReady(q *queue) {
	if m := q.messages[0]; m.last.Failure == 0 {
		s.unstall(m)
	}
	if len(s.ready) == 0 {
		s.readySince = s.now
	}
	s.ready = append(s.ready, q)
}

// startRuns is the one rule for how much runs at once: up to Concurrency transactions, within the rate if there is one.
func (s *Scheduler) startRuns() {
	s.startAt = time.Time{}
	for s.running < s.Concurrency && len(s.ready) > 0 {
		room := s.withinRate(s.size)
		if room == 0 {
			return
		}
		members, shared := s.gather(room)
		if wait := s.nextShared(len(members) == room); shared && s.running >= alwaysRunning && s.now.Before(wait) {
			s.startAt = wait
			return
		}
		for _, m := range members {
			m.queue.probing = false
			m.running = true
		}
		if shared {
			s.sharedAt = s.now
			s.ready = slices.DeleteFunc(s.ready, func(q *queue) bool { return q.messages[0].running })
		} else {
			takeFirst(&s.ready)
		}
		s.spendCalls(len(members))
		s.running++
		s.begin(&Run{Messages: members, Results: make([]Result, len(members))})
	}
}

// nextShared returns when a further shared transaction may start. They open one at a time, since opening is the database's work.
// If that is the limit, more of them would only slow each other's handlers, and so be made smaller, which is more work still.
func (s *Scheduler) nextShared(full bool) time.Time {
	opened, lingered := s.sharedAt.Add(s.opening), s.readySince.Add(linger)
	if full || opened.After(lingered) {
		return opened
	}
	return lingered
}

// gather chooses the next transaction's members. It takes all that it can of a key, so other keys are left for other transactions.
func (s *Scheduler) gather(room int) (members []*Message, shared bool) {
	mayShare := func(m *Message) bool { return m.Shares && !m.alone && !s.holdsBack(m) }
	if first := s.ready[0].messages[0]; !mayShare(first) {
		return []*Message{first}, false
	}
	for _, q := range s.ready {
		if q.source != s.ready[0].source { // Another may have the same keys.
			continue
		}
		for i, m := range q.messages[:q.cleared] {
			if len(members) == room {
				return members, true
			}
			if !mayShare(m) || i > 0 && !m.Follows {
				break
			}
			members = append(members, m)
		}
	}
	return members, true
}

// A shared transaction that fails is rolled back whole, and says nothing about any member. The first of each key then runs alone.
// Batches also shrink quickly, and grow again slowly: with one bad message in a hundred, a full one would nearly always be wasted.
func (r *Run) takeIn(s *Scheduler) {
	s.running--
	if r.Opening > 0 {
		s.opening = min(r.Opening, slowBatch)
	}
	if r.RolledBack || r.InTurn > slowBatch {
		s.size = min(max(len(r.Messages)/2, 2), s.size)
	} else if len(r.Messages) > 1 {
		s.size = min(s.size+1+s.size/16, s.BatchSize)
	}

	var queues []*queue
	for i, m := range r.Messages {
		q, result := m.queue, r.Results[i]
		m.running = false
		if i == 0 || q != r.Messages[i-1].queue {
			queues = append(queues, q)
		}
		switch {
		case m != q.messages[0]: // The one before it is not finished.
		case result.Failure != 0:
			s.fail(m, result)
		case result.Outcome == Unfinished:
			m.alone = m.alone || r.RolledBack
		default:
			s.succeed(m, result.Outcome)
			s.end(q, result)
		}
		if m.Handler == 0 || slices.Contains([]Outcome{Duplicate, GivenUp, Skipped}, result.Outcome) { // It has made no call.
			s.spendCalls(-1)
		}
	}
	s.advance(queues...)
}

// withinRate returns how many of the wanted messages may start now. It books a turn at the rate if the last one is over.
func (s *Scheduler) withinRate(wanted int) int {
	if s.CallInterval == 0 {
		return wanted
	}
	if earliest := s.now.Add(-lateness); s.nextCall.Before(earliest) {
		s.nextCall = earliest
	}
	switch {
	case s.booking:
	case s.calls <= 0 || s.now.After(s.turnEnds):
		b := &booking{}
		for _, q := range s.ready {
			b.wanted += len(q.messages)
		}
		s.booking = true
		s.begin(b)
	case s.now.Before(s.nextCall):
		s.startAt = s.nextCall
	default:
		return min(wanted, s.calls, 1+int(s.now.Sub(s.nextCall)/s.CallInterval))
	}
	return 0
}

func (s *Scheduler) spendCalls(n int) {
	s.calls -= n
	s.nextCall = s.nextCall.Add(time.Duration(n) * s.CallInterval)
}

type booking struct {
	roundTrip
	wanted, calls int
	wait          time.Duration
}

func (b *booking) Ask(ctx context.Context, store Store) {
	b.wait, b.calls, b.err = store.Book(ctx, b.wanted)
}

func (b *booking) takeIn(s *Scheduler) {
	s.booking = false
	if b.err != nil {
		s.backOff(b.err, take(&s.ready))
		return
	}
	s.calls, s.nextCall = b.calls, s.now.Add(b.wait)
	s.turnEnds = s.nextCall.Add(time.Duration(b.calls)*s.CallInterval + lateness)
}

func take(list *[]*queue) []*queue {
	all := *list
	*list = nil
	return all
}
