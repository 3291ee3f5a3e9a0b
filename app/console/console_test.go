package console_test

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"html"
	"html/template"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/console"
	"example.com/millrace/app/operator"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/internal/testenv/browsertest"
	_ "example.com/millrace/pubsub/sqlbroker"
)

const token = "secret"

// refunds is a module's page, with a form.
var refunds = handlers.Page{Path: "refunds", Title: "Refunds & more", Render: func(r *http.Request, db *sql.DB) (template.HTML, error) {
	if r.FormValue("panic") != "" {
		panic("a <bug>")
	}
	var letters int
	err := db.QueryRowContext(r.Context(), `SELECT count(*) FROM millrace_dead_letters`).Scan(&letters)
	return template.HTML(fmt.Sprintf(`<form method="post"><button id="count">%s of %d</button></form>`, r.Method, letters)), err
}}

// newOperator is that of a service which is not running, and has a dead letter, a waiting key and a timer.
func newOperator(t *testing.T, name string, pages ...handlers.Page) (*operator.Operator, *sql.DB) {
	_, db := testenv.Database(t)
	module := handlers.Module{Name: "orders", Pages: pages, Consumers: []handlers.Consumer{handlers.Plain("place", "in", place)}}
	svc, err := service.New(service.Config{Name: name, DB: db, BrokerURL: "sql://", Modules: []handlers.Module{module, console.Module()}})
	require.NoError(t, err)
	t.Cleanup(svc.Close)
	require.NoError(t, svc.Migrate(t.Context()))
	testenv.Exec(t, db, `
		INSERT INTO millrace_dead_letters (consumer, message_id, reason) VALUES ('place', 'e1', 'a bug');
		INSERT INTO millrace_waiting_keys (consumer, key, due_at, cause) VALUES ('place', 'k', now() + interval '1 day', 'not yet');
		INSERT INTO millrace_timers (name, due_at, topic, headers, payload) VALUES ('reminder', now() + interval '1 day', 'in', '', '')`)
	return operator.New(svc), db
}

type Placed struct{ ID string }

func (Placed) Validate() error { return nil }

func place(context.Context, *handlers.Tx, Placed) error { return nil }

// visitor has a browser's cookies, and follows redirects.
type visitor struct {
	t      *testing.T
	server *httptest.Server
	client http.Client
}

func visit(t *testing.T, handler http.Handler) *visitor {
	v := &visitor{t: t, server: httptest.NewServer(handler)}
	t.Cleanup(v.server.Close)
	v.client.Jar, _ = cookiejar.New(nil)
	return v
}

// do returns the status, the path that it has ended at, and the page, as one text.
func (v *visitor) do(method, path string, form url.Values) string {
	request, err := http.NewRequestWithContext(v.t.Context(), method, v.server.URL+path, strings.NewReader(form.Encode()))
	require.NoError(v.t, err)
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	response, err := v.client.Do(request)
	require.NoError(v.t, err)
	body, err := io.ReadAll(response.Body)
	require.NoError(v.t, cmp.Or(err, response.Body.Close()))
	return fmt.Sprintf("%d %s %s", response.StatusCode, response.Request.URL.EscapedPath(), body)
}

func (v *visitor) get(path string) string { return v.do("GET", path, nil) }

var addresses = regexp.MustCompile(`(href|src|action)="(/[^"]*)"`)

// logIn fills in the form that a page shows in its place.
func (v *visitor) logIn(path string) string {
	form := v.get(path)
	require.Regexp(v.t, "^401", form)
	return v.do("POST", html.UnescapeString(addresses.FindStringSubmatch(form)[2]), url.Values{"token": {token}})
}

// crawl follows every link, and returns the addresses that it has seen in links and forms.
func (v *visitor) crawl(start string) map[string]bool {
	seen := map[string]bool{}
	for queue := []string{start, start + "?id=e1"}; len(queue) > 0; queue = queue[1:] {
		page := v.get(queue[0])
		require.Regexp(v.t, "^200", page)
		for _, found := range addresses.FindAllStringSubmatch(page, -1) {
			address := html.UnescapeString(found[2])
			if !seen[address] && found[1] != "action" {
				queue = append(queue, address)
			}
			seen[address] = true
		}
	}
	return seen
}

