package connect

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These tests only parse. They connect to nothing.

func sslModes(t *testing.T, url string) string {
	a, err := parseURL(url)
	require.NoError(t, err, url)
	var modes []string
	for _, host := range a.hosts {
		modes = append(modes, string(host.SSLMode))
	}
	return strings.Join(modes, " ")
}

func TestTLSIsRequiredBeyondThisMachine(t *testing.T) {
	for url, want := range map[string]string{
		"postgres://db.test/d":                                     "require",
		"host=192.0.2.1":                                           "require",
		"host=localhost hostaddr=192.0.2.1":                        "require",
		"postgres://localhost.test/d":                              "require",
		"postgres://db.test/d?sslmode=disable":                     "disable",
		"postgres://LOCALHOST/d":                                   "prefer",
		"postgres://127.0.0.2/d":                                   "prefer",
		"postgres://[::1]:5432/d":                                  "prefer",
		"postgres:///d?host=/run/postgresql":                       "disable",
		"postgres://localhost:1,db.test:2/d":                       "prefer require",
		"postgres://localhost,db.test/d?load_balance_hosts=random": "require",
		"host=db.test,/run/postgresql sslmode=verify-full":         "verify-full disable",
	} {
		assert.Equal(t, want, sslModes(t, url), url)
	}
	_, err := parseURL("host=/run/postgresql,db.test sslmode=verify-full")
	assert.ErrorContains(t, err, "socket", "the driver would turn TLS off for both")

	t.Setenv("PGSSLMODE", "disable")
	assert.Equal(t, "disable", sslModes(t, "postgres://db.test/d"))
}

func FuzzDatabaseURL(f *testing.F) {
	for _, seed := range []string{
		"postgres://u:p@h1:1,[::1]:2/d?sslmode=require", "host=/s,h port=1,2", `options='-c a=b\\ c --d-e=f g' search_path='"a,b", $user'`,
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, url string) {
		a, err := parseURL(url)
		if err != nil {
			return
		}
		require.NotEmpty(t, a.hosts)
		for _, host := range a.hosts {
			require.NotEmpty(t, host.SSLMode)
			if host.SSLMode == "prefer" && !strings.ContainsAny(url, `%\`) && !strings.Contains(url, "prefer") {
				require.False(t, isRemote(host), "%s may get plain text", host.Host)
			}
		}
		a.settings.script("SET")
	})
}
