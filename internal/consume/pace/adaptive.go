package pace

import (
	"context"
	"math"
	"sync"
	"time"
)

const (
	slowest = 2 // calls a second

	// Fewer refusals than this show nothing about their cause.
	enoughRefusals = 10

	// The share that is refused at any speed varies by this factor from one second to the next.
	margin = 1.4

	// A refused message goes to the back of the line, so a provider may need this long to relent.
	patience = 2 * time.Minute
)

// adaptive finds a provider's limit. After a second with refusals it slows down to a little
// less than what was accepted. After one without it speeds up, by a step that doubles each time.
//
// If slowing down does not help, the refusals are about some messages, such as one tenant's.
// It then takes its speed back, and heeds only refusals beyond that share.
// Replicas that take up what this one leaves can look the same, until the provider relents.
type adaptive struct {
	line

	mu        sync.Mutex
	perSecond float64
	step      float64
	usual     float64 // the share that is refused at any speed
	now       *second
	slowedBy  *second // the second that has first slowed the calls down, until the cause is known
	evidence  counts  // what has happened since then, or since the last look at it
}

type counts struct {
	calls, refused float64
	relented       float64 // These are counted when they end, since a call may last longer than a second.
}

func (c *counts) add(more counts) {
	c.calls += more.calls
	c.refused += more.refused
	c.relented += more.relented
}

func (c *counts) share() float64 { return c.refused / c.calls }

func (c *counts) accepted() float64 { return c.calls - c.refused }

func (c *counts) safeSpeed() float64 { return max(0.9*c.accepted(), slowest) }

// provesALimit is true if the provider has taken many messages that it had refused, which it never does with a tenant's.
func (c *counts) provesALimit() bool { return c.relented > min(c.refused, c.accepted())/5 }

// second counts the calls that began in it.
type second struct {
	counts
	began     time.Time
	perSecond float64
}

// Adaptive returns a pacer that has no limit until a call is refused.
func Adaptive() Pacer { return &adaptive{line: newLine(), perSecond: math.Inf(1)} }

func (a *adaptive) Await(ctx context.Context, wanted func() error) (tell func(Answer), err error) {
	err = a.pass(ctx, wanted, func() (interval time.Duration, _ error) {
		interval, tell = a.count(time.Now())
		return interval, nil
	})
	return tell, err
}

func (a *adaptive) count(now time.Time) (interval time.Duration, tell func(Answer)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch s := a.now; {
	case s == nil:
	case now.Sub(s.began) >= time.Second:
		a.adjust(s)
		a.now = nil
	case math.IsInf(a.perSecond, 1) && s.refused >= s.calls*a.usual*margin+2*enoughRefusals:
		// With no limit yet, the rest of this second could draw thousands more.
		a.perSecond = s.safeSpeed()
	}
	if a.now == nil {
		a.now = &second{began: now, perSecond: a.perSecond}
	}
	s := a.now
	s.calls++
	return time.Duration(float64(time.Second) / a.perSecond), func(answer Answer) {
		a.mu.Lock()
		defer a.mu.Unlock()
		switch answer {
		case Refused:
			s.refused++
		case Relented:
			a.now.relented++
		}
	}
}

// adjust sets the speed after a second.
func (a *adaptive) adjust(s *second) {
	a.evidence.add(s.counts)
	if a.evidence.refused >= enoughRefusals {
		switch {
		case a.evidence.provesALimit():
			a.usual = 0
			a.watch(nil)
		case a.slowedBy == nil:
			a.watch(nil)
		case a.slowedInVain(s):
			a.perSecond, a.usual = a.slowedBy.perSecond, a.evidence.share()
			a.watch(nil)
			return
		}
	}
	if s.share() > a.usual*margin {
		a.slowDown(s)
	} else {
		a.speedUp(s)
	}
}

// watch begins to gather evidence anew.
func (a *adaptive) watch(slowedBy *second) { a.slowedBy, a.evidence = slowedBy, counts{} }

// slowedInVain is true if slowing down has not even halved the share that is refused, or if the provider never relents.
func (a *adaptive) slowedInVain(s *second) bool {
	return a.evidence.share() > a.slowedBy.share()/2 || s.began.Sub(a.slowedBy.began) > patience
}

func (a *adaptive) slowDown(s *second) {
	a.perSecond, a.step = s.safeSpeed(), 0.05
	if a.slowedBy == nil {
		a.watch(s)
	}
}

func (a *adaptive) speedUp(s *second) {
	a.perSecond *= 1 + a.step
	a.step = min(2*a.step, 1)
	if a.perSecond > 4*s.calls { // The calls come nowhere near it.
		a.perSecond, a.slowedBy = math.Inf(1), nil
	}
	if expected := s.calls * a.usual; s.refused == 0 && expected >= enoughRefusals/2 {
		a.usual = 0
	}
}
