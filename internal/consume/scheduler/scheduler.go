// Package scheduler decides all that happens to a consumer's messages: which run next and together, and which
// wait, are parked or are acked. [Scheduler.Step] takes an event and returns commands. It does no I/O, reads
// no clock and starts no goroutine, so package simulator can run it under faults that a seed replays.
//
// Start reading at [Scheduler.advance]. It keeps three invariants.
//
// A key's messages stand in one queue, and only the first can fail, wait or be parked. Others may follow it into a
// shared transaction, but if that fails nothing is held against them. A queue has one command under way at a time.
// So nothing overtakes within the process.
//
// A message runs only after the store has said, since the message arrived, that its key does not wait there.
// Whoever had the key's earlier messages acked them only after storing them, and the broker sends no message
// without the unacked ones before it. So nothing overtakes what is stored, by this replica or by another.
//
// A message ends with an outcome, which acks it, only on the answer that its transaction, its stored row or its dead
// letter has committed. After any other answer the step is taken again. Markers and digests make that harmless.
package scheduler

import (
	"math/rand/v2"
	"slices"
	"time"
)

// Scheduler is one consumer on one replica. One goroutine may use it at a time.
type Scheduler struct {
	Options
	random   *rand.Rand
	now      time.Time
	commands []Command

	// A queue that is in none of these lists has a command under way.
	queues   map[queueID]*queue
	unsure   []*queue // The store must be asked about their keys.
	ready    []*queue
	sleeping []*queue // in the order in which they wake
	stopped  []*queue // by a pause or the drain
	breaker           // has those that wait for a probe
	batching
	waking

	paused, draining bool
	looking          bool
	queryFailures    int
	underWay         int // commands whose answer has yet to come
	stalled          int // messages that make up the consumer's problem
}

type queueID struct {
	source *Source
	key    string
}

// queue is the messages of one key from one source, in their order.
type queue struct {
	queueID
	messages []*Message
	turn     *turn // is set if they come from the store

	cleared  int  // So many of the first may run, as far as the store is concerned.
	keyWaits bool // They must be stored behind those of their key that are there.
	probing  bool // The breaker has chosen it.
	wakeAt   time.Time
}

// New returns a scheduler with no messages. The seed spreads its pauses and chooses its probes.
func New(o Options, seed uint64) *Scheduler {
	return &Scheduler{
		Options:  o,
		random:   rand.New(rand.NewPCG(seed, 0)),
		queues:   map[queueID]*queue{},
		breaker:  breaker{streaks: make([]streak, o.Handlers+1)},
		batching: batching{size: min(o.FirstBatch, o.BatchSize)},
	}
}

// Step takes in an event, and returns what must be done. The slice is valid until the next step.
func (s *Scheduler) Step(now time.Time, event Event) []Command {
	clear(s.commands)
	s.now, s.commands = now, s.commands[:0]
	wasHalted, wereHeld := s.Halted(), s.handlersHeld()

	switch e := event.(type) {
	case Arrived:
		s.arrived(e)
	case Revoked:
		e.Source.revoked = true
		s.reconsider()
	case Polled:
		s.paused, s.keysDue = e.Paused, e.KeysDue
	case Drain:
		s.draining = true
	case answer:
		s.underWay--
		e.takeIn(s)
	}

	if s.Halted() != wasHalted || s.handlersHeld() != wereHeld {
		s.reconsider()
	}
	s.wakeSleepers()
	s.probe()
	s.look()
	s.startRuns()
	s.tendTurns()
	return s.commands
}

// NextTick returns when the scheduler needs a [Tick], if no other event has come by then. It is zero if it needs none.
func (s *Scheduler) NextTick() (next time.Time) {
	times := [4]time.Time{s.nextProbe(), s.startAt, s.nextRenewal()}
	if len(s.sleeping) > 0 {
		times[3] = s.sleeping[0].wakeAt
	}
	for _, t := range times {
		if !t.IsZero() && (next.IsZero() || t.Before(next)) {
			next = t
		}
	}
	return next
}

// Idle reports whether no command is under way and no stored key is in hand.
func (s *Scheduler) Idle() bool { return s.underWay == 0 && len(s.turns) == 0 }

// Halted reports whether the consumer is paused or draining.
func (s *Scheduler) Halted() bool { return s.paused || s.draining }

