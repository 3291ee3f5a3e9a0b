package pace

import (
	"context"
	"math"
	"sync"
	"time"
)

const (
	slowest = 2 // calls a second

	// With no limit yet, this many refusals slow the calls down before their second is over.
	enoughRefusals = 20
)

// adaptive finds a provider's limit. After a second with refusals it slows down to a little
// less than what was accepted. After one without it speeds up, by a step that doubles each time.
//
// If slowing down leaves the same share refused, the refusals are about some messages, such
// as one tenant's. It then takes its speed back, and heeds only refusals beyond that share.
// Replicas that take up what this one leaves look the same, until the provider relents.
type adaptive struct {
	line

	mu        sync.Mutex
	perSecond float64
	step      float64
	usual     float64 // the share that is refused at any speed
	now       *second
	slowedBy  *second // the second before this one, if it has slowed the calls down
}

// second counts the calls that began in it.
type second struct {
	began          time.Time
	perSecond      float64 // before any slowing down that has led to this second
	calls, refused float64
	relented       float64 // These are counted when they end, since a call may last longer than a second.
}

func (s *second) share() float64 { return s.refused / s.calls }

// provesALimit is true if many of the calls that were taken had been refused, which a tenant's never are.
func (s *second) provesALimit() bool { return s.relented > (s.calls-s.refused)/5 }

func (s *second) safeSpeed() float64 { return max(0.9*(s.calls-s.refused), slowest) }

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
	case math.IsInf(a.perSecond, 1) && a.usual == 0 && s.refused >= enoughRefusals:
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

// Shares that differ by less than this factor count as the same.
const alike = 1.4

// gainedNothingOver is true of a slower second in which as large a share was refused, or everything.
func (s *second) gainedNothingOver(faster *second) bool {
	return s.refused == s.calls || s.share() < faster.share()*alike && s.share() > faster.share()/alike
}

func (a *adaptive) adjust(s *second) {
	before := a.slowedBy
	a.slowedBy = nil
	if s.provesALimit() {
		before, a.usual = nil, 0
	}
	switch share := s.share(); {
	case before != nil && s.gainedNothingOver(before):
		a.perSecond, a.usual = before.perSecond, share
	case share > a.usual*alike:
		a.perSecond, a.step = s.safeSpeed(), 0.05
		a.slowedBy = s
		if before != nil {
			s.perSecond = before.perSecond
		}
	default:
		a.perSecond *= 1 + a.step
		a.step = min(2*a.step, 1)
		if a.perSecond > 4*s.calls { // The calls come nowhere near it.
			a.perSecond = math.Inf(1)
		}
		if share == 0 {
			a.usual = 0
		}
	}
}
