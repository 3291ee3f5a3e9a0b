package scheduler

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

const (
	// The pause after a first outage, and the longest. The end of an outage is noticed within that.
	firstPause, longestPause = 100 * time.Millisecond, 3 * time.Second

	// moment is the longest pause that a message spends in the process, where it takes up room in the window.
	moment = time.Second

	// longestRest bounds the pauses that grow for as long as a trouble lasts.
	longestRest = 5 * time.Minute

	year = 365 * 24 * time.Hour
)

// ErrGiveUpFailed begins the cause of a message that would have been given up.
var ErrGiveUpFailed = errors.New("OnGiveUp failed")

// fail decides what a failure means for the first message of a queue: it is parked, is given up, or runs again when it is due.
func (s *Scheduler) fail(m *Message, r Result) {
	ofHook := m.GiveUp != nil
	if ofHook && r.Failure != Unsettled {
		r.Cause = fmt.Errorf("%w: %w. It was called for this: %s", ErrGiveUpFailed, r.Cause, m.GiveUp.Error())
	}
	m.last, m.alone, m.GiveUp = r, true, nil
	if r.Failure == OtherVersion && !m.Replayed {
		m.due = s.now.Add(100 * year) // A version that takes its type makes it due.
		return
	}
	if !ofHook && s.blameHandler(m, r) && r.Failure == Error {
		m.last.Failure = Outage
	}
	if m.FailingSince.IsZero() {
		m.FailingSince = s.now
	}
	timeLeft := s.timeLeft(m)
	outOfTime := s.MaxAge > 0 && timeLeft <= 0

	var isLast bool
	if m.last.Failure == Outage || m.last.Failure == Postponed || m.last.Failure == OtherVersion {
		m.outages++
		m.last.Outcome = Waited
		// One that is out of time, and could not even be stored, has met the database's own outage.
		isLast = outOfTime && (m.queue.turn != nil || s.OutagesInProcess)
		if m.MayGiveUp {
			waitIsTooLong := s.MaxAge > 0 && r.Failure == Postponed && r.Delay > timeLeft
			isLast = (isLast || waitIsTooLong) && r.Failure != Error && !ofHook
		}
	} else {
		m.Attempts++
		m.last.Outcome = Retried
		isLast = outOfTime || r.Failure != Error || m.Attempts >= s.MaxAttempts || ofHook
	}
	if (isLast || m.Overdue) && !ofHook && s.mayGiveUp(m, r) {
		if m.GiveUp = r.Cause; r.Failure == Error {
			s.streaks[m.Handler].givenUp++
		}
		return
	}
	if m.toPark = isLast || m.Replayed; m.toPark {
		return
	}
	delay := s.delay(m, r)
	if timeLeft > 0 && r.Failure != Postponed {
		delay = min(delay, timeLeft)
	}
	m.due = s.now.Add(delay)
	s.commands = append(s.commands, Notice{m, m.last})
	if m.last.Outcome == Waited {
		s.stall(m, r.Cause)
	}
}

// timeLeft is what remains of MaxAge. For a message that may be given up, that is a deadline, which also runs while the
// message waits behind others. Else the hundredth of a key would be given up only after a hundred deadlines.
func (s *Scheduler) timeLeft(m *Message) time.Duration {
	since := m.FailingSince
	if m.MayGiveUp && !m.StoredAt.IsZero() && m.StoredAt.Before(since) {
		since = m.StoredAt
	}
	return s.MaxAge - s.now.Sub(since)
}

// mayGiveUp is asked after a message's last try. Giving up cannot be undone, so it needs the word of the owner's code,
// or a failure that is not suspected of being the build's. An operator's replay is one try, and tells nothing of the build.
func (s *Scheduler) mayGiveUp(m *Message, r Result) bool {
	hadAllTries := m.MayGiveUp && (!m.Replayed || m.Overdue)
	switch r.Failure {
	case Permanent:
		return m.MayGiveUp && r.ByOwner
	case Error:
		return hadAllTries && !s.isFailing(s.streaks[m.Handler])
	case Outage, Postponed:
		return hadAllTries
	default:
		return false
	}
}

