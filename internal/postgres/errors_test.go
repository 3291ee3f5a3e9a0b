package postgres_test

import (
	"database/sql"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

func TestAnOwnersPoolHasItsErrorsToldApartOnBothDrivers(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(url string) *sql.DB) {
		address, setUp := testenv.Database(t)
		testenv.Exec(t, setUp, `CREATE TABLE t (n int, id uuid, name text UNIQUE)`)
		db := open(address)
		for _, c := range []struct {
			statement        string
			args             []any
			transient, unfit bool
		}{
			{statement: `SELECT 1/0`},
			{statement: `SELECT $1::int, $2::int`, args: []any{1}},
			{statement: `DO $$ BEGIN RAISE SQLSTATE '53200' USING HINT = 'raise max_locks_per_transaction'; END $$`},
			{statement: `DO $$ BEGIN RAISE SQLSTATE '28P01'; END $$`},
			{statement: `DO $$ BEGIN RAISE SQLSTATE '53200'; END $$`, transient: true},
			{statement: `DO $$ BEGIN RAISE SQLSTATE '40P01'; END $$`, transient: true},
			{statement: `INSERT INTO t (n) VALUES ($1)`, args: []any{int64(1) << 40}, unfit: true},
			{statement: `INSERT INTO t (id) VALUES ($1)`, args: []any{"no uuid"}, unfit: true},
			{statement: `INSERT INTO t (name) VALUES ($1)`, args: []any{"a\x00"}, unfit: true},
			{statement: `INSERT INTO t (name) SELECT string_agg(md5(n::text), '') FROM generate_series(1, 200) n`, unfit: true},
			{statement: `SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(60)`, transient: true},
		} {
			tx, err := db.BeginTx(t.Context(), nil)
			require.NoError(t, err)
			_, err = tx.ExecContext(t.Context(), c.statement, c.args...)
			tx.Rollback()
			require.Error(t, err, c.statement)
			assert.Equal(t, c.transient, postgres.IsTransient(err), "%s: %v", c.statement, err)
			assert.Equal(t, c.unfit, postgres.IsUnfitValue(err), "%s: %v", c.statement, err)
		}
	})
}

func TestALostConnectionIsAnOutageOnBothDrivers(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(url string) *sql.DB) {
		proxy, err := embedded.NewProxy(testenv.URL(t, "postgres"))
		require.NoError(t, err)
		defer proxy.Close()
		db := open(proxy.URL)
		isOutage := func(err error) {
			t.Helper()
			assert.True(t, postgres.IsTransient(err) && !postgres.IsRefused(err), "got %v", err)
		}

		tx, err := db.BeginTx(t.Context(), nil)
		require.NoError(t, err)
		proxy.LoseReplyTo("the last words")
		_, err = tx.ExecContext(t.Context(), `SELECT 'the last words'`)
		isOutage(err)
		isOutage(tx.QueryRowContext(t.Context(), `SELECT 1`).Scan(new(int)))
		isOutage(tx.Commit())

		proxy.SetDown(true)
		isOutage(db.PingContext(t.Context()))
		isOutage(open(strings.Replace(proxy.URL, proxy.Addr(), embedded.FreeAddr(), 1)).PingContext(t.Context()))
	})
}

func TestARefusedLoginIsToldFromAnOutageOnBothDrivers(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(url string) *sql.DB) {
		address, err := url.Parse(testenv.URL(t, "postgres"))
		require.NoError(t, err)
		address.User = url.UserPassword("nobody", "wrong")
		err = open(address.String()).PingContext(t.Context())
		assert.True(t, postgres.IsRefused(err), "got %v", err)
		assert.True(t, postgres.IsTransient(err), "it is no message's fault")
		assert.ErrorContains(t, postgres.Explain(err), "the password")
	})
}
