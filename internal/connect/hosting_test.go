package connect_test

import (
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/drivers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

func parse(t *testing.T, raw string) *url.URL {
	u, err := url.Parse(raw)
	require.NoError(t, err)
	return u
}

// tryURL returns the error from opening a pool and connecting.
func tryURL(t *testing.T, url string, o drivers.Options) error {
	db, err := drivers.Open(url, o)
	if err != nil {
		return err
	}
	defer db.Close()
	return db.PingContext(t.Context())
}

func TestURLsAsProvidersHandThemOut(t *testing.T) {
	t.Parallel()
	plain := testenv.URL(t, "postgres")
	host := parse(t, plain).Host
	for _, given := range []string{
		plain + "&channel_binding=prefer&gssencmode=disable&keepalives=1&keepalives_idle=30",
		plain + "&pgbouncer=true&connection_limit=1&supa=base-pooler.x\n",
		strings.Replace(plain, host, embedded.FreeAddr()+","+host, 1),
	} {
		assert.NoError(t, tryURL(t, given, drivers.Options{}), given)
	}
	for option, advice := range map[string]string{
		"channel_binding=require": "channel_binding", "gssencmode=require": "gssencmode",
		"sslaccept=strict": `"sslaccept".*remove that option`, "connect_timeout=soon": "connect_timeout",
	} {
		assert.Regexp(t, advice, tryURL(t, plain+"&"+option, drivers.Options{}))
	}
}

func TestAVariableThatTheDriverRefusesIsNamed(t *testing.T) {
	t.Setenv("PGCHANNELBINDING", "require")
	_, err := drivers.Open("postgres://localhost/db", drivers.Options{})
	assert.ErrorContains(t, err, "PGCHANNELBINDING")
}

func TestAPoolFindsThePrimaryAmongItsHosts(t *testing.T) {
	t.Parallel()
	primary, standby := testenv.Replicated(t)
	for _, option := range []string{"", "&target_session_attrs=read-write"} {
		err := tryURL(t, standby.URL+option, drivers.Options{Primary: true})
		require.ErrorIs(t, err, postgres.ErrReadOnly)
		require.False(t, postgres.IsRefused(err))
	}
	_, err := open(t, standby.URL, drivers.Options{}).BeginTx(t.Context(), nil)
	require.True(t, postgres.IsTransient(err), "got %v", err)

	both := parse(t, standby.URL)
	both.Host += "," + parse(t, primary.URL).Host
	db := open(t, both.String(), drivers.Options{Primary: true})
	const port = `SELECT current_setting('port')`
	assert.Equal(t, parse(t, primary.URL).Port(), testenv.Value[string](t, db, port))
	primary.Crash()
	require.NoError(t, standby.Promote(t.Context()))
	testenv.AwaitValue(t, db, parse(t, standby.URL).Port(), port)
}
