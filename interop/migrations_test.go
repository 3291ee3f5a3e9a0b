package interop

import (
	"context"
	"database/sql"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/golang-migrate/migrate/v4"
	_ "github.com/golang-migrate/migrate/v4/database/pgx/v5"
	_ "github.com/golang-migrate/migrate/v4/database/postgres"
	_ "github.com/golang-migrate/migrate/v4/source/file"
	"github.com/golang-migrate/migrate/v4/source/iofs"
	"github.com/pressly/goose/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/testenv"
)

// A tool applies the files in the folder migrations, and keeps its own record of them.
type tool func(t *testing.T, databaseURL string, files fs.FS) error

var tools = map[string]tool{
	"golang-migrate": func(_ *testing.T, url string, files fs.FS) error { return withGolangMigrate(url, files) },
	"golang-migrate on pgx, from a copy": func(t *testing.T, url string, files fs.FS) error {
		m, err := migrate.New("file://"+copyOf(t, files), strings.Replace(url, "postgres://", "pgx5://", 1))
		require.NoError(t, err)
		defer m.Close()
		if err := m.Up(); !errors.Is(err, migrate.ErrNoChange) {
			return err
		}
		return nil
	},
	"goose": withGoose,
	"psql": func(t *testing.T, url string, files fs.FS) error {
		paths, err := filepath.Glob(filepath.Join(copyOf(t, files), "*.sql"))
		require.NoError(t, err)
		server, _, _ := strings.Cut(url, "?")
		psql := exec.CommandContext(t.Context(), "psql", "-X", "-v", "ON_ERROR_STOP=1", server)
		psql.Env = append(os.Environ(), "PGOPTIONS=-c search_path="+testenv.Value[string](t, testenv.Open(t, url), `SELECT current_schema()`))
		for _, path := range paths {
			psql.Args = append(psql.Args, "-f", path)
		}
		if output, err := psql.CombinedOutput(); err != nil {
			return errors.Join(err, errors.New(string(output)))
		}
		return nil
	},
}

// withGolangMigrate has the code of docs/migrations.md.
func withGolangMigrate(databaseURL string, files fs.FS) error {
	source, err := iofs.New(files, "migrations")
	if err != nil {
		return err
	}
	m, err := migrate.NewWithSourceInstance("iofs", source, databaseURL+"&x-migrations-table=millrace_versions")
	if err != nil {
		return err
	}
	defer m.Close()
	if err := m.Up(); !errors.Is(err, migrate.ErrNoChange) {
		return err
	}
	return nil
}

func withGoose(t *testing.T, url string, files fs.FS) error {
	db, err := sql.Open("postgres", url)
	require.NoError(t, err)
	defer db.Close()
	folder, err := fs.Sub(files, "migrations")
	require.NoError(t, err)
	provider, err := goose.NewProvider(goose.DialectPostgres, db, folder)
	require.NoError(t, err)
	_, err = provider.Up(t.Context())
	return err
}

func copyOf(t *testing.T, files fs.FS) string {
	folder := t.TempDir()
	require.NoError(t, os.CopyFS(folder, files))
	return filepath.Join(folder, "migrations")
}

func eachTool(t *testing.T, test func(t *testing.T, apply tool)) {
	t.Parallel()
	for name, apply := range tools {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if _, err := exec.LookPath("psql"); err != nil && name == "psql" {
				t.Skip(err)
			}
			test(t, apply)
		})
	}
}

func coreOn(t *testing.T, db *sql.DB, modules ...handlers.Module) *service.Service {
	svc, err := service.New(service.Config{Name: "billing", DB: db, BrokerURL: "sql://", Modules: modules})
	require.NoError(t, err)
	t.Cleanup(svc.Close)
	return svc
}

// coreTables describes our tables, without those of any tool.
func coreTables(t *testing.T, db *sql.DB) (lines []string) {
	for _, line := range testenv.Describe(t, db) {
		ours := strings.HasPrefix(line, "millrace_") || strings.HasPrefix(line, "processed_messages")
		if ours && !strings.HasPrefix(line, "millrace_versions") {
			lines = append(lines, line)
		}
	}
	return lines
}

