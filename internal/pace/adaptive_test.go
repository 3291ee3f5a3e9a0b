package pace

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// simulate offers calls as fast as the pacer lets them go, up to 200 a second, on a clock of its own.
func simulate(a *adaptive, now *time.Time, duration time.Duration, refuses func(n int) bool) (accepted, refused int) {
	for end := now.Add(duration); now.Before(end); {
		interval, refuse := a.count(*now)
		if refuses(accepted + refused) {
			refuse()
			refused++
		} else {
			accepted++
		}
		*now = now.Add(max(interval, 5*time.Millisecond))
	}
	return accepted, refused
}

func TestAConsumerSlowsDownToItsProvidersLimitAndSpeedsUpAgain(t *testing.T) {
	a, now := Adaptive().(*adaptive), time.Unix(0, 0)
	taken := map[int64]int{}
	overFifty := func(int) bool {
		taken[now.Unix()]++
		return taken[now.Unix()] > 50
	}
	accepted, refused := simulate(a, &now, time.Minute, overFifty)
	assert.Greater(t, accepted, 45*60)
	assert.Less(t, refused, accepted/20)

	never := func(int) bool { return false }
	simulate(a, &now, 10*time.Second, never)
	accepted, _ = simulate(a, &now, time.Second, never)
	assert.Equal(t, 200, accepted)
}

func TestRefusalsOfOneTenantDoNotSlowTheOthersDown(t *testing.T) {
	a, now := Adaptive().(*adaptive), time.Unix(0, 0)
	accepted, refused := simulate(a, &now, time.Minute, func(n int) bool { return n%3 == 0 })
	assert.Greater(t, accepted+refused, 190*60)
}
