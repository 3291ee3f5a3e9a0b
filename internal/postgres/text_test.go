package postgres_test

import (
	"database/sql"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

// The server is the judge: each text is run, to see whether its transaction is still the same.
func TestATextIsRefusedExactlyIfItWouldEndItsTransaction(t *testing.T) {
	t.Parallel()
	url, _ := testenv.DirectDatabase(t)
	db, err := sql.Open("postgres", url)
	require.NoError(t, err)
	defer db.Close()
	db.SetMaxIdleConns(0)
	for _, text := range []string{
		`COMMIT`, `end work`, `abort`, `ROLLBACK AND CHAIN`, `commit and chain`, `BEGIN; SELECT 1; COMMIT;`, `;;ROLLBACK; BEGIN`,
		"-- note\rCOMMIT", "/* a /* nested */ one */COMMIT", "SELECT 1;\fROLLBACK/**/WORK", `SELECT '\'; COMMIT`, `SELECT 'it''s'; END`,
		`SELECT 1 AS a$$; COMMIT; SELECT 1 AS b$$`, `SELECT $a$ $$ $a$; COMMIT`, `SELECT E'\\'; COMMIT`, `SELECT 1 AS "'"; COMMIT; --'`,
		"SELECT E'a' -- on\n'\\''; COMMIT; --'", `SELECT 1 AS é$$; COMMIT; --$$`, `SELECT 2*/**/3; COMMIT`, `SELECT date'2020-01-01'; COMMIT`,
		`CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END; ROLLBACK`, `CREATE PROCEDURE p() BEGIN ATOMIC END; END`,

		`SELECT 'COMMIT'`, `SELECT '; COMMIT'`, `SELECT E'\'; COMMIT'`, `SELECT $$; COMMIT$$`, `SELECT $é1$ $$; COMMIT $é1$`, `SELECT 1 AS "; END"`,
		"SELECT 1 --; COMMIT", `/* /* */ ; COMMIT */ SELECT 1`, `SELECT CASE WHEN true THEN 1 END; SELECT 1 AS commit`, `BEGIN`,
		`SAVEPOINT s; ROLLBACK TO s; ROLLBACK WORK TO SAVEPOINT s; RELEASE s`, `DO $$ BEGIN PERFORM 1; END $$`,
		`PREPARE transaction AS SELECT 1`, `PREPARE transaction (int) AS SELECT $1`, `CREATE TEMP TABLE t (n int) ON COMMIT DROP`,
		`CREATE FUNCTION g() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END; SELECT 1`,
	} {
		conn, err := db.Conn(t.Context())
		require.NoError(t, err)
		testenv.Exec(t, conn, `BEGIN`)
		const id = `SELECT txid_current()`
		before := testenv.Value[int64](t, conn, id)
		if _, err = conn.ExecContext(t.Context(), text); err != nil && testenv.Value[int](t, db, `SHOW server_version_num`) < 140000 {
			conn.Close() // It has no BEGIN ATOMIC.
			continue
		}
		require.NoError(t, err, text)
		assert.Equal(t, testenv.Value[int64](t, conn, id) != before, postgres.CheckStatement(text) != nil, text)
		conn.Close()
	}
	assert.Error(t, postgres.CheckStatement(`SELECT 1; prepare transaction 'x'`), "a server refuses it unless it is set up for it")
}

func FuzzCheckStatement(f *testing.F) {
	for _, text := range []string{`'`, `E'\`, `$a$`, `/*`, `--`, `"`, "$", "\xff;"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		require.Error(t, postgres.CheckStatement("COMMIT;"+text))
		_ = postgres.CheckStatement(text) // It must end, and not panic.
	})
}