func (s *Scheduler) delay(m *Message, r Result) time.Duration {
	var retry time.Duration
	if r.Failure == Error {
		retry = s.doubling(s.FirstRetry, s.LongestRetry, m.Attempts)
	}
	switch h := s.streaks[m.Handler]; {
	case m.last.Failure == Postponed:
		return min(max(r.Delay, firstPause), year)
	case m.last.Failure == Error:
		return retry
	case m.queue.turn != nil, h.keepsDeadlines && s.isFailing(h): // The longer an outage has lasted, the less often a stored key asks.
		return max(retry, s.doubling(max(s.now.Sub(m.FailingSince)/10, longestPause), longestRest, 1))
	}
	return max(retry, s.doubling(firstPause, longestPause, m.outages))
}

// doubling is twice as long after each further failure. Up to a tenth more spreads out those that failed together.
func (s *Scheduler) doubling(first, longest time.Duration, failures int) time.Duration {
	d := first
	for n := 1; n < failures && d < longest; n++ {
		d *= 2
	}
	d = min(d, longest)
	return d + time.Duration(s.random.Int64N(int64(d/10+1)))
}

// waitsLong reports whether a message that has failed should wait in the store.
func (s *Scheduler) waitsLong(m *Message) bool {
	if m.last.Failure == Outage && s.OutagesInProcess {
		return false
	}
	return m.due.Sub(s.now) > moment || s.now.Sub(m.FailingSince) > 2*moment
}

// mayYetApply reports whether a parked message keeps its place in its key's order.
func (s *Scheduler) mayYetApply(f Failure) bool {
	return f != Unhandled && (f != Permanent || s.HoldKey)
}

// holdsKey reports whether the later messages of its queue would wait for a parked one.
func (s *Scheduler) holdsKey(m *Message) bool {
	return m.Ordering == ByKey && !s.SkipParked && s.mayYetApply(m.last.Failure)
}

// The breaker tells a handler's own trouble from a message's. Without it a bad build would park
// the whole topic, and a provider's outage would move the topic into the database.
//
// A handler is failing once FailureThreshold messages in a row have failed in it, and until one succeeds.
// Its failures then spend no attempts. Its messages are also held back, and so stay on the broker, but for a few probes.
// A new message that succeeds, in any handler, shows that there is healthy traffic to make way for. It earns the credit
// to try or store some more of the failing ones at full speed. So one tenant or type holds up no other.
//
// In an outage, messages with a deadline are not held back. Each is tried once and stored, so that its time begins to run.
const (
	probeInterval    = 250 * time.Millisecond
	creditForSuccess = 200 // To try a message costs one, and so does to store it.
	mostCredit       = 20 * creditForSuccess
)

type breaker struct {
	streaks []streak // by handler
	credit  int

	untried, tried []*queue
	probes         int
	probeAt        time.Time
}

// streak is a handler's failures since its last success.
type streak struct {
	messages       int
	givenUp        int // for errors. Those that began to fail under another replica are not among the messages.
	problem        error
	keepsDeadlines bool // Its messages have one, and its last failure was an outage.

	parked    int // while it was failing
	restUntil time.Time
}

func (s *Scheduler) isFailing(h streak) bool { return max(h.messages, h.givenUp) >= s.FailureThreshold }

func (s *Scheduler) isThrottled(h streak) bool { return s.isFailing(h) && !h.keepsDeadlines }

// holdsBack is false of a stored message. It takes up no room on the broker, and has a backoff of its own.
func (s *Scheduler) holdsBack(m *Message) bool {
	return s.credit == 0 && s.isThrottled(s.streaks[m.Handler]) && m.queue.turn == nil && m.GiveUp == nil
}

func (s *Scheduler) handlersHeld() (n int) {
	for _, h := range s.streaks {
		if s.credit == 0 && s.isThrottled(h) {
			n++
		}
	}
	return n
}