func TestTheConsoleWorksUnderAnyPath(t *testing.T) {
	t.Parallel()
	for _, mount := range []struct{ base, stripped string }{
		{"", ""}, {"/ops", ""}, {"/ops", "/ops"}, {"/ops", "/ops/"}, {"/waiting", "/waiting"}, {"/a/b%20c/%C3%A9;d", "/a"},
	} {
		t.Run(mount.base+" less "+mount.stripped, func(t *testing.T) {
			t.Parallel()
			op, _ := newOperator(t, "shop", refunds)
			base := mount.base
			path, _ := url.PathUnescape(base)
			pages, err := console.New(op, console.Config{Path: path + "/", Token: token})
			require.NoError(t, err)
			mux := http.NewServeMux()
			mux.Handle(base+"/", http.StripPrefix(mount.stripped, pages))
			v := visit(t, mux)
			at := func(page string) string { return "(?s)^200 " + regexp.QuoteMeta(base+page) + " " }

			assert.Regexp(t, at("/dead-letters")+`.*value="place"`, v.logIn(base+"/dead-letters?consumer=place"))
			seen := v.crawl(base + "/")
			for address := range seen {
				assert.True(t, strings.HasPrefix(address, base+"/"), address)
			}
			for _, page := range []string{"/style.css", "/console.js", "/pages/refunds", "/dead-letters/1", "/waiting/key?consumer=place&key=k"} {
				assert.Contains(t, seen, base+page)
			}
			assert.Regexp(t, at("/")+".*Paused the consumer", v.do("POST", base+"/consumers/place/pause", nil))
			assert.Regexp(t, at("/waiting")+".*Cancelled the timer", v.do("POST", base+"/timers/cancel?name=reminder", nil))
			assert.Regexp(t, at("/actions/3"), v.do("POST", base+"/dead-letters/discard", url.Values{"count": {"1"}}))
			assert.Regexp(t, at("/dead-letters"), v.get(base+"/?consumer=place"))
			assert.Regexp(t, "^401 "+regexp.QuoteMeta(base)+"/ ", v.do("POST", base+"/logout", nil))
		})
	}
}

func TestAConsoleThatIsMountedElsewhereSaysSo(t *testing.T) {
	t.Parallel()
	op, _ := newOperator(t, "shop")
	for _, path := range []string{"", "/op"} {
		pages, err := console.New(op, console.Config{Path: path, Token: token})
		require.NoError(t, err)
		assert.Regexp(t, "^500.*Set console.Config.Path", visit(t, http.StripPrefix("/ops", pages)).get("/ops/"))
	}
	for _, path := range []string{"ops", "//other.example/", "/a/../b", "//"} {
		_, err := console.New(op, console.Config{Path: path, Token: token})
		assert.ErrorContains(t, err, "like /ops/", path)
	}
}

func TestTheConsoleNeedsATokenOrAGuard(t *testing.T) {
	t.Parallel()
	op, _ := newOperator(t, "shop", refunds)
	_, err := console.New(op, console.Config{Path: "/ops/"})
	require.ErrorContains(t, err, "open to anyone")

	staffOnly := func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !r.URL.Query().Has("staff") {
				http.Error(w, "staff only", http.StatusForbidden)
				return
			}
			next.ServeHTTP(w, r)
		})
	}
	for also, want := range map[string]string{"": "^200", token: "^401"} {
		pages, err := console.New(op, console.Config{Token: also, Guard: staffOnly})
		require.NoError(t, err)
		v := visit(t, pages)
		for _, page := range []string{"/", "/style.css", "/pages/refunds"} {
			assert.Regexp(t, "^403", v.get(page))
			assert.Regexp(t, want, v.get(page+"?staff"))
		}
	}
}

func TestTwoConsolesDoNotShareALogin(t *testing.T) {
	t.Parallel()
	mux := http.NewServeMux()
	for name, path := range map[string]string{"shop": "/", "billing": "/billing/"} {
		op, _ := newOperator(t, name)
		pages, err := console.New(op, console.Config{Path: path, Token: token})
		require.NoError(t, err)
		mux.Handle(path, pages)
	}
	v := visit(t, mux)
	assert.Contains(t, v.logIn("/"), "<b>shop</b>")
	billing, _ := url.Parse(v.server.URL + "/billing/")
	copied := v.client.Jar.Cookies(billing)[0]
	v.client.Jar.SetCookies(billing, []*http.Cookie{{Name: copied.Name + "%2Fbilling", Value: copied.Value, Path: "/billing"}})
	assert.Contains(t, v.logIn("/billing/"), "<b>billing</b>")
	assert.Regexp(t, "^200", v.get("/"))
	assert.Regexp(t, "^401", v.do("POST", "/billing/logout", nil))
	assert.Regexp(t, "^200", v.get("/"))
}

