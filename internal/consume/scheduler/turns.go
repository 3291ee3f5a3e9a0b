package scheduler

import (
	"context"
	"slices"
	"time"
)

// A stored key that is due is claimed, and its first messages are loaded into a queue like any other. When
// that is empty, or a message must wait again, the turn is finished. The rows of the messages that are done are
// deleted only then. If the replica dies before that, the messages run again and are duplicates.
type waking struct {
	stored   Source
	turns    []*turn
	keysDue  bool
	claiming bool
	renewAt  time.Time
}

type turn struct {
	Turn
	done   []int64
	failed int64
	wait   Wait
}

func (s *Scheduler) tendTurns() {
	if s.keysDue && !s.claiming && !s.Halted() && len(s.turns) < s.Turns {
		s.keysDue, s.claiming = false, true
		s.begin(&claiming{limit: s.Turns - len(s.turns)})
	}
	if len(s.turns) > 0 && !s.now.Before(s.renewAt) {
		s.renewAt = s.now.Add(Lease / 3)
		for _, t := range s.turns {
			s.begin(&renewing{turn: t.Turn})
		}
	}
}

func (s *Scheduler) nextRenewal() time.Time {
	if len(s.turns) == 0 {
		return time.Time{}
	}
	return s.renewAt
}

// If one of these queries fails, the next poll or the end of the lease brings the key back.
type (
	claiming struct {
		roundTrip
		limit int
		turns []Turn
	}
	loading struct {
		roundTrip
		turn     *turn
		messages []*Message
	}
	renewing struct {
		roundTrip
		turn Turn
	}
	finishing struct {
		roundTrip
		turn *turn
	}
)

func (c *claiming) Ask(ctx context.Context, store Store) { c.turns, c.err = store.Claim(ctx, c.limit) }

func (c *claiming) takeIn(s *Scheduler) {
	s.claiming = false
	if c.err != nil {
		return
	}
	if len(s.turns) == 0 {
		s.renewAt = s.now.Add(Lease / 3)
	}
	for _, claimed := range c.turns {
		// Its own lease may have run out. Two queues of one key could meet in a transaction, so the new lease is left to end.
		if slices.ContainsFunc(s.turns, func(t *turn) bool { return t.Key == claimed.Key }) {
			continue
		}
		t := &turn{Turn: claimed}
		s.turns = append(s.turns, t)
		s.begin(&loading{turn: t})
	}
}

func (l *loading) Ask(ctx context.Context, store Store) {
	l.messages, l.err = store.Load(ctx, l.turn.Turn)
}

func (l *loading) takeIn(s *Scheduler) {
	if l.err != nil {
		l.messages, l.turn.wait = nil, waitAfter(l.err)
	}
	q := &queue{queueID: queueID{&s.stored, l.turn.Key}, turn: l.turn, messages: l.messages, cleared: len(l.messages)}
	for _, m := range q.messages {
		m.queue, m.alone = q, !m.FailingSince.IsZero()
	}
	s.advance(q)
}

// waitAfter is how a key waits whose turn has met an error of the store.
func waitAfter(err error) Wait { return Wait{Delay: moment, Cause: err.Error(), Outage: true} }

func (r *renewing) Ask(ctx context.Context, store Store) { r.err = store.Renew(ctx, r.turn) }

func (*renewing) takeIn(*Scheduler) {}

func (s *Scheduler) finish(t *turn) { s.begin(&finishing{turn: t}) }

func (f *finishing) Ask(ctx context.Context, store Store) {
	f.err = store.Finish(ctx, f.turn.Turn, f.turn.done, f.turn.failed, f.turn.wait)
}

// The key may have more, and there is room for another.
func (f *finishing) takeIn(s *Scheduler) {
	s.turns = slices.DeleteFunc(s.turns, func(t *turn) bool { return t == f.turn })
	s.keysDue = true
}
