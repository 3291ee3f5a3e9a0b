package engine

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"time"
)

// Retry is a schedule of attempts. The pause doubles from First up to Longest, and gets up to a tenth more at random.
type Retry struct {
	First   time.Duration // Default: 100 ms.
	Longest time.Duration // Default: 3 s, or 64 times First if that is set.

	// MaxAge parks a message that is still failing this long after its first failure,
	// whatever the error. The time that it spent behind others does not count. Default: none.
	MaxAge time.Duration
}

// pause returns the time between the nth failure and the next try.
func (r Retry) pause(failures int) time.Duration {
	pause := cmp.Or(r.First, 100*time.Millisecond)
	longest := cmp.Or(r.Longest, 64*r.First, 3*time.Second)
	for n := 1; n < failures && pause < longest; n++ {
		pause *= 2
	}
	return min(pause, longest)
}

// delay returns how long a message waits after this error.
func (p *Pipeline) delay(d *Delivery, err error) time.Duration {
	if asked, ok := errors.AsType[notBefore](err); ok {
		const shortest, longest = 100 * time.Millisecond, 365 * 24 * time.Hour
		return min(max(asked.delay, shortest), longest)
	}
	failingFor := time.Since(d.failingSince)
	var delay time.Duration
	switch {
	case classify(err) != outage:
		delay = p.options.Retry.pause(d.attempts)
	case d.woken != nil: // The longer an outage has lasted, the less often a stored key asks.
		delay = min(max(failingFor/10, 3*time.Second), 5*time.Minute)
	default:
		delay = Retry{}.pause(d.tries - d.attempts)
	}
	delay += rand.N(delay/10 + 1)
	if left := p.options.Retry.MaxAge - failingFor; left > 0 {
		return min(delay, left)
	}
	return delay
}
