package rates_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store"
	"example.com/millrace/internal/store/rates"
	"example.com/millrace/internal/testenv"
)

func TestTurnsFollowEachOtherAndAConsumersReplicasSplitOne(t *testing.T) {
	t.Parallel()
	_, db := testenv.Database(t, store.Schema)
	take := func(name, consumer, holder string) string {
		wait, calls, err := rates.Take(t.Context(), postgres.New(db),
			rates.Request{Name: name, Consumer: consumer, Holder: holder, Interval: time.Hour, Wanted: 100, Most: 12})
		require.NoError(t, err)
		return wait.Round(time.Hour).String() + " " + (time.Duration(calls) * time.Hour).String()
	}
	assert.Equal(t, "0s 12h0m0s", take("bank", "refunds", "a"))
	assert.Equal(t, "12h0m0s 6h0m0s", take("bank", "refunds", "b"))
	assert.Equal(t, "18h0m0s 12h0m0s", take("bank", "charges", "c"))
	assert.Equal(t, "0s 12h0m0s", take("mail", "receipts", "d"))

	// The replica b has died, and the time of every turn has passed.
	testenv.Exec(t, db, `UPDATE millrace_rates SET free_at = now(); UPDATE millrace_rate_turns SET ends_at = now() - interval '1 hour'`)
	assert.Equal(t, "0s 12h0m0s", take("bank", "refunds", "a"))
	assert.Equal(t, 1, testenv.Value[int](t, db, `SELECT count(*) FROM millrace_rate_turns`))
}
