package postgres_test

import (
	"context"
	"database/sql"
	"errors"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

func TestATransactionHasItsSettingsAndLeavesNoneInAnOwnersSession(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(string) *sql.DB) {
		pool := open(testenv.URL(t, "postgres") + "&synchronous_commit=off&default_transaction_isolation=serializable")
		pool.SetMaxOpenConns(1)
		const settings = `SELECT concat_ws(' ', current_setting('synchronous_commit'), current_setting('transaction_isolation'),
			current_setting('statement_timeout'), current_setting('lock_timeout'), current_setting('idle_in_transaction_session_timeout'))`
		db := postgres.New(pool)
		assert.Equal(t, "on read committed 15s 5s 15s", testenv.Value[string](t, db, settings))
		require.NoError(t, db.Transact(postgres.WithTimeout(t.Context(), time.Second), func(_ context.Context, tx *postgres.Tx) error {
			assert.Equal(t, "on read committed 6s 500ms 6s", testenv.Value[string](t, tx, settings))
			return nil
		}))
		assert.Equal(t, "off serializable 0 0 0", testenv.Value[string](t, pool, settings))
	})
}

func TestOnAnOwnersPoolACancelledWaitForTheStandbyIsNoCommit(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(string) *sql.DB) {
		primary, standby := testenv.Replicated(t)
		admin := testenv.Open(t, primary.URL)
		db := postgres.New(open(primary.URL + "&synchronous_commit=local&client_min_messages=error"))
		require.NoError(t, db.Check(t.Context()))
		testenv.Exec(t, db, `CREATE TABLE t (n int)`)
		standby.Crash()

		ctx, cancel := context.WithCancel(t.Context())
		committed := make(chan error)
		go func() {
			_, err := db.ExecContext(ctx, `INSERT INTO t VALUES (1)`)
			committed <- err
		}()
		const waiting = ` FROM pg_stat_activity WHERE wait_event = 'SyncRep'`
		testenv.AwaitValue(t, admin, 1, `SELECT count(*)`+waiting)
		cancel()
		assert.Zero(t, testenv.Value[int](t, db, `SELECT count(*) FROM t`), "a read needs no standby")
		assert.Equal(t, 1, testenv.Value[int](t, admin, `SELECT count(pg_cancel_backend(pid))`+waiting), "the caller's context does not end the wait")
		err := testenv.Receive(t, committed)
		require.ErrorContains(t, err, "may not survive a failover")
		assert.True(t, postgres.IsTransient(err))
	})
}

func TestAPoolThatCannotLearnWhatTheStandbyHasIsRefused(t *testing.T) {
	t.Parallel()
	primary, _ := testenv.Replicated(t)
	admin := testenv.Open(t, primary.URL)
	testenv.Exec(t, admin, `CREATE USER plain PASSWORD 'plain'`)
	address, err := url.Parse(primary.URL)
	require.NoError(t, err)
	address.User = url.UserPassword("plain", "plain")
	check := func(driver string) error {
		pool, err := sql.Open(driver, address.String())
		require.NoError(t, err)
		defer pool.Close()
		return postgres.New(pool).Check(t.Context())
	}
	require.NoError(t, check("postgres"))
	err = check("pgx")
	require.ErrorContains(t, err, "GRANT pg_read_all_stats TO plain")
	assert.True(t, postgres.IsFinal(err))
	testenv.Exec(t, admin, `GRANT pg_read_all_stats TO plain`)
	assert.NoError(t, check("pgx"))
}

