package process_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
)

func metric(t *testing.T, r replica, series string) (value int) {
	_, rest, _ := strings.Cut(fetch(t, "GET", r.admin+"/metrics"), series+" ")
	_, _ = fmt.Sscan(rest, &value)
	return value
}

func TestTokensGuardAllButTheHealthRoutes(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.settings.APIToken, f.settings.AdminToken, f.settings.MetricsToken = "api", "admin", "scraper"
	r := f.start()
	assert.Regexp(t, "^200", fetch(t, "GET", r.api+"/healthz"))
	assert.Regexp(t, "^401", fetch(t, "GET", r.api+"/anything", "Authorization: Bearer admin"))
	assert.Regexp(t, "^404", fetch(t, "GET", r.api+"/anything", "Authorization: Bearer api"))
	assert.Regexp(t, "^200", fetch(t, "GET", r.admin+"/metrics", "Authorization: Bearer scraper"))
	for _, request := range []string{"GET /", "GET /debug/pprof/", "GET /metrics/../actions", "POST /dead-letters/discard"} {
		method, path, _ := strings.Cut(request, " ")
		assert.Regexp(t, "^401", fetch(t, method, r.admin+path, "Authorization: Bearer scraper"), request)
	}
	for _, path := range []string{"/", "/metrics", "/debug/pprof/", "/style.css"} {
		assert.Regexp(t, "(?s)^401.*Log in", fetch(t, "GET", r.admin+path, "Authorization: Bearer api", "Cookie: millrace_session=9999999999.00"))
		assert.Regexp(t, "^200", fetch(t, "GET", r.admin+path, "Authorization: Bearer admin"))
	}
}

func TestTheConsoleRefusesOtherSites(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	r := f.start()
	testenv.Exec(t, f.db, `INSERT INTO millrace_dead_letters (consumer, reason) VALUES ('first', 'a reason')`)
	discard := r.admin + "/dead-letters/1/discard"
	assert.Regexp(t, "^403", fetch(t, "GET", r.admin, "Host: other.example"))
	assert.Regexp(t, "^403", fetch(t, "POST", discard, "Origin: https://other.example"))
	assert.Regexp(t, "^403", fetch(t, "POST", discard, "Sec-Fetch-Site: same-site"))
	assert.Regexp(t, "^405", fetch(t, "GET", discard))
	assert.Regexp(t, "(?s)^200.*Discarded", fetch(t, "POST", discard))
	assert.Regexp(t, "^404", fetch(t, "POST", discard))
}

func TestEveryAlertHasItsMetricAndItsRunbookEntry(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	r := f.start()
	f.send(1)
	f.awaitOnce()
	fetch(t, "GET", r.api+"/nowhere")
	rules, rulesErr := os.ReadFile("../../deploy/alerts.yml")
	runbook, runbookErr := os.ReadFile("../../docs/runbook.md")
	require.NoError(t, errors.Join(rulesErr, runbookErr))
	alerts := regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(string(rules), -1)
	require.NotEmpty(t, alerts)
	for _, alert := range alerts {
		assert.Contains(t, string(runbook), "### "+alert[1]+"\n")
	}
	for _, name := range regexp.MustCompile(`millrace_\w+`).FindAllString(string(rules)+string(runbook), -1) {
		if isTable := testenv.Value[bool](t, f.db, `SELECT to_regclass($1) IS NOT NULL`, name); !isTable {
			awaitPage(t, r.admin+"/metrics", "\n"+name)
		}
	}
}

var unredirected = http.Client{CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}

func TestTheLoginLeadsOnlyToThisConsole(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.settings.AdminToken = "secret"
	r := f.start()
	for next, want := range map[string]string{
		"/dead-letters?cause=a+b": "/dead-letters?cause=a+b",
		"//other.example":         "/",
		`/\other.example`:         "/",
		"https://other.example":   "/",
	} {
		response, err := unredirected.PostForm(r.admin+"/login?next="+url.QueryEscape(next), url.Values{"token": {"secret"}})
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		assert.Equal(t, want, response.Header.Get("Location"))
	}
}

func TestACookieEndsWithItsLogOutOnEveryReplica(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.settings.AdminToken = "secret"
	database := f.proxyDatabase()
	r, other := f.start(), f.start()
	logIn := func() (cookie string) {
		response, err := unredirected.PostForm(r.admin+"/login", url.Values{"token": {"secret"}})
		require.NoError(t, cmp.Or(err, response.Body.Close()))
		return "Cookie: millrace_session=" + response.Cookies()[0].Value
	}
	const host = "Host: console.test" // One name leads to both replicas.
	mine, theirs := logIn(), logIn()
	assert.Regexp(t, "^200", fetch(t, "GET", other.admin+"/actions", host, mine))
	fetch(t, "POST", r.admin+"/logout", host, mine)
	testenv.AwaitValue(t, f.db, 1, `SELECT count(*) FROM millrace_operator_logouts`)
	for _, down := range []bool{false, true} {
		for _, replica := range []replica{r, other} {
			awaitStatus := func(status, cookie string) {
				testenv.Await(t, func() error {
					if got := fetch(t, "GET", replica.admin+"/style.css", host, cookie); !strings.HasPrefix(got, status) {
						return errors.New(got)
					}
					return nil
				})
			}
			database.SetDown(down)
			awaitStatus("401", mine)
			awaitStatus("200", theirs)
		}
	}
}

func TestRequestsAreCountedAndTimedByRouteAndStatus(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.settings.APIToken = "api"
	f.extra.Routes = []handlers.Route{handlers.Get("/things/{id}", func(_ context.Context, _ handlers.SQL, r *http.Request) (string, error) {
		if r.PathValue("id") == "bad" {
			return "", errors.New("a bug")
		}
		return "ok", nil
	})}
	r := f.start()
	for _, path := range []string{"/things/1", "/things/2", "/things/bad", "/nowhere"} {
		fetch(t, "GET", r.api+path, "Authorization: Bearer api")
	}
	fetch(t, "GET", r.api+"/things/3")
	for series, want := range map[string]string{
		`{route="GET /things/{id}",status="200"}`: "2", `{route="GET /things/{id}",status="500"}`: "1",
		`{route="GET /things/{id}",status="401"}`: "1", `{route="none",status="404"}`: "1",
	} {
		awaitPage(t, r.admin+"/metrics", "millrace_http_requests_total"+series+" "+want+"\n")
		awaitPage(t, r.admin+"/metrics", "millrace_http_request_seconds_count"+series+" "+want+"\n")
	}
}
