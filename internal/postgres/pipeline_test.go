package postgres_test

import (
	"database/sql"
	"testing"

	"github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

func openBudget(t *testing.T, url string, o postgres.Options) *postgres.Budget {
	budget, err := postgres.NewBudget(url, o)
	require.NoError(t, err)
	t.Cleanup(budget.Close)
	return budget
}

// eachPath gives a test a pool with the table t, directly and through PgBouncer.
func eachPath(t *testing.T, test func(t *testing.T, db *sql.DB, begin func() *sql.Tx)) {
	for _, path := range []string{"direct", "pgbouncer"} {
		t.Run(path, func(t *testing.T) {
			t.Parallel()
			url, admin := testenv.Database(t)
			testenv.Exec(t, admin, `CREATE TABLE t (name text PRIMARY KEY, body bytea)`)
			if path == "pgbouncer" {
				url = testenv.PgBouncer(t, url)
			}
			db := openBudget(t, url, postgres.Options{Size: 4}).Open(postgres.Share{Most: 1})
			test(t, db, func() *sql.Tx {
				require.NoError(t, db.PingContext(t.Context())) // Only a connection that has just been used holds its BEGIN.
				tx, err := db.BeginTx(postgres.BeginLater(t.Context()), &sql.TxOptions{Isolation: sql.LevelReadCommitted})
				require.NoError(t, err)
				t.Cleanup(func() { tx.Rollback() })
				return tx
			})
		})
	}
}

func insert(t *testing.T, tx *sql.Tx, later bool, name string) error {
	ctx := t.Context()
	if later {
		ctx = postgres.Later(ctx)
	}
	_, err := tx.ExecContext(ctx, `INSERT INTO t VALUES ($1, $2)`, name, []byte("\x00\xff"+name))
	return err
}

func TestHeldStatementsCommitOrRollBackWithTheRest(t *testing.T) {
	t.Parallel()
	eachPath(t, func(t *testing.T, db *sql.DB, begin func() *sql.Tx) {
		require.NoError(t, begin().Commit())
		require.NoError(t, begin().Rollback())

		const text = `'); DROP TABLE t; -- \ é`
		for _, end := range []func(*sql.Tx) error{(*sql.Tx).Rollback, (*sql.Tx).Commit} {
			assert.Zero(t, testenv.Value[int](t, db, `SELECT count(*) FROM t`))
			tx := begin()
			require.NoError(t, insert(t, tx, false, "first"))
			require.NoError(t, insert(t, tx, true, text))
			require.NoError(t, end(tx))
		}
		assert.Equal(t, []byte("\x00\xff"+text), testenv.Value[[]byte](t, db, `SELECT body FROM t WHERE name = $1`, text))
		assert.Equal(t, 2, testenv.Value[int](t, db, `SELECT count(*) FROM t`))
	})
}

func TestAHeldStatementThatFailsFailsWhatItTravelsWith(t *testing.T) {
	t.Parallel()
	eachPath(t, func(t *testing.T, db *sql.DB, begin func() *sql.Tx) {
		for _, next := range []func(*sql.Tx) error{
			(*sql.Tx).Commit,
			func(tx *sql.Tx) error { return insert(t, tx, false, "other") },
			func(tx *sql.Tx) error { return tx.QueryRowContext(t.Context(), `SELECT 1`).Scan(new(int)) },
			func(tx *sql.Tx) error { return tx.QueryRowContext(t.Context(), `SELECT $1::int`, 1).Scan(new(int)) },
		} {
			tx := begin()
			require.NoError(t, insert(t, tx, false, "twice"))
			require.NoError(t, insert(t, tx, true, "twice"))
			require.NotNil(t, pq.As(next(tx), "23505"))
			require.Error(t, tx.Commit())
			assert.Zero(t, testenv.Value[int](t, db, `SELECT count(*) FROM t`))
		}
	})
}

// Otherwise a marker would commit by itself.
func TestNothingRunsIfTheOpeningOfItsTransactionFails(t *testing.T) {
	t.Parallel()
	eachPath(t, func(t *testing.T, db *sql.DB, begin func() *sql.Tx) {
		tx := begin()
		_, err := tx.ExecContext(t.Context(), `SET LOCAL lock_timeout = 'soon'`)
		require.NoError(t, err)
		require.ErrorContains(t, insert(t, tx, false, "first"), "lock_timeout")
		require.Error(t, tx.Commit())
		assert.Zero(t, testenv.Value[int](t, db, `SELECT count(*) FROM t`))
	})
}
