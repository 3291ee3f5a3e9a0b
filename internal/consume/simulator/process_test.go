package simulator

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func givenUp(events []*event) int {
	return len(slices.DeleteFunc(slices.Clone(events), func(e *event) bool { return !e.givenUp }))
}

func TestADeadlineHoldsWhileTheProviderIsDownForEveryone(t *testing.T) {
	for name, like := range map[string]event{"with keys": {}, "with one key": {key: "k"}, "with no keys": keyless} {
		t.Run(name, func(t *testing.T) {
			w := quiet()
			w.callers, w.givingUp, w.providerBack = 1, 1, start.Add(time.Hour)
			w.options.MaxAge, w.options.MaxAttempts = time.Minute, 1<<30
			all := w.sendMany(0, 3000, like)
			w.advanceTo(t, time.Minute-ms)
			assert.Zero(t, givenUp(all))
			w.advanceTo(t, time.Minute+30*time.Second)
			assert.Equal(t, 3000, givenUp(all))
			assert.Empty(t, w.db.Letters)
		})
	}
}

func TestABadBuildGivesUpAHandfulAndTheNextAppliesTheRest(t *testing.T) {
	for name, c := range map[string]struct {
		maxAge   time.Duration
		attempts int
	}{"with one attempt": {0, 1}, "with five": {0, 5}, "with a deadline": {10 * time.Second, 1 << 30}} {
		t.Run(name, func(t *testing.T) {
			w := quiet()
			w.givingUp, w.firstBuild.badHandler = 1, 1
			w.options.MaxAge, w.options.MaxAttempts = c.maxAge, c.attempts
			var all []*event
			for i := range 200 {
				all = append(all, w.sendMany(time.Duration(i)*3*time.Second, 1, event{})...)
			}
			w.advanceTo(t, 10*time.Minute)
			w.calmDown()
			w.advanceTo(t, 20*time.Minute)
			assert.LessOrEqual(t, givenUp(all), 4)
			assert.Equal(t, 200, applied(all)+givenUp(all))
		})
	}
}
