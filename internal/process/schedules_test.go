package process_test

import (
	"context"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/check"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

// schedule gives the replicas that start next a schedule that records its ticks in the table ticked.
func (f *fleet) schedule(line string, options handlers.Options) {
	testenv.Exec(f.t, f.db, `CREATE TABLE IF NOT EXISTS ticked (tick timestamptz)`)
	record := func(ctx context.Context, tx *handlers.Tx, tick time.Time) error {
		_, err := tx.ExecContext(ctx, `INSERT INTO ticked VALUES ($1)`, tick)
		return err
	}
	f.extra.Consumers = []handlers.Consumer{handlers.Cron("job", line, record).With(options)}
}

// newFleetAhead returns a fleet whose database has a clock that is ahead of the replicas' by an interval.
func newFleetAhead(t *testing.T, interval string) *fleet {
	databaseURL, db := testenv.Database(t)
	for _, name := range []string{"now", "clock_timestamp"} {
		testenv.Exec(t, db, `CREATE FUNCTION `+name+`() RETURNS timestamptz LANGUAGE sql
			AS $$ SELECT pg_catalog.`+name+`() + interval '`+interval+`' $$`)
	}
	schema := testenv.Value[string](t, db, `SELECT current_schema()`)
	databaseURL = strings.Replace(databaseURL, schema, url.QueryEscape(schema+",pg_catalog"), 1)
	return newFleetOn(t, databaseURL, "sql://", testenv.Name())
}

func TestAChangedScheduleStartsFromItsDeploy(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.schedule("@every 1000h", handlers.Options{})
	f.start()
	testenv.AwaitValue(t, f.db, 1, `SELECT count(*) FROM millrace_cron_ticks`)
	testenv.Exec(t, f.db, `UPDATE millrace_cron_ticks SET tick = tick - interval '1 minute'`)

	deployed := testenv.Value[time.Time](t, f.db, `SELECT now()`)
	f.schedule("* * * * * *", handlers.Options{})
	f.start()
	testenv.AwaitValue(t, f.db, true, `SELECT count(*) > 0 FROM ticked`)
	assert.Zero(t, testenv.Value[int](t, f.db, `SELECT count(*) FROM ticked WHERE tick < $1`, deployed))
}

func TestTheDatabasesClockDecidesWhenATickIsDue(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleetAhead(t, "-10 minutes")
	f.schedule("* * * * * *", handlers.Options{})
	f.start()
	testenv.AwaitValue(t, f.db, true, `SELECT count(*) > 1 FROM ticked`)
	assert.Zero(t, testenv.Value[int](t, f.db, `SELECT count(*) FROM ticked WHERE tick > now()`))
}

func TestCheckReportsADifferenceOfClocks(t *testing.T) {
	t.Parallel()
	for interval, want := range map[string]string{"-10 minutes": "10m0s ahead of", "1 hour": "1h0m0s behind"} {
		f := newFleetAhead(t, interval)
		s := f.build(f.settings)
		t.Cleanup(s.Close)
		var output strings.Builder
		require.Error(t, check.Run(t.Context(), s.Service, &output))
		assert.Contains(t, output.String(), "FAIL  this machine's clock is "+want+" the database's")
	}
}

func TestTicksDoNotQueuePastMaxWaiting(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.schedule("* * * * * *", handlers.Options{MaxWaiting: 2})
	testenv.Exec(t, f.db, `INSERT INTO millrace_paused_consumers VALUES ('job')`)
	f.start()
	testenv.AwaitValue(t, f.db, true, `
		SELECT coalesce(max(event_id::timestamptz) - min(event_id::timestamptz) >= interval '2 s', false) FROM millrace_waiting_messages`)
	assert.Equal(t, 2, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_waiting_messages`))
}
