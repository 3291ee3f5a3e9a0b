package simulator

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/consume/scheduler"
)

// quiet returns one replica with the default options and two handlers, and no faults but those that the test makes.
func quiet() *world {
	w := newWorld(1, map[string]int{})
	w.scenario = scenario{
		options: scheduler.Options{
			Handlers: 2, Concurrency: 28, BatchSize: 500, FirstBatch: 32, Turns: 64,
			MaxAttempts: 5, FailureThreshold: 5, FirstRetry: 100 * ms, LongestRetry: 3 * time.Second,
		},
		window: 2000, maxWaiting: 1_000_000, acksOneByOne: true, partitionCount: 1, replicaCount: 1, latency: ms, handleTime: ms,
	}
	w.calm = true
	return w
}

// sendMany sends events like e, each under a key of its own unless e has one.
func (w *world) sendMany(at time.Duration, count int, e event) (sent []*event) {
	for range count {
		one := e
		if one.key == "" {
			one.key = fmt.Sprint("k", len(w.events))
		}
		w.send(at, &one)
		sent = append(sent, &one)
	}
	return sent
}

var keyless = event{key: "partition", ordering: scheduler.ByPartition}

func (w *world) advanceTo(t *testing.T, at time.Duration) {
	t.Helper()
	if w.replicas == nil {
		w.begin()
	}
	w.runUntil(at)
	require.NoError(t, w.broken)
}

func applied(events []*event) int {
	return len(slices.DeleteFunc(slices.Clone(events), func(e *event) bool { return !e.applied }))
}

func TestBadMessagesWithNoKeyAreParkedAndTheRestGoOn(t *testing.T) {
	for bad, within := range map[int]time.Duration{5: 15 * time.Second, 8: 45 * time.Second, 30: 2 * time.Hour} {
		w := quiet()
		poisoned := keyless
		poisoned.fate = poison
		w.sendMany(0, bad, poisoned)
		good := w.sendMany(0, 20, keyless)
		w.advanceTo(t, within)
		assert.Len(t, w.db.Letters, bad)
		assert.Equal(t, 20, applied(good))
		assert.NoError(t, w.replicas[0].problem)
	}
}

func TestABadBuildParksAHandfulHoweverLongItRuns(t *testing.T) {
	for name, c := range map[string]struct {
		like       event
		skipParked bool
		most       int // after a minute, and twice that after ten
	}{
		"with keys":       {most: 4},
		"with Unordered":  {like: event{ordering: scheduler.Unordered}, most: 4},
		"with no keys":    {like: keyless, most: 10},
		"with SkipParked": {skipParked: true, most: 10},
	} {
		t.Run(name, func(t *testing.T) {
			w := quiet()
			w.options.SkipParked, w.firstBuild.badHandler = c.skipParked, 1
			for second := range 600 {
				w.sendMany(time.Duration(second)*time.Second, 5, c.like)
			}
			w.advanceTo(t, time.Minute)
			assert.LessOrEqual(t, len(w.db.Letters), c.most)
			w.advanceTo(t, 10*time.Minute)
			assert.LessOrEqual(t, len(w.db.Letters), 2*c.most)
			assert.LessOrEqual(t, w.db.waiting(), 600)
		})
	}
}

func TestAnOutageLeavesTheTopicOnTheBrokerAndItsEndIsNoticedAtOnce(t *testing.T) {
	for name, like := range map[string]event{"with keys": {}, "with no keys": keyless} {
		t.Run(name, func(t *testing.T) {
			w := quiet()
			w.callers, w.providerBack = 1, start.Add(time.Minute)
			all := w.sendMany(0, 3000, like)
			w.advanceTo(t, time.Minute-ms)
			assert.LessOrEqual(t, w.db.waiting(), 60)
			assert.Error(t, w.replicas[0].problem)
			w.advanceTo(t, time.Minute+15*time.Second)
			assert.Equal(t, 3000, applied(all))
			assert.Empty(t, w.db.Letters)
		})
	}
}

func TestTheEndOfAnOutageIsNoticedThoughAnotherReplicaRunsAllThatIsStored(t *testing.T) {
	w := quiet()
	w.callers, w.providerBack, w.options.Turns = 1, start.Add(10*time.Second), 0
	all := w.sendMany(0, 1000, keyless)
	w.advanceTo(t, time.Second)
	w.options.Turns = 64
	w.replicas = append(w.replicas, w.startReplica(build{}))
	w.advanceTo(t, 25*time.Second)
	assert.Equal(t, 1000, applied(all))
}

func TestEarlierTroubleDoesNotLetALaterOutageMoveTheTopic(t *testing.T) {
	w := quiet()
	w.callers = 1
	w.sendMany(0, 8, event{handler: 2, fate: locked})
	for second := range time.Duration(30) {
		w.sendMany(second*time.Second, 300, event{})
		w.after(second*time.Second, func() { w.dbBackAt = w.now.Add(10 * ms) })
	}
	w.sendMany(40*time.Second, 5000, event{})
	w.sendMany(50*time.Second, 3000, event{})
	w.advanceTo(t, 49*time.Second)
	w.providerBack = start.Add(time.Hour)
	w.advanceTo(t, 80*time.Second)
	assert.Less(t, w.db.waiting(), 100)
}