func (s *Scheduler) arrived(e Arrived) {
	var begun []*queue
	for _, m := range e.Messages {
		id := queueID{e.Source, m.Key}
		q := s.queues[id]
		if q == nil {
			q = &queue{queueID: id}
			s.queues[id] = q
			begun = append(begun, q)
		}
		m.queue, m.arrived = q, s.now
		q.messages = append(q.messages, m)
		if m.Replayed { // The operator's command has checked its place in the order.
			q.cleared++
		}
	}
	s.advance(begun...)
}

// advance decides what happens next to the first message of each queue. The first case that fits decides.
func (s *Scheduler) advance(queues ...*queue) {
	for _, q := range queues {
		for q.cleared > 0 && q.messages[0].Ignored && !s.Halted() {
			s.end(q, Result{Outcome: Ignored})
		}
		if len(q.messages) == 0 || q.source.revoked || q.turn != nil && s.Halted() {
			s.release(q)
			continue
		}
		switch m := q.messages[0]; {
		case s.now.Before(q.wakeAt):
			s.sleep(q, q.wakeAt)
		case m.toPark:
			s.park(q)
		case s.Halted():
			s.stopped = append(s.stopped, q)
		case q.cleared == 0 && !q.keyWaits:
			s.unsure = append(s.unsure, q)
		case s.holdsBack(m) && !q.probing:
			s.hold(q)
		case q.keyWaits, s.now.Before(m.due) && s.waitsLong(m):
			s.store(q)
		case s.now.Before(m.due):
			s.sleep(q, m.due)
		default:
			s.makeReady(q)
		}
	}
}

// reconsider advances every queue that is waiting for something, after a change that may concern any of them.
func (s *Scheduler) reconsider() {
	// One tenant's keys tend to come together, and would use up the breaker's credit before a healthy one had its turn.
	s.random.Shuffle(len(s.untried), func(i, j int) { s.untried[i], s.untried[j] = s.untried[j], s.untried[i] })
	all := slices.Concat(s.ready, s.untried, s.tried, s.stopped, s.unsure, s.sleeping)
	s.ready, s.tried, s.untried, s.stopped, s.unsure, s.sleeping = nil, nil, nil, nil, nil, nil
	s.advance(all...)
}

func (s *Scheduler) sleep(q *queue, until time.Time) {
	q.wakeAt = until
	i, _ := slices.BinarySearchFunc(s.sleeping, until.Add(1), func(other *queue, t time.Time) int { return other.wakeAt.Compare(t) })
	s.sleeping = slices.Insert(s.sleeping, i, q)
}

func (s *Scheduler) wakeSleepers() {
	for len(s.sleeping) > 0 && !s.now.Before(s.sleeping[0].wakeAt) {
		s.advance(takeFirst(&s.sleeping))
	}
}

// end takes the first message out of its queue. With an outcome, it is acked.
func (s *Scheduler) end(q *queue, r Result) {
	m := takeFirst(&q.messages)
	q.cleared = max(q.cleared-1, 0)
	if q.turn != nil && r.Outcome != Unfinished && r.Outcome != Stored {
		q.turn.done = append(q.turn.done, m.Row)
	}
	s.commands = append(s.commands, End{m, r})
	s.unstall(m)
}

// release lets go of a queue. What is left in it stays with its source, and will come again.
func (s *Scheduler) release(q *queue) {
	for len(q.messages) > 0 {
		s.end(q, Result{})
	}
	if q.turn != nil {
		s.finish(q.turn)
	} else {
		delete(s.queues, q.queueID)
	}
}

// stall makes cause the consumer's problem, until none of the messages that have had one is held up any more.
func (s *Scheduler) stall(m *Message, cause error) {
	if !m.stalled {
		m.stalled = true
		s.stalled++
	}
	s.commands = append(s.commands, Problem{cause})
}

func (s *Scheduler) unstall(m *Message) {
	if m.stalled {
		m.stalled = false
		if s.stalled--; s.stalled == 0 {
			s.commands = append(s.commands, Problem{})
		}
	}
}

// begin gives a command that will come back as an event.
func (s *Scheduler) begin(c Command) {
	s.underWay++
	s.commands = append(s.commands, c)
}

// takeFirst clears the place that it leaves, so that a list which is never empty keeps nothing alive.
func takeFirst[T any](list *[]*T) *T {
	first := (*list)[0]
	(*list)[0] = nil
	*list = (*list)[1:]
	return first
}
