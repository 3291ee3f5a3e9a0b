package connect_test

import (
	"database/sql"
	"encoding/json"
	"net/url"
	"sync"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/drivers"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

// eachPooler runs test on an empty schema, through each kind of PgBouncer with and without the setting.
func eachPooler(t *testing.T, size string, test func(t *testing.T, url string)) {
	t.Parallel()
	for name, c := range map[string]struct{ bouncer, option string }{
		"strict": {}, "strict and announced": {"", "&pgbouncer=true"},
		"lenient": {testenv.RefuseNothing, ""}, "lenient and announced": {testenv.RefuseNothing, "&pgbouncer=true"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			direct, _ := testenv.Database(t)
			test(t, testenv.PgBouncer(t, direct, "default_pool_size = "+size, c.bouncer)+c.option)
		})
	}
}

// stranger is another program's client of the same pooler.
func stranger(t *testing.T, pooled string) *sql.DB {
	u := parse(t, pooled)
	u.RawQuery = "sslmode=disable"
	db, err := sql.Open("postgres", u.String())
	require.NoError(t, err)
	t.Cleanup(func() { db.Close() })
	return db
}

func TestBehindAPoolerNoStatementIsAnotherClients(t *testing.T) {
	eachPooler(t, "1", func(t *testing.T, url string) {
		other := stranger(t, url)
		theirs, err := other.PrepareContext(t.Context(), `SELECT $1::int * 1000`)
		require.NoError(t, err)
		defer theirs.Close()

		adding, subtracting := open(t, url, drivers.Options{}), open(t, url, drivers.Options{})
		prepared, err := subtracting.PrepareContext(t.Context(), `SELECT 10 - $1::int`)
		require.NoError(t, err)
		defer prepared.Close()
		for range 3 {
			assert.Equal(t, 11, testenv.Value[int](t, adding, `SELECT 10 + $1::int`, 1))
			var difference int
			require.NoError(t, prepared.QueryRowContext(t.Context(), 1).Scan(&difference))
			assert.Equal(t, 9, difference)
		}
		assert.Equal(t, 1, testenv.Value[int](t, other, `SELECT count(*) FROM pg_prepared_statements`))
	})
}

const settings = `SELECT concat_ws(' ', current_setting('lock_timeout'), current_setting('synchronous_commit'), current_setting('search_path'))`

func TestBehindAPoolerSettingsNeitherLeakNorGetLost(t *testing.T) {
	eachPooler(t, "1", func(t *testing.T, url string) {
		other := stranger(t, url)
		testenv.Exec(t, other, `SET lock_timeout = 7; SET synchronous_commit = off; SET search_path = theirs`)
		db := open(t, url, drivers.Options{})
		want := "5s on " + parse(t, url).Query().Get("search_path")
		assert.Equal(t, want, testenv.Value[string](t, db, settings))
		assert.Equal(t, want, testenv.Value[string](t, db, settings+` WHERE $1`, true))

		tx, err := db.BeginTx(postgres.WithTimeout(t.Context(), 2*time.Second), nil)
		require.NoError(t, err)
		var got string
		require.NoError(t, tx.QueryRowContext(t.Context(), settings).Scan(&got))
		require.NoError(t, tx.Commit())
		assert.Equal(t, "1"+want[1:], got)

		unnamed := parse(t, url)
		unnamed.RawQuery = "sslmode=disable&options=-c%20lock_timeout%3D1%20--synchronous-commit%3Dlocal"
		assert.Equal(t, `5s local "$user", public`, testenv.Value[string](t, open(t, unnamed.String(), drivers.Options{}), settings))
		assert.Equal(t, "7ms off theirs", testenv.Value[string](t, other, settings))
	})
}

func TestASchemaThatOnlyThePoolerChoseIsNotLeftInSilence(t *testing.T) {
	t.Parallel()
	direct, db := testenv.Database(t)
	testenv.Exec(t, db, `CREATE TABLE processed_messages ()`)
	pooled := parse(t, testenv.PgBouncer(t, direct, "default_pool_size = 1"))
	testenv.Exec(t, stranger(t, pooled.String()), `SET search_path = `+pooled.Query().Get("search_path"))
	pooled.RawQuery = "sslmode=disable"
	assert.ErrorContains(t, tryURL(t, pooled.String(), drivers.Options{}), "add search_path")
}

func TestBehindAPoolerEveryArgumentWorksAlike(t *testing.T) {
	eachPooler(t, "2", func(t *testing.T, url string) {
		direct, pooled := open(t, testenv.URL(t, "postgres"), drivers.Options{}), open(t, url, drivers.Options{})
		for kind, argument := range map[string]any{
			"jsonb": json.RawMessage(`{"a":"\n"}`), "json": []byte(`[1]`), "bytea": []byte{0, '\\', 255}, "bytea ": `\x41`,
			"text": []byte("é"), "numeric": []byte("1.50"), "int": []byte("1234"), "int[]": []int{1, 2}, "text ": []byte(nil),
			"uuid": []byte("123e4567-e89b-12d3-a456-426614174000"), "timestamptz": time.Unix(1, 0), "bool": true, "float8": 0.1,
		} {
			query := `SELECT quote_nullable($1::` + kind + `)`
			assert.Equal(t, testenv.Value[string](t, direct, query, argument), testenv.Value[string](t, pooled, query, argument), kind)
		}
	})
}