// blameHandler counts a failure, and reports whether it is the handler's trouble rather than the message's.
func (s *Scheduler) blameHandler(m *Message, r Result) bool {
	// A plain handler that asks for time may be waiting for a message behind this one.
	if r.Failure != Error && r.Failure != Outage && (r.Failure != Postponed || !m.Calls) {
		return false
	}
	h := &s.streaks[m.Handler]
	h.keepsDeadlines = m.MayGiveUp && s.MaxAge > 0 && r.Failure != Error
	// A message counts once, or a few bad ones would make a healthy handler seem to fail again and again.
	if m.Attempts == 0 && (r.Failure == Error || m.FailingSince.IsZero()) {
		h.messages++
		if r.Failure != Error && m.Ordering == ByPartition && !s.OutagesInProcess { // No other message can get past it to fail too.
			h.messages = max(h.messages, s.FailureThreshold)
		}
	}
	if m.FailingSince.IsZero() {
		s.spendCredit(m, 1)
	}
	if !s.isFailing(*h) {
		return false
	}
	h.problem = fmt.Errorf("failing for key after key, so it only probes: %w", r.Cause)

	// A run of bad messages in one queue looks just like a bad build, and no other message can get past to show the
	// difference. So where parking lets a queue go on, attempts are still spent, with a growing rest after each parking.
	blocksQueue := m.Ordering != Unordered && !s.holdsKey(m)
	return !blocksQueue || s.now.Before(h.restUntil)
}

func (s *Scheduler) restAfterParking(m *Message) {
	if h := &s.streaks[m.Handler]; s.isFailing(*h) && m.last.Failure == Error {
		h.parked++
		h.restUntil = s.now.Add(s.doubling(moment, longestRest, h.parked))
	}
}

func (s *Scheduler) spendCredit(m *Message, messages int) {
	if s.isThrottled(s.streaks[m.Handler]) {
		s.credit = max(s.credit-messages, 0)
	}
}

func (s *Scheduler) succeed(m *Message, outcome Outcome) {
	switch {
	case outcome != Applied: // No handler has run, so as a probe it has shown nothing.
		s.probeAt = s.now
		return
	case m.FailingSince.IsZero() && s.stalled > 0 && slices.ContainsFunc(s.streaks, s.isFailing):
		s.credit = min(s.credit+creditForSuccess, mostCredit)
	default: // What is left of it must not let a later outage move the topic.
		s.credit = max(s.credit-1, 0)
	}
	s.streaks[0], s.streaks[m.Handler] = streak{}, streak{}
}

func (s *Scheduler) hold(q *queue) {
	m := q.messages[0]
	s.stall(m, s.streaks[m.Handler].problem)
	if m.last.Failure == 0 && !q.keyWaits {
		s.untried = append(s.untried, q)
	} else {
		s.tried = append(s.tried, q)
	}
}

func (s *Scheduler) nextProbe() time.Time {
	if len(s.untried)+len(s.tried) == 0 {
		return time.Time{}
	}
	return s.probeAt
}

// probe lets one queue past the breaker. Three times in four that is one with a new message, if there is any: the latest or
// any other, since a tenant's keys tend to come together. Otherwise it is one that has failed. If no new message
// is left, the fourth stores a message instead. A window full of failing keys would else hide the healthy ones for ever.
func (s *Scheduler) probe() {
	if len(s.untried)+len(s.tried) == 0 || s.now.Before(s.probeAt) {
		return
	}
	s.probeAt = s.now.Add(probeInterval)
	s.probes++
	fourth := s.probes%4 == 0
	storable := slices.IndexFunc(s.tried, func(q *queue) bool { return q.keyWaits || s.waitsLong(q.messages[0]) })
	due := slices.IndexFunc(s.tried, func(q *queue) bool { return !q.keyWaits && !s.now.Before(q.messages[0].due) })

	switch {
	case fourth && len(s.untried) == 0 && storable >= 0:
		s.makeRoom(takeAt(&s.tried, storable))
	case (fourth || len(s.untried) == 0) && due >= 0:
		s.letThrough(takeAt(&s.tried, due))
	case len(s.untried) > 0 && s.probes%2 == 1:
		s.letThrough(takeAt(&s.untried, len(s.untried)-1))
	case len(s.untried) > 0:
		s.letThrough(takeAt(&s.untried, s.random.IntN(len(s.untried))))
	}
}

// makeRoom stores a queue's first message. If that is only because its key waited, it asks again first. Another replica
// may have got through what was stored, and this one would never run a message to learn that the trouble is over.
func (s *Scheduler) makeRoom(q *queue) {
	if !q.keyWaits {
		s.store(q)
		return
	}
	q.keyWaits = false
	s.letThrough(q)
}

func (s *Scheduler) letThrough(q *queue) {
	q.probing = true
	s.advance(q)
}

func takeAt(list *[]*queue, i int) *queue {
	q := (*list)[i]
	*list = slices.Delete(*list, i, i+1)
	return q
}
