package idempotency_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/testenv"
)

// pruneLater prunes as if the markers had been written two hours ago, with a retention of one.
func (b *bench) pruneLater() int64 {
	testenv.Exec(b.t, b.DB, `UPDATE processed_messages SET processed_at = $1`, time.Now().Add(-2*time.Hour))
	n, err := idempotency.Prune(b.t.Context(), b.DB, time.Hour)
	require.NoError(b.t, err)
	return n
}

func TestACopyOfAPrunedMessageIsTooOld(t *testing.T) {
	b := newBench(t)
	old := idempotency.Marker{ID: "old", OccurredAt: time.Now().Add(-3 * time.Hour)}
	require.NoError(t, b.deliverAs(old))
	require.EqualValues(t, 1, b.pruneLater())

	require.ErrorIs(t, b.deliverAs(old), idempotency.ErrTooOld)
	require.Equal(t, 1, b.rows("effects"))
	require.NoError(t, b.deliverAs(idempotency.Marker{ID: "later", OccurredAt: old.OccurredAt.Add(time.Millisecond)}))
	require.NoError(t, b.deliverAs(idempotency.Marker{ID: "forced", OccurredAt: old.OccurredAt, Force: true}))
	b.Consumer = "new, and reading history"
	require.NoError(t, b.deliverAs(old))
	assert.Equal(t, 4, b.rows("effects"))
}

func TestPruningKeepsWhatMayStillComeAgain(t *testing.T) {
	b := newBench(t)
	longAgo := time.Now().Add(-100 * time.Hour)
	for _, m := range []idempotency.Marker{
		{ID: "business key", OccurredAt: longAgo, Forever: true},
		{ID: "future", OccurredAt: time.Now().Add(time.Hour)},
		{ID: "redated", OccurredAt: longAgo}, {ID: "redated", OccurredAt: time.Now()},
	} {
		require.NoError(t, b.deliverAs(m))
	}
	assert.Zero(t, b.pruneLater())

	require.NoError(t, b.deliverAs(idempotency.Marker{ID: "old, but just processed", OccurredAt: longAgo}))
	n, err := idempotency.Prune(t.Context(), b.DB, time.Hour)
	require.NoError(t, err)
	assert.Zero(t, n)
}

func TestAnUndatedMessageIsProtectedOnlyWithinRetention(t *testing.T) {
	b := newBench(t)
	require.NoError(t, errors.Join(b.deliver("a", record), b.deliver("a", record)))
	b.pruneLater()
	require.NoError(t, b.deliver("a", record))
	assert.Equal(t, 2, b.rows("effects"))
}

func TestACopyThatRacesPruningIsNeverApplied(t *testing.T) {
	b := newBench(t)
	date := time.Now().Add(-3 * time.Hour)
	const markers = 20_000
	testenv.Exec(t, b.DB, `INSERT INTO processed_messages (consumer, message_id, processed_at, occurred_at)
		SELECT 'test', n, $1::timestamptz + n * interval '1 ms', $1::timestamptz + n * interval '1 ms' FROM generate_series(0, $2 - 1) n`, date.Truncate(time.Second), markers)
	pruned := make(chan error, 1)
	go func() {
		_, err := idempotency.Prune(t.Context(), b.DB, time.Hour)
		pruned <- err
	}()
	for n := 0; n < 100 || len(pruned) == 0; n++ {
		i := n * 997 % markers
		if err := b.deliverAs(idempotency.Marker{ID: fmt.Sprint(i), OccurredAt: date.Truncate(time.Second).Add(time.Duration(i) * time.Millisecond)}); err != nil {
			require.ErrorIs(t, err, idempotency.ErrTooOld)
		}
	}
	require.NoError(t, <-pruned)
	assert.Zero(t, b.rows("effects")+b.rows("processed_messages"))
}

// The copy's statement has begun, and has its snapshot, before the horizon is committed.
func TestACopyWhoseInsertWaitsForPruningSeesTheNewHorizon(t *testing.T) {
	b := newBench(t)
	marker := idempotency.Marker{ID: "a", OccurredAt: time.Now().Add(-3 * time.Hour)}
	require.NoError(t, b.deliverAs(marker))
	pruning, err := b.DB.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	defer pruning.Rollback()
	var pid int
	require.NoError(t, pruning.QueryRowContext(t.Context(), `SELECT pg_backend_pid()`).Scan(&pid))
	_, err = pruning.ExecContext(t.Context(), `DELETE FROM processed_messages`)
	require.NoError(t, err)

	ended := make(chan error, 1)
	go func() { ended <- b.deliverAs(marker) }()
	isBlocking := `SELECT EXISTS (SELECT FROM pg_stat_activity WHERE $1 = ANY(pg_blocking_pids(pid)))`
	if testenv.HasCitus(t, b.DB) {
		isBlocking = `SELECT EXISTS (SELECT FROM citus_lock_waits WHERE citus_pid_for_gpid(blocking_gpid) = $1)`
	}
	testenv.AwaitValue(t, b.DB, true, isBlocking, pid)
	testenv.Exec(t, b.DB, `INSERT INTO millrace_prune_horizons VALUES ($1, now())`, b.Consumer)
	require.NoError(t, pruning.Commit())
	require.ErrorIs(t, testenv.Receive(t, ended), idempotency.ErrTooOld)
}
