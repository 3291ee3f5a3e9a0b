package ticks_test

import (
	"database/sql"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store"
	"example.com/millrace/internal/store/ticks"
	"example.com/millrace/internal/store/ticks/cron"
	"example.com/millrace/internal/testenv"
)

// world is a database whose time a test sets. Its times are like "29 12:00:00", in March 2026.
type world struct {
	t  *testing.T
	db *sql.DB
}

func newWorld(t *testing.T) world {
	t.Parallel()
	_, db := testenv.Database(t, store.Schema)
	return world{t, db}
}

func (w world) time(text string) time.Time {
	moment, err := time.Parse("2006-01-02 15:04:05", "2026-03-"+text)
	require.NoError(w.t, err)
	return moment
}

// start returns a replica that has started at a time.
func (w world) start(at, text string) *ticks.Schedule {
	line, err := cron.Parse(text)
	require.NoError(w.t, err)
	replica := &ticks.Schedule{Consumer: "job", Line: line, Log: slog.New(slog.DiscardHandler)}
	w.look(at, replica)
	return replica
}

func (w world) look(at string, replicas ...*ticks.Schedule) {
	for _, replica := range replicas {
		ahead := w.time(at).Sub(testenv.Value[time.Time](w.t, w.db, `SELECT clock_timestamp()`))
		_, err := replica.Store(w.t.Context(), postgres.New(w.db), ahead)
		require.NoError(w.t, err)
	}
}

// take empties the queue, and returns its ticks.
func (w world) take() string {
	return testenv.Value[string](w.t, w.db, `
		WITH taken AS (DELETE FROM millrace_waiting_messages RETURNING *)
		SELECT coalesce(string_agg(translate(substr(event_id, 9, 11), 'T', ' '), ', ' ORDER BY id), '') FROM taken`)
}

func TestAChangedLineRunsNoBackdatedTick(t *testing.T) {
	w := newWorld(t)
	w.start("01 00:30:00", "@monthly")
	w.look("29 13:00:00", w.start("29 12:30:00", "@hourly"))
	assert.Equal(t, "29 13:00:00", w.take())
}

func TestAMovedLineRunsWhatTheOldOneMissedAndNotTodayAgain(t *testing.T) {
	w := newWorld(t)
	w.start("28 12:00:00", "0 2 * * *")
	w.look("30 12:00:00", w.start("29 12:00:00", "0 9 * * *"))
	assert.Equal(t, "29 02:00:00, 30 09:00:00", w.take())
}

func TestTheNewestLineIsInForceWhileTwoVersionsRun(t *testing.T) {
	w := newWorld(t)
	const onTheTens, onTheFives = "0/10 * * * * *", "5/10 * * * * *"
	old := w.start("01 00:00:01", onTheTens)
	canary := w.start("01 00:00:11", onTheFives)
	for _, at := range []string{"01 00:00:21", "01 00:00:31", "01 00:00:41"} {
		w.look(at, old, canary, old)
	}
	assert.Equal(t, "01 00:00:10, 01 00:00:15, 01 00:00:25, 01 00:00:35", w.take())

	w.look("01 00:01:11", old, canary)
	assert.Equal(t, "01 00:00:45, 01 00:00:55, 01 00:01:05", w.take(), "after an outage of the database")

	w.look("01 00:01:21", old)
	w.look("01 00:01:31", old)
	assert.Equal(t, "01 00:01:20, 01 00:01:30", w.take(), "once the canary has gone")

	w.look("01 00:01:32", canary)
	w.look("01 00:01:41", old, canary)
	assert.Equal(t, "01 00:01:35", w.take(), "since it was only frozen")

	w.look("01 00:01:51", canary, w.start("01 00:01:42", onTheTens), canary)
	assert.Equal(t, "01 00:01:50", w.take(), "after a rollback")
}

func TestEveryKeepsItsPaceOverARestartAndStartsAgainWhenChanged(t *testing.T) {
	w := newWorld(t)
	w.start("01 00:10:00", "@every 1h")
	w.start("01 02:30:00", "@every  1h")
	w.look("01 03:05:00", w.start("01 02:40:00", "@every 20m"))
	assert.Equal(t, "01 01:10:00, 01 02:10:00, 01 03:00:00", w.take())
}

func TestTheTicksThatWaitAreBounded(t *testing.T) {
	w := newWorld(t)
	replica := w.start("01 00:00:00", "* * * * * *")
	w.look("31 00:00:00", replica)
	w.look("31 00:00:05", replica)
	assert.Equal(t, 1000, testenv.Value[int](t, w.db, `SELECT count(*) FROM millrace_waiting_messages`))
	assert.Regexp(t, "^30 23:43:21, 30 23:43:2[7-9], .*, 31 00:00:0[56]$", w.take())
}

func TestMaxWaitingOfOneSkipsTicksWhileOneRuns(t *testing.T) {
	w := newWorld(t)
	replica := w.start("01 00:30:00", "@hourly")
	replica.MaxWaiting = 1
	w.look("01 05:30:00", replica)
	w.look("01 07:30:00", replica)
	assert.Equal(t, "01 05:00:00", w.take())
	w.look("01 08:30:00", replica)
	assert.Equal(t, "01 08:00:00", w.take())
}

func TestARowWithNoLineCatchesUpOnlyIfItsTicksBearTheLineOut(t *testing.T) {
	daily := []string{"01 02:00:00", "02 02:00:00", "03 02:00:00"}
	for name, c := range map[string]struct {
		ran            []string
		line, at, want string
	}{
		"the same line":        {daily, "0 2 * * *", "05 12:00:00", "04 02:00:00, 05 02:00:00"},
		"the same interval":    {daily, "@every 24h", "04 02:10:00", "04 02:00:00"},
		"more often":           {daily, "@hourly", "03 12:30:00", ""},
		"moved":                {daily, "0 9 * * *", "03 12:00:00", ""},
		"too little to go by":  {daily[2:], "0 2 * * *", "04 02:10:00", ""},
		"three days, then all": {daily, "0 2 * * *", "20 12:00:00", ""},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			for _, tick := range c.ran {
				testenv.Exec(t, w.db, `INSERT INTO processed_messages (consumer, message_id) VALUES ('job', $1)`,
					w.time(tick).Format(time.RFC3339))
			}
			testenv.Exec(t, w.db, `INSERT INTO millrace_cron_ticks VALUES ('job', $1)`, w.time(c.ran[len(c.ran)-1]))
			w.start(c.at, c.line)
			assert.Equal(t, c.want, w.take())
		})
	}
}
