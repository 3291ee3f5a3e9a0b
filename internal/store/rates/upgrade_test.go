package rates_test

import (
	"io/fs"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/rates"
	"example.com/millrace/internal/testenv"
)

func TestWhatASlowRateBookedBeforeAnUpgradeHoldsNothingUp(t *testing.T) {
	t.Parallel()
	const first = "migrations/001_rates.sql"
	source, err := fs.ReadFile(rates.Schema.Files, first)
	require.NoError(t, err)
	url, db := testenv.Database(t, postgres.Schema{Name: rates.Schema.Name, Files: fstest.MapFS{first: {Data: source}}})
	testenv.Exec(t, db, `INSERT INTO millrace_rates VALUES ('bank', now() + interval '20 minutes')`)

	require.NoError(t, postgres.Migrate(t.Context(), url, false, rates.Schema))
	wait, _, err := rates.Take(t.Context(), db, rates.Request{Name: "bank", Interval: time.Millisecond, Wanted: 1, Most: 1})
	require.NoError(t, err)
	assert.Zero(t, wait)
}
