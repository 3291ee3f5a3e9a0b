package backend_test

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"example.com/millrace/pubsub/backend"
)

func TestTheTrackerNeverPassesAnUnfinishedPosition(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		var tracker backend.Tracker
		unfinished, last := map[int64]func() int64{}, int64(0)
		for step := 0; step < 100 || len(unfinished) > 0; step++ {
			if step < 100 && (len(unfinished) == 0 || random.IntN(3) > 0) {
				last += 1 + random.Int64N(3) // compaction and transactions leave gaps
				unfinished[last] = tracker.Start(last)
				continue
			}
			positions := slices.Sorted(maps.Keys(unfinished))
			i := random.IntN(len(positions))
			got := unfinished[positions[i]]()
			delete(unfinished, positions[i])
			require.Equal(t, append(slices.Delete(positions, i, i+1), last+1)[0], got, "seed %d", seed)
		}
	}
}
