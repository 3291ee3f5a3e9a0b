package pgxdb_test

import (
	"net/url"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/drivers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

// The rest of what a pool promises is tested in internal/connect, which scripts/drivers.sh runs on pgx.

func divideByZero(t *testing.T, url string) error {
	db, err := drivers.Open(url, drivers.Options{})
	if err != nil {
		return err
	}
	defer db.Close()
	_, err = db.ExecContext(t.Context(), `SELECT 1/0`)
	return postgres.Explain(err)
}

func TestTheURLChoosesTheDriver(t *testing.T) {
	t.Parallel()
	address := testenv.URL(t, "postgres")
	assert.ErrorAs(t, divideByZero(t, address+"&driver=pgx"), new(*pgconn.PgError))
	assert.ErrorAs(t, divideByZero(t, address+"&driver=pq"), new(*pq.Error))
	assert.ErrorContains(t, divideByZero(t, address+"&driver=mysql"), "write driver=pgx")
}

func TestPgxIsToldAllThatTheURLSays(t *testing.T) {
	t.Parallel()
	server, err := url.Parse(testenv.Own(t, embedded.Postgres).URL) // It has no TLS.
	require.NoError(t, err)
	user, dead := "postgres://"+server.User.String()+"@", embedded.FreeAddr()
	const connected = "division by zero"
	for address, want := range map[string]string{
		user + dead + "," + server.Host + "/postgres?load_balance_hosts=random":           connected,
		user + dead + "," + server.Host + "/postgres?target_session_attrs=prefer-standby": connected,
		user + "db.invalid:" + server.Port() + "/postgres?hostaddr=127.0.0.1":             connected,

		user + server.Host + "/postgres?sslmode=require":                            "sslmode=disable",
		user + server.Host + "/postgres?sslmode=verify-full&sslrootcert=/no/ca.pem": "/no/ca.pem",
		user + server.Host + "/postgres?sslinline=true":                             "in files",
		"postgres://postgres:hunter%272@" + server.Host + "/postgres?":              "the password",

		"postgres://postgres:a%27hunter@" + server.Host + "/postgres?sslmode=verify-ca&sslrootcert=/no/ca.pem": "/no/ca.pem",
	} {
		err := divideByZero(t, address+"&driver=pgx")
		require.ErrorContains(t, err, want, address)
		assert.NotContains(t, err.Error(), "hunter")
	}
}
