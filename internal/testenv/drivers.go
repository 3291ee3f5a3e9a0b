package testenv

import (
	"database/sql"
	"os"
	"strings"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib" // It registers "pgx".
	_ "github.com/lib/pq"              // It registers "postgres".
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/pgxdb"
	"example.com/millrace/internal/drivers"
)

// TEST_DRIVER chooses the pool for every URL that names no driver, in this process and in the test's
// child processes. Those named "plain" are an owner's, which have nothing of ours in them.
func init() {
	switch name := os.Getenv("TEST_DRIVER"); name {
	case "", "pq":
	case "pgx":
		drivers.Default = pgxdb.Open
	case "plain-pq":
		drivers.Default = plain("postgres", "")
	case "plain-pgx":
		drivers.Default = plain("pgx", "")
	case "plain-exec-pgx": // This is the mode that an owner needs behind a pooler. It sends no parameter's type.
		drivers.Default = plain("pgx", "&default_query_exec_mode=exec")
	default:
		panic("TEST_DRIVER is " + name + "; set it to pq, pgx, plain-pq, plain-pgx or plain-exec-pgx")
	}
}

// noteDriver keeps go test from giving one driver the cached result of another. It notes only the variables that are read during a test.
func noteDriver() { _ = os.Getenv("TEST_DRIVER") }

// OnPgx reports whether TEST_DRIVER asks for pgx.
func OnPgx() bool { return strings.HasSuffix(os.Getenv("TEST_DRIVER"), "pgx") }

func plain(driver, options string) func(string, drivers.Options) (*sql.DB, error) {
	return func(url string, o drivers.Options) (*sql.DB, error) {
		db, err := sql.Open(driver, url+options)
		if err == nil {
			db.SetMaxOpenConns(o.Size)
			db.SetMaxIdleConns(o.Size)
		}
		return db, err
	}
}

// EachPlainDriver runs test on lib/pq and on pgx, in parallel. open returns a pool as an owner would open it, with nothing of ours in it.
func EachPlainDriver(t *testing.T, test func(t *testing.T, open func(url string) *sql.DB)) {
	t.Parallel()
	for name, driver := range map[string]string{"pq": "postgres", "pgx": "pgx"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, func(url string) *sql.DB {
				db, err := sql.Open(driver, url)
				require.NoError(t, err)
				t.Cleanup(func() { db.Close() })
				return db
			})
		})
	}
}
