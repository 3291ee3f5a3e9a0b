// Package console serves an operator's pages.
package console

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"html/template"
	"net/http"
	"net/http/pprof"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"example.com/millrace/app/operator"
	"example.com/millrace/internal/operate"
	"example.com/millrace/internal/printable"
	"example.com/millrace/internal/web"
)

const pageSize = 25

//go:embed pages
var assets embed.FS

var pages = template.Must(template.New("").Funcs(template.FuncMap{
	"text":  printable.Text,
	"clip":  printable.Clip,
	"time":  operate.FormatTime,
	"chart": chart,
	"exact": func(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) },
	"body":  func(body string) string { return readable([]byte(body)) },
}).ParseFS(assets, "pages/*.html"))

func script(w http.ResponseWriter, r *http.Request) {
	http.ServeFileFS(w, r, assets, "pages/console.js")
}

// console holds the pages. Each works without JavaScript, which only refreshes them.
type console struct {
	op       *operator.Operator
	svc      operate.Service
	hasLogin bool
}

// Handler serves the console, /metrics and /debug/pprof/.
func Handler(o *operator.Operator, metrics prometheus.Gatherer, tokens Tokens) http.Handler {
	c := console{o, operate.Of(o.Service()), tokens.Admin != ""}
	logins := &logins{Tokens: tokens, db: c.svc.DB, known: map[string]bool{}}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", c.home)
	mux.HandleFunc("GET /flow", c.flow)
	mux.Handle("GET /dead-letters", page(c, "letters", c.letters))
	mux.Handle("GET /dead-letters/{id}", page(c, "letter", c.letter))
	mux.Handle("GET /waiting", page(c, "waiting", c.waiting))
	mux.Handle("GET /waiting/key", page(c, "key", c.key))
	mux.Handle("GET /actions", page(c, "actions", c.actions))
	mux.Handle("GET /actions/{id}", page(c, "actions", c.actions))

	mux.Handle("POST /dead-letters/{id}/replay", c.button(c.replay))
	mux.Handle("POST /dead-letters/{id}/discard", c.button(c.discard))
	mux.Handle("POST /dead-letters/replay", c.button(c.onAll))
	mux.Handle("POST /dead-letters/discard", c.button(c.onAll))
	mux.Handle("POST /actions/{id}/stop", c.button(c.stop))
	mux.Handle("POST /consumers/{name}/pause", c.onConsumer(o.Pause))
	mux.Handle("POST /consumers/{name}/resume", c.onConsumer(o.Resume))
	mux.Handle("POST /waiting/run", c.onKey(o.RunKey))
	mux.Handle("POST /waiting/cancel", c.onKey(o.CancelKey))
	mux.Handle("POST /timers/run", c.onTimer(o.RunTimer))
	mux.Handle("POST /timers/cancel", c.onTimer(o.CancelTimer))

	mux.HandleFunc("/login", func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, destination(r), http.StatusSeeOther)
	})
	mux.HandleFunc("POST /logout", logins.logOut)
	mux.HandleFunc("GET /style.css", web.Stylesheet)
	mux.HandleFunc("GET /console.js", script)
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	// pprof's cmdline is left out, because flags can hold passwords.
	mux.HandleFunc("GET /debug/pprof/", pprof.Index)
	mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	if tokens.Admin == "" {
		return web.ProtectLocal(mux)
	}
	return web.Protect(logins.require(mux))
}

// view is what every page's template gets.
type view[Data any] struct {
	Service  string
	HasLogin bool
	Now      time.Time
	Search   string
	Done     operator.Action // the one that led here
	Posted   bool            // The page answers a button.
	Data     Data
}

func show[Data any](c console, w http.ResponseWriter, r *http.Request, status int, name string, data Data) {
	v := view[Data]{Service: c.svc.Runtime.Service, HasLogin: c.hasLogin, Now: time.Now(), Posted: r.Method == http.MethodPost, Data: data}
	v.Search = r.URL.Query().Get("id")
	if id := number(r.URL.Query().Get("done")); id != 0 {
		v.Done, _ = operate.Promptly(r.Context(), func(ctx context.Context) (operator.Action, error) { return c.op.Action(ctx, id) }) // It is only a notice.
	}
	render(w, status, name, v)
}

func render[Data any](w http.ResponseWriter, status int, name string, data Data) {
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_ = pages.ExecuteTemplate(w, name, data) // It fails when the browser has left.
}

// page shows the named template with what load returns.
func page[Data any](c console, name string, load func(*http.Request) (Data, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		data, err := operate.Promptly(r.Context(), func(ctx context.Context) (Data, error) { return load(r.WithContext(ctx)) })
		if err != nil {
			c.fail(w, r, c.svc.Explain(err))
			return
		}
		show(c, w, r, http.StatusOK, name, data)
	}
}

// button does an action, and leads to the page that it names.
func (c console) button(do func(*http.Request) (next string, err error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		// A browser drops its first request at a double click, which must not cut the action short.
		next, err := do(r.WithContext(context.WithoutCancel(r.Context())))
		if err != nil {
			c.fail(w, r, err)
			return
		}
		http.Redirect(w, r, next, http.StatusSeeOther)
	}
}

// after returns the address of a page that tells what an action did.
func after(a operator.Action, path string, query url.Values) string {
	query.Set("done", fmt.Sprint(a.ID))
	return path + "?" + query.Encode()
}

func (c console) fail(w http.ResponseWriter, r *http.Request, err error) {
	is := func(targets ...error) bool {
		return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
	}
	status, heading := http.StatusServiceUnavailable, "That did not work"
	switch {
	case is(operator.ErrNoLetter, operator.ErrNoKey, operator.ErrNoTimer, operator.ErrNoAction):
		status, heading = http.StatusNotFound, "It is no longer there"
	case is(operator.ErrReplaying, operator.ErrRunning):
		status, heading = http.StatusConflict, "It is running already"
	case is(errMoreThanConfirmed, errNotAsSeen, operator.ErrPaused):
		status, heading = http.StatusConflict, "Nothing was done"
	}
	show(c, w, r, status, "error", struct{ Heading, Text string }{heading, err.Error()})
}

// number returns 0, which is no row's id, for what is not a number.
func number(text string) int64 {
	n, _ := strconv.ParseInt(text, 10, 64)
	return n
}

// firstPage cuts a list that was read with one row too many. It also returns the id to go on from, or 0 at the end.
func firstPage[Row any](rows []Row, id func(Row) int64) (page []Row, next int64) {
	if len(rows) <= pageSize {
		return rows, 0
	}
	return rows[:pageSize], id(rows[pageSize-1])
}
