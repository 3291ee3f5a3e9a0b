package testenv

import (
	"database/sql"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib" // It registers "pgx".
	_ "github.com/lib/pq"              // It registers "postgres".
	"github.com/stretchr/testify/require"
)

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
