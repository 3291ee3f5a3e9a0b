package connect_test

import (
	"database/sql"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/drivers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

func TestCommitsAreDurableUnlessTheURLAsksOtherwise(t *testing.T) {
	t.Parallel()
	url := testenv.Own(t, embedded.Postgres).URL
	admin := testenv.Open(t, url)
	level := func(url string, pooler bool) string {
		return testenv.Value[string](t, open(t, url, drivers.Options{Pooler: pooler}), `SHOW synchronous_commit`)
	}
	for byDefault, want := range map[string]string{"off": "on", "local": "on", "remote_write": "remote_write", "remote_apply": "remote_apply"} {
		testenv.Exec(t, admin, `ALTER DATABASE postgres SET synchronous_commit = `+byDefault)
		for _, pooler := range []bool{false, true} {
			assert.Equal(t, want, level(url, pooler), byDefault)
			assert.Equal(t, "off", level(url+"&synchronous_commit=off", pooler))
			assert.Equal(t, "off", level(url+"&options=-c%20synchronous_commit%3Doff", pooler))
		}
	}
}

func TestAnErrorThatWillRecurIsNoOutage(t *testing.T) {
	t.Parallel()
	db := open(t, testenv.URL(t, "postgres"), drivers.Options{})
	for statement, text := range map[string]string{
		`SET LOCAL temp_file_limit = 0; SET LOCAL work_mem = 64; SELECT count(*) FROM generate_series(1, 100000)`: "temp_file_limit",

		`LOAD 'no_such_library'`:                     "no_such_library",
		`DO $$ BEGIN RAISE SQLSTATE '40002'; END $$`: "40002",
	} {
		_, err := db.ExecContext(t.Context(), statement)
		require.ErrorContains(t, err, text)
		assert.False(t, postgres.IsTransient(err), "got %v", err)
	}
	for _, code := range []string{"53100", "53200", "53300", "40001", "40P01", "58030"} {
		_, err := db.ExecContext(t.Context(), `DO $$ BEGIN RAISE SQLSTATE '`+code+`'; END $$`)
		assert.True(t, postgres.IsTransient(err), "got %v", err)
	}

	tx, err := db.BeginTx(t.Context(), &sql.TxOptions{ReadOnly: true})
	require.NoError(t, err)
	defer tx.Rollback()
	_, err = tx.ExecContext(t.Context(), `CREATE TABLE never ()`)
	require.ErrorContains(t, err, "read-only")
	assert.False(t, postgres.IsTransient(err), "the transaction asked to be read-only")
}

func TestAServerWithoutTLSIsRefusedWithAdvice(t *testing.T) {
	t.Parallel()
	u := parse(t, testenv.Own(t, embedded.Postgres).URL)
	u.RawQuery = ""
	require.NoError(t, tryURL(t, u.String(), drivers.Options{}), "it is on loopback")
	err := tryURL(t, u.String()+"?sslmode=require", drivers.Options{})
	assert.True(t, postgres.IsRefused(err))
	assert.ErrorContains(t, postgres.Explain(err), "sslmode=disable")
}