func TestOnAnOwnersPoolASilentConnectionIsAnOutageThatEnds(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(string) *sql.DB) {
		testenv.Slow(t)
		proxy, err := embedded.NewProxy(testenv.URL(t, "postgres"))
		require.NoError(t, err)
		defer proxy.Close()
		pool := open(proxy.URL)
		pool.SetMaxOpenConns(1)
		db := postgres.New(pool).Within(postgres.Share{}, time.Millisecond)
		failed := make(chan error)
		go func() {
			failed <- db.Transact(t.Context(), func(ctx context.Context, tx *postgres.Tx) error {
				proxy.Silence()
				_, err := tx.SQL().ExecContext(ctx, `SELECT`)
				return err
			})
		}()
		err = testenv.Receive(t, failed)
		assert.True(t, postgres.IsTransient(err), "got %v", err)
		assert.NoError(t, db.PingContext(t.Context()), "the pool's one connection has been replaced")
	})
}

func TestOnAnOwnersPoolATimeoutIsAnOutageOnlyIfTheServerIsSilent(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(string) *sql.DB) {
		testenv.Slow(t)
		proxy, err := embedded.NewProxy(testenv.URL(t, "postgres"))
		require.NoError(t, err)
		defer proxy.Close()
		db := postgres.New(open(proxy.URL)).Within(postgres.Share{}, time.Second)
		errSlow := errors.New("timed out")
		timeOut := func(meanwhile func()) error {
			return db.Transact(t.Context(), func(ctx context.Context, tx *postgres.Tx) error {
				require.NoError(t, db.PingContext(ctx)) // The pool now has an idle connection too.
				meanwhile()
				ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
				defer cancel()
				_, err := tx.ExecContext(ctx, `SELECT pg_sleep(3)`)
				require.Error(t, err)
				return errSlow
			})
		}
		assert.ErrorIs(t, timeOut(func() {}), errSlow)
		err = timeOut(proxy.Silence)
		assert.True(t, postgres.IsTransient(err), "got %v", err)
	})
}

func TestOnAnOwnersPoolAFrozenTransactionLosesItsLocks(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(string) *sql.DB) {
		testenv.Slow(t)
		url, other := testenv.Database(t)
		testenv.Exec(t, other, `CREATE TABLE t AS SELECT 1 AS n`)
		frozen, err := postgres.New(open(url)).Begin(postgres.WithTimeout(t.Context(), 100*time.Millisecond))
		require.NoError(t, err)
		defer frozen.Rollback()
		testenv.Exec(t, frozen, `UPDATE t SET n = 2`)
		testenv.AwaitValue(t, other, 1, `SELECT count(*) FROM (SELECT FROM t FOR UPDATE SKIP LOCKED) free`)
		err = frozen.Commit()
		assert.True(t, postgres.IsTransient(err), "got %v", err)
	})
}

func TestAnOwnersPoolLeavesAStandbyForThePrimary(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(string) *sql.DB) {
		primary, standby := testenv.Replicated(t)
		testenv.Exec(t, testenv.Open(t, primary.URL), `CREATE TABLE t (n int)`)
		testenv.AwaitValue(t, testenv.Open(t, standby.URL), true, `SELECT to_regclass('t') IS NOT NULL`)
		address, err := embedded.NewProxy(standby.URL)
		require.NoError(t, err)
		defer address.Close()
		db := postgres.New(open(address.URL))
		_, err = db.ExecContext(t.Context(), `INSERT INTO t VALUES (1)`)
		require.True(t, postgres.IsTransient(err), "got %v", err)
		err = db.PingContext(t.Context())
		require.True(t, postgres.IsTransient(err), "got %v", err)

		address.Redirect(primary) // A connection to the standby would stay open.
		assert.NoError(t, db.PingContext(t.Context()))
	})
}

func TestAPoolerThatLosesADriversStatementsIsRefused(t *testing.T) {
	t.Parallel()
	pooled := testenv.PgBouncer(t, testenv.URL(t, "postgres"))
	check := func(url string) error {
		pool, err := sql.Open("pgx", url)
		require.NoError(t, err)
		defer pool.Close()
		return postgres.New(pool).Check(t.Context())
	}
	require.ErrorContains(t, check(pooled), "default_query_exec_mode=exec")
	assert.NoError(t, check(pooled+"&default_query_exec_mode=exec"))
}
