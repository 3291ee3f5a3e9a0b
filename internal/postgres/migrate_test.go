package postgres_test

import (
	"errors"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

func TestReplicasMigrateInTurn(t *testing.T) {
	t.Parallel()
	url, db := testenv.Database(t)
	schema := postgres.Schema{Name: "test", Files: fstest.MapFS{
		"migrations/001_t.sql": {Data: []byte("-- +goose Up\nCREATE TABLE t (n int); INSERT INTO t VALUES (1);")},
	}}
	var replicas sync.WaitGroup
	for range 5 {
		replicas.Go(func() { assert.NoError(t, testenv.Migrate(t.Context(), url, false, schema)) })
	}
	replicas.Wait()
	assert.Equal(t, 1, testenv.Value[int](t, db, `SELECT count(*) FROM t`))
}

var uniqueIndex = postgres.Schema{Name: "test", Files: fstest.MapFS{"migrations/001_index.sql": {Data: []byte(
	"-- +goose NO TRANSACTION\n-- +goose Up\nCREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS one_n ON t (n);")}}}

const indexIsValid = `SELECT indisvalid FROM pg_index WHERE indexrelid = 'one_n'::regclass`

func TestAConcurrentIndexWaitsForASlowWriter(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	url := testenv.Own(t, embedded.Postgres).URL // The index waits for every transaction in its database.
	db := testenv.Open(t, url)
	testenv.Exec(t, db, `CREATE TABLE t (n int)`)
	writer, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	_, err = writer.ExecContext(t.Context(), `INSERT INTO t VALUES (1)`)
	require.NoError(t, err)

	var replicas sync.WaitGroup
	for range 2 {
		replicas.Go(func() { assert.NoError(t, testenv.Migrate(t.Context(), url, false, uniqueIndex)) })
	}
	_, err = writer.ExecContext(t.Context(), `SELECT pg_sleep(7)`) // This is longer than any lock timeout.
	require.NoError(t, errors.Join(err, writer.Commit()))
	replicas.Wait()
	assert.True(t, testenv.Value[bool](t, db, indexIsValid))
}

func TestAHalfBuiltIndexIsBuiltAgain(t *testing.T) {
	t.Parallel()
	url := testenv.Own(t, embedded.Postgres).URL
	db := testenv.Open(t, url)
	testenv.Exec(t, db, `CREATE TABLE t AS SELECT unnest(ARRAY[1, 1]) AS n`)
	for range 2 {
		require.ErrorContains(t, testenv.Migrate(t.Context(), url, false, uniqueIndex), "could not create unique index")
	}
	testenv.Exec(t, db, `TRUNCATE t`)
	require.NoError(t, testenv.Migrate(t.Context(), url, false, uniqueIndex))
	assert.True(t, testenv.Value[bool](t, db, indexIsValid))
}

func TestBehindAPoolerAConcurrentIndexIsBuiltInTheRightSchemaOrNotAtAll(t *testing.T) {
	t.Parallel()
	direct := testenv.Own(t, embedded.Postgres).URL
	pooled := testenv.PgBouncer(t, direct, testenv.RefuseNothing)
	db := testenv.Open(t, pooled)
	testenv.Exec(t, db, `CREATE TABLE t (n int); CREATE SCHEMA s; CREATE TABLE s.t (n int)`)
	assert.ErrorContains(t, testenv.Migrate(t.Context(), pooled+"&search_path=s", false, uniqueIndex), "ALTER ROLE")
	assert.Zero(t, testenv.Value[int](t, db, `SELECT count(*) FROM pg_class WHERE relname = 'one_n'`))
	require.NoError(t, testenv.Migrate(t.Context(), direct+"&search_path=s", true, uniqueIndex), "the server itself keeps the path")
	require.NoError(t, testenv.Migrate(t.Context(), pooled, false, uniqueIndex))
	assert.True(t, testenv.Value[bool](t, db, indexIsValid))
}
