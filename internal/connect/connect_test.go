package connect_test

import (
	"context"
	"database/sql"
	"fmt"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/drivers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

func open(t *testing.T, url string, o drivers.Options) *sql.DB {
	db, err := drivers.Open(url, o)
	require.NoError(t, err)
	t.Cleanup(func() { db.Close() })
	return db
}

func TestASilentConnectionIsAnOutageThatEnds(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	proxy, err := embedded.NewProxy(testenv.URL(t, "postgres"))
	require.NoError(t, err)
	defer proxy.Close()
	db := open(t, proxy.URL, drivers.Options{Size: 1})
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	require.NoError(t, db.PingContext(t.Context()))

	proxy.Silence()
	_, err = db.ExecContext(ctx, `SELECT $1::int`, 1)
	require.ErrorContains(t, err, "i/o timeout")
	assert.True(t, postgres.IsTransient(err))
	assert.Equal(t, 1, testenv.Value[int](t, db, `SELECT $1::int`, 1))
}

func TestAFrozenTransactionLosesItsLocks(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	for _, pooler := range []bool{false, true} {
		t.Run(fmt.Sprint("pooler=", pooler), func(t *testing.T) {
			t.Parallel()
			url, other := testenv.Database(t)
			testenv.Exec(t, other, `CREATE TABLE t AS SELECT 1 AS n`)
			frozen, err := open(t, url, drivers.Options{Timeout: 100 * time.Millisecond, Pooler: pooler}).BeginTx(t.Context(), nil)
			require.NoError(t, err)
			_, err = frozen.ExecContext(t.Context(), `UPDATE t SET n = 2`)
			require.NoError(t, err)

			testenv.AwaitValue(t, other, 1, `SELECT n FROM t FOR UPDATE SKIP LOCKED`)
			err = frozen.Commit()
			assert.True(t, postgres.IsTransient(err), "got %v", err)
		})
	}
}

func TestStatementsArePreparedOnceUnlessPooledOrLong(t *testing.T) {
	t.Parallel()
	for pooler, want := range map[bool]int{false: 1, true: 0} {
		db := open(t, testenv.URL(t, "postgres"), drivers.Options{Size: 1, Pooler: pooler})
		for i := range 3 {
			require.Equal(t, i, testenv.Value[int](t, db, `SELECT $1::int`, i))
		}
		listed, args := "$1::int", []any{1}
		for n := 2; n <= 200; n++ {
			listed, args = fmt.Sprint(listed, ", $", n), append(args, n)
		}
		require.Equal(t, 200, testenv.Value[int](t, db, `SELECT greatest(`+listed+`)`, args...))
		assert.Equal(t, want, testenv.Value[int](t, db, `SELECT count(*) FROM pg_prepared_statements`))
	}
}

func TestAStatementThatAMigrationHasOutdatedIsPreparedAnew(t *testing.T) {
	t.Parallel()
	url, _ := testenv.Database(t)
	db := open(t, url, drivers.Options{Size: 1})
	const query = `SELECT n FROM t WHERE $1`
	testenv.Exec(t, db, `CREATE TABLE t AS SELECT 1 AS n`)
	testenv.Exec(t, db, query, true)
	testenv.Exec(t, db, `ALTER TABLE t ALTER n TYPE bigint`)
	_, err := db.ExecContext(t.Context(), query, true)
	assert.NoError(t, err)
	assert.Equal(t, 1, testenv.Value[int](t, db, query, true))
}

func TestErrorsAreToldApartAndHoldNoPassword(t *testing.T) {
	t.Parallel()
	for _, bad := range []string{"postgres://u:hunter2%zz@h/db", "postgres://u:12/hunter2@h/db", "hunter2"} {
		_, err := drivers.Open(bad, drivers.Options{})
		require.Error(t, err, bad)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	u, err := url.Parse(testenv.URL(t, "postgres"))
	require.NoError(t, err)
	_, err = open(t, u.String(), drivers.Options{}).ExecContext(t.Context(), `SELECT 1/0`)
	assert.False(t, postgres.IsTransient(err))

	u.User = url.UserPassword("nobody", "hunter2")
	err = open(t, u.String(), drivers.Options{}).PingContext(t.Context())
	assert.True(t, postgres.IsRefused(err), "got %v", err)

	u.Host = embedded.FreeAddr()
	err = open(t, u.String(), drivers.Options{}).PingContext(t.Context())
	assert.True(t, postgres.IsTransient(err) && !postgres.IsRefused(err), "got %v", err)
}

func TestAWidenedColumnGetsItsValuesWhole(t *testing.T) {
	t.Parallel()
	url, _ := testenv.Database(t)
	db := open(t, url, drivers.Options{Size: 1})
	const update = `UPDATE t SET x = $1, at = $2`
	at := time.Date(2030, 1, 2, 3, 4, 5, 0, time.UTC)
	testenv.Exec(t, db, `CREATE TABLE t AS SELECT 0::real AS x, current_date AS at`)
	testenv.Exec(t, db, update, 0.5, at)
	testenv.Exec(t, db, `ALTER TABLE t ALTER x TYPE double precision, ALTER at TYPE timestamptz`)
	testenv.Exec(t, db, update, 0.123456789012, at)
	assert.True(t, testenv.Value[bool](t, db, `SELECT x = 0.123456789012 AND at = '2030-01-02 03:04:05Z' FROM t`))
}
