package scheduler

import (
	"context"
	"errors"
	"slices"
	"time"
)

// Store is all that the scheduler asks of the database, for one consumer. A call that fails may have taken effect.
type Store interface {
	// Look tells which of the keys wait, and which of the messages have no dead letter and no discard.
	Look(ctx context.Context, keys []string, msgs []*Message) (View, error)

	// Save puts messages behind those of a key, as many as there is room for. If the key
	// had none, it waits as w says. A copy of a message that waits or is parked adds nothing.
	Save(ctx context.Context, key string, w Wait, msgs []*Message) (saved int, err error)

	// Park writes a message's dead letter, in place of its stored row if it has one. It writes none for one that is discarded.
	Park(ctx context.Context, m *Message, l Letter) (discarded bool, err error)

	// Claim takes a turn at up to limit keys that are due. A turn ends by itself after [Lease], unless it is renewed.
	Claim(ctx context.Context, limit int) ([]Turn, error)
	Renew(ctx context.Context, t Turn) error

	// Load returns the first of a key's messages. It returns none if the turn has been taken over, or a letter
	// holds the key. Either may have happened since the claim, and the next message must not overtake that letter.
	Load(ctx context.Context, t Turn) ([]*Message, error)

	// Finish ends a turn. It deletes the rows that are done, and the key with its last. The key then waits as w says, for the row failed.
	Finish(ctx context.Context, t Turn, done []int64, failed int64, w Wait) error

	// Book takes the consumer's next turn at its rate, and returns how long it is until then, and for how many calls.
	Book(ctx context.Context, wanted int) (wait time.Duration, calls int, err error)
}

// Query is a command for the store. Call Ask, on any goroutine, and then give the query back as an event.
type Query interface {
	Command
	Event
	Ask(context.Context, Store)
}

// View is the answer to [Store.Look].
type View struct {
	Paused   bool
	Waiting  map[string]bool // has the keys that wait, with true for those that are due or running
	NoLetter []bool          // for each message; it may be false where the store has not looked
}

// Wait says how long a key's first message waits, and why. It is zero for a message that only waits behind others.
type Wait struct {
	Delay      time.Duration
	Cause      string
	Outage     bool
	Attempts   int
	FailingFor time.Duration
	Needs      string // a type that only another version takes
}

// Letter is why a message is parked, and what that means for its key.
type Letter struct {
	Cause  error
	Blocks bool // No later letter of its key may be replayed before it.
	Holds  bool // The key's later messages wait until it is gone.
}

// Turn is one replica's turn at a stored key.
type Turn struct{ Key, Lease string }

const (
	// Lease is how long a replica that has died keeps a key from the others. It only saves work. Two replicas
	// that ran one key would both start from its first message, and the markers would let each message through once.
	Lease = 10 * time.Second

	// LookLife is how long a transaction may rely on [Message.NoLetterAsOf]. After that it must ask again, since this
	// replica may have been frozen, and an operator may have discarded the copy that another replica parked meanwhile.
	LookLife = 5 * time.Second

	maxSaved = 500

	// catchUp is how long a message gives its key's stored ones to finish, if they are running.
	// A busy key would otherwise always have more stored, and never stop waiting.
	catchUp = 500 * time.Millisecond
)

// lookup is one query for all the queues that are unsure, however many of the consumer's other keys wait or are parked.
type lookup struct {
	roundTrip
	at       time.Time
	queues   []*queue
	lengths  []int
	keys     []string
	messages []*Message
	view     View
}

func (s *Scheduler) look() {
	if s.looking || len(s.unsure) == 0 {
		return
	}
	l := &lookup{at: s.now, queues: take(&s.unsure)}
	for _, q := range l.queues {
		l.lengths = append(l.lengths, len(q.messages))
		l.keys = append(l.keys, q.key)
		l.messages = append(l.messages, q.messages...)
	}
	for _, m := range l.messages {
		if m.Behind != "" {
			l.keys = append(l.keys, m.Behind)
		}
	}
	s.looking = true
	s.begin(l)
}

func (l *lookup) Ask(ctx context.Context, store Store) {
	l.view, l.err = store.Look(ctx, l.keys, l.messages)
}

var errBehindRoutingKey = errors.New("a message waits for earlier ones that are stored under its routing key; see the waiting command")

