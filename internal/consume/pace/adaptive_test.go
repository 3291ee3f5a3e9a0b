package pace

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// replica offers calls as fast as its pacer lets them go, up to 200 a second, on a clock of its own.
type replica struct {
	pacer  *adaptive
	now    time.Time
	window []message // One that is refused goes to the back.
	taken  int       // from the broker
}

type message struct {
	number  int
	refused bool
}

func newReplica(start time.Duration) *replica {
	r := &replica{pacer: Adaptive().(*adaptive), now: time.Unix(0, 0).Add(start)}
	for range 500 {
		r.take()
	}
	return r
}

func (r *replica) take() {
	r.window = append(r.window, message{number: r.taken})
	r.taken++
}

type provider func(now time.Time, number int) (refuses bool)

func (r *replica) call(refuses provider) (accepted bool) {
	m := r.window[0]
	r.window = r.window[1:]
	interval, tell := r.pacer.count(r.now)
	accepted = !refuses(r.now, m.number)
	r.now = r.now.Add(max(interval, 5*time.Millisecond))
	switch {
	case accepted && m.refused:
		tell(Relented)
	case !accepted:
		tell(Refused)
	}
	if accepted || m.refused { // A second refusal sends it to wait in the database.
		r.take()
	} else {
		r.window = append(r.window, message{number: m.number, refused: true})
	}
	return accepted
}

func simulate(duration time.Duration, refuses provider, replicas ...*replica) (accepted, refused int) {
	next := func() *replica {
		return slices.MinFunc(replicas, func(a, b *replica) int { return a.now.Compare(b.now) })
	}
	for end := next().now.Add(duration); next().now.Before(end); {
		if next().call(refuses) {
			accepted++
		} else {
			refused++
		}
	}
	return accepted, refused
}

func overFifty() provider {
	var taken []time.Time
	return func(now time.Time, _ int) bool {
		if n := len(taken); n >= 50 && now.Sub(taken[n-50]) < time.Second {
			return true
		}
		taken = append(taken, now)
		return false
	}
}

func overFiftyInEachSecondOfTheClock() provider {
	taken := map[int64]int{}
	return func(now time.Time, _ int) bool {
		taken[now.Unix()]++
		return taken[now.Unix()] > 50
	}
}

// oneTenant refuses a share of the messages, however often they are tried.
func oneTenant(share float64, seed uint64) provider {
	return func(_ time.Time, number int) bool {
		return rand.New(rand.NewPCG(seed, uint64(number))).Float64() < share
	}
}

func TestAConsumerSlowsDownToItsProvidersLimitAndSpeedsUpAgain(t *testing.T) {
	for name, limit := range map[string]provider{"any second": overFifty(), "the clock's": overFiftyInEachSecondOfTheClock()} {
		r := newReplica(0)
		accepted, refused := simulate(time.Minute, limit, r)
		assert.Greater(t, accepted, 45*60, name)
		assert.Less(t, refused, accepted/20, name)

		never := func(time.Time, int) bool { return false }
		simulate(10*time.Second, never, r)
		accepted, _ = simulate(time.Second, never, r)
		assert.Equal(t, 200, accepted, name)
	}
}

func TestATenantsRefusalsCostLittleEvenInTheFirstMinute(t *testing.T) {
	accepted, refused := simulate(time.Minute, func(_ time.Time, number int) bool { return number%3 == 0 }, newReplica(0))
	assert.Greater(t, accepted+refused, 190*60)
}

func assertFullSpeed(t *testing.T, r *replica, share float64, seed uint64) {
	t.Helper()
	accepted, refused := simulate(time.Minute, oneTenant(share, seed), r)
	assert.Greater(t, accepted+refused, 190*60, "share %v, seed %d", share, seed)
}

func TestRefusalsOfOneTenantDoNotSlowTheOthersDown(t *testing.T) {
	for _, share := range []float64{0.1, 0.3, 0.6, 0.9, 0.99} {
		for seed := range uint64(100) {
			r := newReplica(0)
			simulate(20*time.Second, oneTenant(share, seed), r)
			assertFullSpeed(t, r, share, seed)
		}
	}
}

func TestSpeedReturnsIfTheTenantsShareFallsMeanwhile(t *testing.T) {
	for seed := range uint64(20) {
		r := newReplica(0)
		simulate(2*time.Second, oneTenant(1, seed), r)
		simulate(4*patience, oneTenant(0.1, seed), r)
		assertFullSpeed(t, r, 0.1, seed)
	}
}

func TestALimitIsFoundAfterATenantsRefusals(t *testing.T) {
	for _, share := range []float64{0.6, 0.9, 1} {
		t.Run(fmt.Sprint(share), func(t *testing.T) {
			r, limit := newReplica(0), overFifty()
			simulate(20*time.Second, oneTenant(share, 1), r)
			simulate(20*time.Second, limit, r)
			accepted, refused := simulate(time.Minute, limit, r)
			assert.Greater(t, accepted, 40*60)
			assert.Less(t, refused, accepted/5)
		})
	}
}

func TestReplicasThatCompeteSettleAtTheLimit(t *testing.T) {
	for seed := range uint64(20) {
		random, limit := rand.New(rand.NewPCG(seed, 0)), overFifty()
		var replicas []*replica
		for range 4 {
			replicas = append(replicas, newReplica(time.Duration(random.Int64N(int64(5*time.Second)))))
		}
		accepted, refused := simulate(5*time.Minute, limit, replicas...)
		assert.Greater(t, accepted, 45*300, "seed %d", seed)
		assert.Less(t, refused, accepted/2, "seed %d", seed)
	}
}

func TestReplicasThatJoinABusyProviderDrawFewRefusals(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		var replicas []*replica
		for i := range 8 {
			joins := time.Duration(i/2) * 5 * time.Second
			replicas = append(replicas, newReplica(joins+time.Duration(random.Int64N(int64(time.Second)))))
		}
		accepted, refused := simulate(35*time.Second, overFifty(), replicas...)
		assert.Less(t, refused, accepted, "seed %d", seed)
	}
}