func TestATypeThatFailsHoldsUpNoOtherThoughItWouldFillTheWindow(t *testing.T) {
	w := quiet()
	w.firstBuild.badHandler = 2
	var healthy []*event
	for range 500 {
		w.sendMany(0, 9, event{handler: 2})
		healthy = append(healthy, w.sendMany(0, 1, event{})...)
	}
	w.advanceTo(t, 10*time.Second)
	assert.Equal(t, 500, applied(healthy))
	assert.LessOrEqual(t, len(w.db.Letters), 4)
}

func TestATenantThatFailsHoldsUpNoOther(t *testing.T) {
	w := quiet()
	var healthy []*event
	w.sendMany(0, 1000, event{fate: locked})
	for range 200 {
		w.sendMany(time.Second, 19, event{fate: locked})
		healthy = append(healthy, w.sendMany(time.Second, 1, event{})...)
	}
	w.advanceTo(t, 20*time.Second)
	assert.Equal(t, 200, applied(healthy))
	assert.Empty(t, w.db.Letters)
}

func TestARareTypesFailuresDoNotSlowTheWakingOfOthers(t *testing.T) {
	w := quiet()
	w.options.MaxAttempts = 1
	w.sendMany(0, 5, event{handler: 2, fate: poison})
	postponed := w.sendMany(5*time.Second, 100, event{notBefore: 6500 * ms})
	w.advanceTo(t, 6*time.Second)
	require.Len(t, w.db.Keys, 105)
	w.advanceTo(t, 7*time.Second)
	assert.Equal(t, 100, applied(postponed))
}

func TestAReplicaTakesNoSecondTurnAtAKeyThatItHasInHand(t *testing.T) {
	w := quiet()
	w.batch, w.options.Concurrency, w.eachTakes = true, 1, 3*time.Second
	w.sendMany(0, 1, event{}) // It keeps the stored one from starting.
	stored := w.sendMany(time.Hour, 1, event{})[0]
	w.advanceTo(t, 500*ms)
	key := w.db.addKey(stored.key, w.now)
	key.Rows = []Row{{Body: &delivery{event: stored}, id: 1}}
	w.advanceTo(t, time.Second)
	key.due = w.now // Its lease has run out.
	w.advanceTo(t, 20*time.Second)
	assert.True(t, stored.applied)
	assert.Empty(t, w.db.Keys)
}

func TestATurnFromBeforeARebuildIsGivenUpThoughItsMessageCannotBeParked(t *testing.T) {
	w := quiet()
	w.options.MaxAge, w.eachTakes = time.Second, 3*time.Second
	stored := w.sendMany(time.Hour, 1, event{})[0]
	w.advanceTo(t, 500*ms)
	w.db.addKey(stored.key, w.now).Rows = []Row{{Body: &delivery{event: stored}, id: 1, failingSince: start}}
	w.advanceTo(t, time.Second)
	w.db.Reset() // The rebuild is over before the handler returns.
	w.advanceTo(t, 20*time.Second)
	assert.NoError(t, w.replicas[0].problem)
	assert.True(t, w.replicas[0].scheduler.Idle())
}

func TestDuplicatesDoNotKeepAConsumerProbing(t *testing.T) {
	w := quiet()
	w.callers, w.providerBack = 1, start.Add(time.Second)
	all := w.sendMany(0, 1500, event{})
	w.advanceTo(t, 900*ms)
	for _, e := range all { // Another replica has got through.
		e.applied = true
	}
	w.advanceTo(t, 10*time.Second)
	assert.Equal(t, 1500, w.partitions[0].passed())
}

func TestCallsKeepToTheirRateAndUseIt(t *testing.T) {
	w := quiet()
	w.callers, w.options.CallInterval = 1, 20*ms
	all := w.sendMany(0, 1000, event{})
	for second, before := 1, 0; second <= 10; second++ {
		w.advanceTo(t, time.Duration(second)*time.Second)
		assert.InDelta(t, 49, applied(all)-before, 2)
		before = applied(all)
	}
}

func TestSlowHandlersGetSmallTransactionsAndManyAtOnce(t *testing.T) {
	w := quiet()
	w.sharedTx, w.eachTakes = true, 50*ms
	all := w.sendMany(0, 6000, event{})
	w.advanceTo(t, 8*time.Second)
	assert.Equal(t, w.options.Concurrency, w.replicas[0].running)
	assert.LessOrEqual(t, w.replicas[0].lastRun, 10)
	assert.Greater(t, applied(all), 8*20*w.options.Concurrency*9/10)
}

func TestADatabaseAtItsLimitKeepsGettingLargeTransactions(t *testing.T) {
	w := quiet()
	w.sharedTx, w.oneCore, w.openingTakes, w.eachTakes = true, true, 10*ms, ms/2
	all := w.sendMany(0, 20_000, event{})
	w.advanceTo(t, 10*time.Second)
	const withNoOpenings = 10 * 2000
	assert.Greater(t, applied(all), withNoOpenings*2/3)
}
