package service_test

import (
	"database/sql"
	"io/fs"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

// withFiles returns a service whose one module has these migrations.
func withFiles(t *testing.T, db *sql.DB, sources ...string) *service.Service {
	files := fstest.MapFS{}
	for i, source := range sources {
		files["migrations/"+string(rune('1'+i))+"_step.sql"] = &fstest.MapFile{Data: []byte("-- +goose Up\n" + source)}
	}
	svc, err := service.New(service.Config{Name: "notes", DB: db, BrokerURL: "sql://", Modules: []handlers.Module{{Name: "notes", Migrations: files}}})
	require.NoError(t, err)
	t.Cleanup(svc.Close)
	return svc
}

const (
	makeNotes  = "CREATE TABLE notes AS SELECT current_setting('lock_timeout') AS waited;"
	indexNotes = "-- +goose NO TRANSACTION\nCREATE INDEX CONCURRENTLY IF NOT EXISTS by_wait ON notes (waited);"
)

func TestTheServicesMigrationsBeginWithAllOfTheMiddlewares(t *testing.T) {
	ofMiddleware, err := fs.Glob(idempotency.Migrations, "migrations/*")
	require.NoError(t, err)
	ofService, err := fs.Glob(service.Migrations, "migrations/*")
	require.NoError(t, err)
	assert.Equal(t, ofMiddleware, ofService[:len(ofMiddleware)])
}

func TestRunRefusesTablesThatAreBehindButNotThoseAhead(t *testing.T) {
	t.Parallel()
	_, db := testenv.Database(t)
	before := testenv.Describe(t, db)
	require.ErrorIs(t, withFiles(t, db, makeNotes).Run(t.Context()), service.ErrNotMigrated)
	assert.Equal(t, before, testenv.Describe(t, db))

	require.NoError(t, withFiles(t, db, makeNotes).Migrate(t.Context()))
	next := withFiles(t, db, makeNotes, "ALTER TABLE notes ADD n int;")
	require.ErrorContains(t, next.Run(t.Context()), "2_step.sql of module_notes has not been applied")

	require.NoError(t, next.Migrate(t.Context()))
	testenv.Exec(t, db, `INSERT INTO millrace_migrations (name) VALUES ('millrace_of_a_later_release')`)
	run(t, withFiles(t, db, makeNotes))
}

func TestReplicasMigrateInTurnOnAnOwnersPoolBehindASmallPooler(t *testing.T) {
	t.Parallel()
	// These options are what each driver needs behind a pooler.
	for driver, option := range map[string]string{"postgres": "binary_parameters=yes", "pgx": "default_query_exec_mode=exec"} {
		t.Run(driver, func(t *testing.T) {
			t.Parallel()
			direct := testenv.Own(t, embedded.Postgres).URL // An index that is built concurrently waits for every transaction in its database.
			db, err := sql.Open(driver, testenv.WithOption(testenv.PgBouncer(t, direct, "default_pool_size = 2"), option))
			require.NoError(t, err)
			defer db.Close()

			var replicas sync.WaitGroup
			for range 3 {
				svc := withFiles(t, db, makeNotes, indexNotes)
				replicas.Go(func() { assert.NoError(t, svc.Migrate(t.Context())) })
			}
			replicas.Wait()
			assert.Equal(t, "5s", testenv.Value[string](t, db, `SELECT waited FROM notes`), "a migration's wait for a lock has no limit")
			assert.Equal(t, "0", testenv.Value[string](t, db, `SHOW lock_timeout`))
			assert.Zero(t, testenv.Value[int](t, db, `SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'`))
		})
	}
}