func TestBehindAPoolerAStatementOutsideATransactionCommitsOrSaysWhyNot(t *testing.T) {
	eachPooler(t, "2", func(t *testing.T, url string) {
		db := open(t, url, drivers.Options{Size: 1})
		testenv.Exec(t, db, `CREATE TABLE t (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)`)
		const insert = `INSERT INTO t VALUES ($1) RETURNING n`
		testenv.Exec(t, db, insert, 1)
		assert.Equal(t, 2, testenv.Value[int](t, db, insert, 2))

		_, err := db.ExecContext(t.Context(), insert, 1)
		assert.ErrorContains(t, err, "duplicate key")
		assert.ErrorContains(t, db.QueryRowContext(t.Context(), insert, 1).Scan(new(int)), "duplicate key")
		_, err = postgres.Select(t.Context(), db, func(n *int) []any { return []any{n} }, insert, 1)
		assert.ErrorContains(t, err, "duplicate key")
		_, err = postgres.Select(t.Context(), db, func(n *int) []any { return []any{n} }, `SELECT 1/n FROM generate_series($1::int, 0) n`, -1)
		assert.ErrorContains(t, err, "division by zero")

		tx, err := db.BeginTx(t.Context(), nil)
		require.NoError(t, err)
		copying, err := tx.PrepareContext(t.Context(), `COPY t FROM STDIN`)
		if testenv.OnPgx() {
			assert.ErrorContains(t, err, "CopyFrom")
			require.NoError(t, tx.Rollback())
			return
		}
		require.NoError(t, err)
		defer copying.Close()
		for _, row := range [][]any{{3}, nil} {
			_, err = copying.ExecContext(t.Context(), row...)
			require.NoError(t, err)
		}
		require.NoError(t, tx.Commit())
		assert.Equal(t, 6, testenv.Value[int](t, db, `SELECT sum(n) FROM t`))
	})
}

func TestBehindASmallPoolerReplicasMigrateInTurn(t *testing.T) {
	eachPooler(t, "2", func(t *testing.T, url string) {
		schema := postgres.Schema{Name: "test", Files: fstest.MapFS{
			"migrations/001_t.sql": {Data: []byte("-- +goose Up\nCREATE TABLE t (n int); INSERT INTO t VALUES (1);")},
			"migrations/002_t.sql": {Data: []byte("-- +goose NO TRANSACTION\n-- +goose Up\nBEGIN;\nINSERT INTO t VALUES (2);\nROLLBACK;")},
		}}
		var replicas sync.WaitGroup
		for range 4 {
			replicas.Go(func() { assert.NoError(t, testenv.Migrate(t.Context(), url, false, schema)) })
		}
		replicas.Wait()
		assert.Equal(t, 1, testenv.Value[int](t, open(t, url, drivers.Options{}), `SELECT count(*) FROM t`))
	})
}

func TestThroughPgBouncerAMistakeIsNoOutage(t *testing.T) {
	t.Parallel()
	pooled := parse(t, testenv.PgBouncer(t, testenv.URL(t, "postgres")))
	pooler := drivers.Options{Pooler: true}
	_, err := open(t, pooled.String(), pooler).ExecContext(t.Context(), `SELECT $1::int, $2::int`, 1)
	require.Error(t, err)
	assert.False(t, postgres.IsTransient(err), "got %v", err)

	wrongPassword, wrongDatabase := *pooled, *pooled
	wrongPassword.User = url.UserPassword(pooled.User.Username(), "wrong")
	wrongDatabase.Path = "/missing"
	for _, wrong := range []url.URL{wrongPassword, wrongDatabase} {
		err := tryURL(t, wrong.String(), pooler)
		assert.True(t, postgres.IsRefused(err), "got %v", err)
	}
	assert.Regexp(t, `"sslaccept".*remove that option`, tryURL(t, pooled.String()+"&sslaccept=strict", pooler))
}

func TestSettingsHoldOnAHostThatDropsStartUpParameters(t *testing.T) {
	t.Parallel()
	pooled := testenv.PgBouncer(t, testenv.URL(t, "postgres"), "pool_mode = session", testenv.RefuseNothing)
	for _, pooler := range []bool{false, true} {
		assert.Equal(t, "5s on s", testenv.Value[string](t, open(t, pooled+"&search_path=s", drivers.Options{Pooler: pooler}), settings))
	}
}

// PostgreSQL 13 reports each such setting as it is made, in the middle of its replies.
func TestBehindAPoolerTheURLMayNameASettingThatTheServerReports(t *testing.T) {
	eachPooler(t, "2", func(t *testing.T, url string) {
		db := open(t, url+"&timezone=UTC", drivers.Options{})
		for range 3 {
			assert.Equal(t, "UTC", testenv.Value[string](t, db, `SELECT current_setting($1)`, "timezone"))
		}
	})
}
