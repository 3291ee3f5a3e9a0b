package app_test

import (
	"context"
	"database/sql"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

// checkedModule has the migrations of TEST_MIGRATIONS, and a route for each path in TEST_ROUTES.
func checkedModule() handlers.Module {
	files := fstest.MapFS{}
	for file := range strings.SplitSeq(os.Getenv("TEST_MIGRATIONS"), "|") {
		name, text, _ := strings.Cut(file, ":")
		files["migrations/"+name+".sql"] = &fstest.MapFile{Data: []byte("-- +goose Up\n" + text)}
	}
	m := handlers.Module{Name: "checked", Migrations: files}
	for path := range strings.FieldsSeq(os.Getenv("TEST_ROUTES")) {
		m.Routes = append(m.Routes, handlers.Get(path, func(context.Context, handlers.SQL, *http.Request) (int, error) { return 1, nil }))
	}
	return m
}

func init() { programs["checked"] = checkedModule }

const notesMigration = `002_notes:CREATE TABLE notes (id serial, body text);
	CREATE FUNCTION shout(text) RETURNS text LANGUAGE sql AS 'SELECT upper($1)';`

func newChecked(t *testing.T) (shell, *sql.DB) {
	s, db := newShell(t, "sql://")
	s = s.with("TEST_MODULE=checked", "TEST_MIGRATIONS="+notesMigration, "HTTP_ADDR=127.0.0.1:0", "ADMIN_ADDR=127.0.0.1:0")
	return s, db
}

func (s shell) withMigration(file string) shell {
	return s.with("TEST_MIGRATIONS=" + notesMigration + "|" + file)
}

func TestCheckFailsOnWhatServeExitsOn(t *testing.T) {
	t.Parallel()
	s, db := newChecked(t)
	s.run("", "migrate")
	testenv.Exec(t, db, `INSERT INTO notes (body) VALUES ('a'), ('a')`)
	for cause, broken := range map[string]shell{
		"out-of-order":                  s.withMigration("001_late:SELECT 1;"),
		"duplicate migration version":   s.withMigration("002_twin:SELECT 1;"),
		"missing semicolon":             s.withMigration("003_cut:SELECT 1"),
		"syntax error":                  s.withMigration("003_typo:CREATE TABEL t ();"),
		"already exists":                s.withMigration("003_again:CREATE TABLE notes ();"),
		"could not create unique index": s.withMigration("003_unique:CREATE UNIQUE INDEX ON notes (body);"),
		"there is no consumer":          s.with("CONSUMERS=nobody"),
		"register routes":               s.with("TEST_ROUTES=/a /a"),
		"API_TOKEN must be set":         s.with("HTTP_ADDR=:0"),
		"ADMIN_ADDR must be host:port":  s.with("ADMIN_ADDR=8081"),
		"must be http/protobuf":         s.with("OTEL_TRACES_EXPORTER=otlp", "OTEL_EXPORTER_OTLP_PROTOCOL=grpc"),
	} {
		t.Run(cause, func(t *testing.T) {
			broken.t = t
			assert.Regexp(t, "FAIL .*"+cause, broken.fail("", "check"))
			assert.Contains(t, broken.fail("", "serve"), cause)
		})
	}
}

func TestCheckChangesNothingAndNamesWhatItDidNotTry(t *testing.T) {
	t.Parallel()
	s, db := newChecked(t)
	state := func() string {
		return testenv.Value[string](t, db, `
			SELECT concat((SELECT array_agg(relname ORDER BY relname) FROM pg_class WHERE relnamespace = current_schema()::regnamespace),
			              (SELECT array_agg(last_value ORDER BY sequencename) FROM pg_sequences WHERE schemaname = current_schema()))`)
	}
	before := state()
	s.run("", "check")
	assert.Equal(t, before, state())

	s.run("", "migrate")
	before = state()
	assert.Regexp(t, `ok +.*migration`, s.withMigration("003_more:CREATE TABLE more ();").run("", "check"))
	for _, text := range []string{
		"CREATE TABLE more (); COMMIT;",
		"SELECT setval('notes_id_seq', 100);",
		"-- +goose NO TRANSACTION\nCREATE INDEX CONCURRENTLY IF NOT EXISTS by_body ON notes (body);",
	} {
		assert.Regexp(t, `skip +.*003_more.sql`, s.withMigration("003_more:"+text).run("", "check"))
	}
	busy, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	defer busy.Rollback()
	_, err = busy.ExecContext(t.Context(), `LOCK notes IN ROW EXCLUSIVE MODE`)
	require.NoError(t, err)
	assert.Regexp(t, `skip +.*003_more.sql.*lock`, s.withMigration("003_more:ALTER TABLE notes ADD n int;").run("", "check"))
	assert.Equal(t, before, state())

	readOnly := s.with("DATABASE_URL=" + s.setting("DATABASE_URL") + "&default_transaction_read_only=on")
	assert.Regexp(t, `skip +.*this build may follow`, readOnly.fail("", "check"))
}

func TestCheckFindsARoleThatLacksARight(t *testing.T) {
	t.Parallel()
	owner, db := newChecked(t)
	owner.run("", "migrate")
	role, schema := testenv.Name(), testenv.Value[string](t, db, `SELECT current_schema()`)
	names := strings.NewReplacer("$role", role, "$schema", schema)
	const grantAll = `
		GRANT USAGE ON SCHEMA $schema TO $role;
		GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA $schema TO $role;
		GRANT USAGE ON SEQUENCE notes_id_seq TO $role;
		GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA $schema TO $role;
		ALTER TABLE notes DISABLE ROW LEVEL SECURITY;`
	testenv.Exec(t, db, names.Replace(`CREATE USER $role PASSWORD 'secret';`+grantAll))
	t.Cleanup(func() {
		_, err := db.Exec(names.Replace(`DROP OWNED BY $role; DROP USER $role`))
		assert.NoError(t, err)
	})
	address, err := url.Parse(owner.setting("DATABASE_URL"))
	require.NoError(t, err)
	address.User = url.UserPassword(role, "secret")
	s := owner.with("DATABASE_URL=" + address.String())
	s.run("", "check")

	for revoke, fault := range map[string]string{
		`REVOKE INSERT ON notes FROM $role`:                                "lacks INSERT on the table notes",
		`REVOKE UPDATE ON millrace_provider_calls FROM $role`:              "lacks UPDATE on the table millrace_provider_calls",
		`REVOKE SELECT ON millrace_migrations FROM $role`:                  "millrace_migrations",
		`REVOKE USAGE ON SEQUENCE notes_id_seq FROM $role`:                 "lacks USAGE on the sequence notes_id_seq",
		`REVOKE ALL ON FUNCTION shout FROM $role, PUBLIC`:                  "lacks EXECUTE on the function shout",
		`REVOKE ALL ON FUNCTION millrace_prune_horizon FROM $role, PUBLIC`: "lacks EXECUTE on the function millrace_prune_horizon",
		`ALTER TABLE notes ENABLE ROW LEVEL SECURITY -- for nothing`:       "policy on the table notes",
	} {
		t.Run(fault, func(t *testing.T) {
			testenv.Exec(t, db, names.Replace(revoke))
			defer testenv.Exec(t, db, names.Replace(grantAll))
			assert.Regexp(t, "FAIL .*"+fault, shell{t, s.env}.fail("", "check"))
		})
	}

	t.Run("pending", func(t *testing.T) {
		s := shell{t, s.env}
		assert.Regexp(t, `FAIL .*003_more.sql.*run migrate`, s.withMigration("003_more:CREATE TABLE more ();").fail("", "check"))
		testenv.Exec(t, db, names.Replace(`GRANT CREATE ON SCHEMA $schema TO $role`))
		s.withMigration("003_more:CREATE TABLE more ();").run("", "check")
		for _, text := range []string{"ALTER TABLE notes ADD n int;", "-- +goose NO TRANSACTION\nCREATE INDEX CONCURRENTLY ON notes (body);"} {
			assert.Regexp(t, `FAIL .*003_more.sql.*run migrate`, s.withMigration("003_more:"+text).fail("", "check"))
		}
	})

	// Another program's table, and one that a migration makes append-only, are no faults.
	const appendOnly = "003_keep:REVOKE UPDATE, DELETE ON notes FROM PUBLIC;"
	owner.withMigration(appendOnly).run("", "migrate")
	testenv.Exec(t, db, names.Replace(`CREATE TABLE consumer_complaints (); REVOKE UPDATE, DELETE ON notes FROM $role`))
	assert.Regexp(t, `note .*consumer_complaints`, s.withMigration(appendOnly).run("", "check"))
	s.withMigration(appendOnly).serve()
}