func TestAModulesPageIsInsideTheLayoutAndBehindTheLogin(t *testing.T) {
	t.Parallel()
	op, _ := newOperator(t, "shop", refunds)
	pages, err := console.New(op, console.Config{Token: token})
	require.NoError(t, err)
	v := visit(t, pages)
	assert.Regexp(t, "^401", v.do("POST", "/pages/refunds", nil))
	assert.Regexp(t, `(?s)^200.*<nav.*"/pages/refunds">Refunds &amp; more<.*<h1>Refunds &amp; more</h1>.*>GET of 1<`, v.logIn("/pages/refunds"))
	assert.Contains(t, v.do("POST", "/pages/refunds", nil), ">POST of 1<")
	assert.Regexp(t, "(?s)^503.*panic: a &lt;bug&gt;", v.get("/pages/refunds?panic=1"))

	for want, wrong := range map[string]handlers.Page{
		"registered twice": refunds, "needs a Path": {Path: "a/{b}", Title: "A", Render: refunds.Render}, "needs a Title": {Path: "a"},
	} {
		op, _ := newOperator(t, "shop", refunds, wrong)
		_, err := console.New(op, console.Config{Token: token})
		assert.ErrorContains(t, err, want)
	}
}

func TestTheConsoleShowsWhatWasGivenUpAndWhy(t *testing.T) {
	t.Parallel()
	op, db := newOperator(t, "shop")
	testenv.Exec(t, db, `INSERT INTO processed_messages (consumer, message_id, outcome) VALUES ('place', 'e2', 'given up: <b>refused')`)
	pages, err := console.New(op, console.Config{Token: token})
	require.NoError(t, err)
	v := visit(t, pages)
	assert.Regexp(t, `(?s)Lately given up.*"/\?id=e2">e2<.*&lt;b&gt;refused`, v.logIn("/"))
	assert.Regexp(t, `(?s)>given up<.*&lt;b&gt;refused`, v.get("/?id=e2"))
}

func TestTheConsoleRegistersNothingOnTheDefaultMux(t *testing.T) {
	for _, path := range []string{"/", "/debug/pprof/", "/metrics"} {
		_, pattern := http.DefaultServeMux.Handler(httptest.NewRequest("GET", path, nil))
		assert.Empty(t, pattern)
	}
}

func TestAnOperatorUsesAMountedConsoleInABrowser(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	op, db := newOperator(t, "shop", refunds)
	mux := http.NewServeMux()
	pages, err := console.New(op, console.Config{Path: "/ops/", Token: token})
	mux.Handle("/ops/", pages)
	require.NoError(t, err)

	page := browsertest.Open(t, visit(t, mux).server.URL+"/ops")
	page.Enter("[name=token]", token)
	page.AwaitText("#alerts", "place has parked 1: a bug")
	page.Await(`getComputedStyle(document.querySelector("nav")).display === "flex"`)
	testenv.Exec(t, db, `UPDATE millrace_dead_letters SET reason = 'another bug'`)
	page.AwaitText("#alerts", "another bug") // by itself

	page.Enter(`nav [href$="/waiting"]`, "")
	page.Enter("#timers summary", "")
	testenv.Exec(t, db, `DELETE FROM millrace_timers`)
	page.Enter("#timers .cancel", "")
	page.AwaitText("#posted", "no such timer")
	page.Reload()
	page.AwaitText("h1", "Actions")

	page.Enter(`nav [href$="/refunds"]`, "")
	page.Enter("#count", "")
	page.AwaitText("#count", "POST of 1")
	page.Look("module")
	page.Reload()
	page.AwaitText("#count", "GET of 1")
	page.Enter("#logout", "")
	page.Focus("[name=token]")
	page.Await(`location.pathname === "/ops/"`)
}