func (l *lookup) takeIn(s *Scheduler) {
	s.looking = false
	if l.err != nil {
		s.backOff(l.err, l.queues)
		return
	}
	s.paused, s.queryFailures = l.view.Paused, 0
	for i, none := range l.view.NoLetter {
		if l.messages[i].NoLetterAsOf = (time.Time{}); none {
			l.messages[i].NoLetterAsOf = l.at
		}
	}
	isBehind := func(m *Message) bool {
		_, waits := l.view.Waiting[m.Behind]
		return waits && m.Behind != m.Key
	}
	for i, q := range l.queues {
		running, waits := l.view.Waiting[q.key]
		switch m := q.messages[0]; {
		case isBehind(m):
			s.stall(m, errBehindRoutingKey)
			q.wakeAt = s.now.Add(moment)
		case running && s.now.Sub(m.arrived) < catchUp:
			q.wakeAt = s.now.Add(catchUp / 20)
		case waits:
			q.keyWaits = true
		default:
			if q.cleared = slices.IndexFunc(q.messages[:l.lengths[i]], isBehind); q.cleared < 0 {
				q.cleared = l.lengths[i]
			}
		}
	}
	s.advance(l.queues...)
}

// backOff pauses the queues whose query has failed.
func (s *Scheduler) backOff(err error, queues []*queue) {
	s.queryFailures++
	wakeAt := s.now.Add(s.doubling(firstPause, longestPause, s.queryFailures))
	for i, q := range queues {
		if i == 0 {
			s.commands = append(s.commands, Notice{q.messages[0], Result{Outcome: Waited, Cause: err}})
			s.stall(q.messages[0], err)
		}
		q.wakeAt = wakeAt
	}
	s.advance(queues...)
}

type saving struct {
	roundTrip
	queue    *queue
	wait     Wait
	messages []*Message
	saved    int
}

// store makes a queue's first message wait in the database. Those behind it would all follow,
// so it takes them along, unless the breaker is keeping the topic on the broker.
func (s *Scheduler) store(q *queue) {
	m := q.messages[0]
	var w Wait
	switch {
	case m.last.Failure == OtherVersion:
		w = Wait{Delay: m.due.Sub(s.now), Cause: m.last.Cause.Error(), Needs: m.last.Needs}
	case m.last.Failure != 0:
		w = Wait{
			Delay: max(m.due.Sub(s.now), 0), Cause: m.last.Cause.Error(), Outage: m.last.Failure == Outage,
			Attempts: m.Attempts, FailingFor: s.now.Sub(m.FailingSince),
		}
	}
	if q.turn != nil { // It is there already.
		if q.turn.wait = w; w.Needs == "" {
			q.turn.failed = m.Row
		}
		s.end(q, Result{Outcome: Stored})
		s.release(q)
		return
	}
	count := min(len(q.messages), maxSaved)
	if s.isThrottled(s.streaks[m.Handler]) {
		count = min(count, max(s.credit, 1))
	}
	s.spendCredit(m, count)
	s.begin(&saving{queue: q, wait: w, messages: slices.Clone(q.messages[:count])})
}

func (c *saving) Ask(ctx context.Context, store Store) {
	c.saved, c.err = store.Save(ctx, c.queue.key, c.wait, c.messages)
}

// Whether or not it has worked, the store is asked about the key again.
func (c *saving) takeIn(s *Scheduler) {
	q := c.queue
	q.cleared, q.keyWaits, q.probing = 0, false, false
	if c.err != nil {
		s.stall(q.messages[0], c.err)
		q.wakeAt = s.now.Add(moment)
	} else {
		for range c.saved {
			s.end(q, Result{Outcome: Stored})
		}
	}
	s.advance(q)
}

type parking struct {
	roundTrip
	message   *Message
	letter    Letter
	discarded bool
}

func (s *Scheduler) park(q *queue) {
	m := q.messages[0]
	if m.Replayed && m.last.Outcome == Waited { // Its dead letter keeps the first cause.
		s.end(q, Result{Outcome: Parked, Cause: m.last.Cause})
		s.advance(q)
		return
	}
	letter := Letter{Cause: m.last.Cause, Blocks: s.mayYetApply(m.last.Failure), Holds: s.holdsKey(m) && !m.Replayed}
	s.begin(&parking{message: m, letter: letter})
}

func (p *parking) Ask(ctx context.Context, store Store) {
	p.discarded, p.err = store.Park(ctx, p.message, p.letter)
}

func (p *parking) takeIn(s *Scheduler) {
	m, q := p.message, p.message.queue
	switch {
	case p.err != nil && q.turn != nil: // Its row is safe, and a rebuild may have made this turn one that can never park.
		q.turn.wait = waitAfter(p.err)
		s.release(q)
		return
	case p.err != nil:
		s.backOff(p.err, []*queue{q})
		return
	case p.discarded:
		s.end(q, Result{Outcome: Discarded})
	default:
		s.restAfterParking(m)
		s.end(q, Result{Outcome: Parked, Cause: p.letter.Cause, Took: m.last.Took})
	}
	if q.turn == nil {
		q.cleared = 0 // The next one may be held, or be a copy of this one.
	} else if p.letter.Holds {
		s.release(q)
		return
	}
	s.advance(q)
}
