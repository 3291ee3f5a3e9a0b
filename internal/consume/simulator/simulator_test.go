package simulator

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	wantedFaults = flag.Int64("faults", 1_000_000, "how many faults to simulate")
	freshSeeds   = flag.Bool("fresh", false, "begin at a random seed, and not at 1")
	onlySeed     = flag.Uint64("seed", 0, "replay this seed alone")
)

func init() {
	flag.IntVar(&HistoryLines, "history", HistoryLines, "how many lines of history a failure prints")
}

func TestEveryPromiseHoldsThroughAMillionFaults(t *testing.T) {
	if *onlySeed != 0 {
		require.NoError(t, Run(*onlySeed, map[string]int{}))
		return
	}
	var first uint64
	if *freshSeeds {
		first = rand.Uint64() >> 1
	}
	var seeds atomic.Uint64
	var total atomic.Int64
	counts := make([]map[string]int, runtime.GOMAXPROCS(0))
	var running sync.WaitGroup
	for i := range counts {
		counts[i] = map[string]int{}
		running.Go(func() {
			for counted := 0; total.Load() < *wantedFaults && !t.Failed(); {
				if err := Run(first+seeds.Add(1), counts[i]); err != nil {
					t.Errorf("%v\nReplay it with: go test ./internal/consume/simulator -run Million -seed N -history 1000", err)
				}
				sum := 0
				for _, n := range counts[i] {
					sum += n
				}
				total.Add(int64(sum - counted))
				counted = sum
			}
		})
	}
	running.Wait()

	byKind := map[string]int{}
	for _, count := range counts {
		for kind, n := range count {
			byKind[kind] += n
		}
	}
	var report strings.Builder
	for _, kind := range slices.Sorted(maps.Keys(byKind)) {
		fmt.Fprintf(&report, "\n%12d %s", byKind[kind], kind)
	}
	t.Logf("%d faults, in the seeds %d to %d:%s", total.Load(), first+1, first+seeds.Load(), &report)
	for _, kind := range strikes {
		assert.True(t, t.Failed() || byKind[kind.name] > 0, "no seed had a fault of the kind %q", kind.name)
	}
}

func TestASeedReplaysExactly(t *testing.T) {
	historyOf := func(seed uint64) []string {
		w := newWorld(seed, map[string]int{})
		w.history = []string{}
		require.NoError(t, w.play())
		return w.history
	}
	for seed := range uint64(100) {
		history := historyOf(seed)
		require.NotEmpty(t, history)
		require.Equal(t, history, historyOf(seed))
	}
}
