package ledger_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/demo/edits"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/ledger"
	"example.com/millrace/internal/testenv"
)

func TestNoRunOfTheUsualEditsIsRefusedOrLosesItsMarkers(t *testing.T) {
	_, db := testenv.Database(t, modules.Schemas()...)
	for seed := range testenv.Long[uint64](40, 2000) {
		testenv.Exec(t, db, `DELETE FROM millrace_consumer_versions`)
		random := rand.New(rand.NewPCG(seed, 0))
		var builds []edits.Build
		var prefixes []string // of the keyed handler of entries.post
		for range 6 {
			build := slices.DeleteFunc(slices.Clone(edits.All), func(edits.Edit) bool { return random.IntN(3) > 0 })
			builds = append(builds, build)
			consumers, err := modules.Consumers(build.Module())
			require.NoError(t, err)
			l := ledger.New(postgres.New(db), "service", consumers, nil)
			require.NoError(t, l.Enter(t.Context()), "after %q", builds)
			prefixes = append(prefixes, l.Handlers("entries.post")[0].KeyPrefix)
		}
		require.Len(t, slices.Compact(prefixes), 1, "after %q", builds)
	}
}