func TestATeamsToolAndMigrateAgreeInAnyOrder(t *testing.T) {
	_, reference := testenv.Database(t)
	require.NoError(t, coreOn(t, reference).Migrate(t.Context()))
	want := coreTables(t, reference)

	eachTool(t, func(t *testing.T, apply tool) {
		for _, order := range []string{"tool tool migrate", "migrate tool tool", "together"} {
			url, db := testenv.Database(t)
			svc := coreOn(t, db)
			byTool := func() { assert.NoError(t, apply(t, url, service.Migrations), order) }
			byMigrate := func() { assert.NoError(t, svc.Migrate(t.Context()), order) }
			together := func() {
				var both sync.WaitGroup
				both.Go(byTool)
				both.Go(byMigrate)
				both.Wait()
			}
			for step := range strings.FieldsSeq(order) {
				map[string]func(){"tool": byTool, "migrate": byMigrate, "together": together}[step]()
			}
			assert.Equal(t, want, coreTables(t, db), order)
		}
	})
}

func claim(ctx context.Context, t *testing.T, db *sql.DB, id string) (fresh bool) {
	tx, err := db.BeginTx(ctx, nil)
	require.NoError(t, err)
	defer tx.Rollback()
	claimed, err := idempotency.Claim(ctx, tx, "charge", idempotency.Marker{ID: id})
	require.NoError(t, err)
	require.NoError(t, tx.Commit())
	return claimed[0]
}

func TestATeamMovesFromTheMiddlewareToTheWholeOnTheSameMarkers(t *testing.T) {
	referenceURL, reference := testenv.Database(t)
	require.NoError(t, withGolangMigrate(referenceURL, service.Migrations))
	want := coreTables(t, reference)

	eachTool(t, func(t *testing.T, apply tool) {
		url, db := testenv.Database(t)
		require.NoError(t, apply(t, url, idempotency.Migrations))
		require.True(t, claim(t.Context(), t, db, "1"))

		require.NoError(t, apply(t, url, service.Migrations))
		require.Equal(t, want, coreTables(t, db), "the tool has passed over a file")

		charged := make(chan float64, 2)
		charge := handlers.Plain("charge", "orders", func(_ context.Context, _ *handlers.Tx, e Counter) error {
			charged <- e.Value
			return nil
		})
		renamed := handlers.Plain("bill", "orders", func(context.Context, *handlers.Tx, Counter) error { return nil })
		svc := coreOn(t, db, handlers.Module{Name: "billing", Consumers: []handlers.Consumer{renamed}})
		require.NoError(t, svc.Migrate(t.Context()))
		require.ErrorContains(t, svc.Run(t.Context()), `RenamedFrom: "charge"`)

		svc = coreOn(t, db, handlers.Module{Name: "billing", Consumers: []handlers.Consumer{charge}})
		require.NoError(t, svc.Declare(t.Context()))
		for _, id := range []string{"1", "2"} {
			msg := message.NewMessage(id, []byte(`{"value":`+id+`}`))
			msg.Metadata.Set("name", "Counter") // This is how Watermill's cqrs sends it.
			require.NoError(t, svc.Parts().Brokers[0].Publish("orders", msg))
		}
		ctx, stop := context.WithCancel(t.Context())
		ended := make(chan error)
		go func() { ended <- svc.Run(ctx) }()
		assert.EqualValues(t, 2, testenv.Receive(t, charged))
		stop()
		require.NoError(t, <-ended)
		assert.Empty(t, charged)
	})
}

func TestTheMiddlewareOf500f22bIsUpgradedByAnyTool(t *testing.T) {
	released := testenv.ReleasedSchemas(t, "500f22b")[0].Files
	eachTool(t, func(t *testing.T, apply tool) {
		url, db := testenv.Database(t)
		require.NoError(t, withGoose(t, url, released))
		testenv.Exec(t, db, `INSERT INTO processed_messages (consumer, message_id) VALUES ('charge', '1')`)

		require.NoError(t, apply(t, url, idempotency.Migrations))
		assert.False(t, claim(t.Context(), t, db, "1"))
		assert.True(t, claim(t.Context(), t, db, "2"))
	})
}

func TestAnyToolRefusesToRenameTablesThatAreInUse(t *testing.T) {
	released := testenv.ReleasedSchemas(t, "500f22b")
	eachTool(t, func(t *testing.T, apply tool) {
		url, db := testenv.Database(t)
		require.NoError(t, testenv.Migrate(t.Context(), url, false, released...))
		before := coreTables(t, db)
		ctx, stop := context.WithCancel(t.Context())
		var relay sync.WaitGroup
		relay.Go(func() {
			for ctx.Err() == nil {
				_, _ = db.ExecContext(t.Context(), `SELECT pg_sleep(0.1), count(*) FROM outbox`)
			}
		})

		assert.ErrorContains(t, apply(t, url, service.Migrations), "nothing was changed. Stop every replica")
		stop()
		relay.Wait()
		assert.Equal(t, before, coreTables(t, db))
	})
}
