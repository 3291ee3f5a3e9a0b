package console

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"html/template"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/app/operator"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/printable"
)

const pageSize = 25

//go:embed pages
var assets embed.FS

func parseTemplates(base string) *template.Template {
	return template.Must(template.New("").Funcs(template.FuncMap{
		"base":  func() string { return base }, // It begins each link.
		"text":  printable.Text,
		"clip":  printable.Clip,
		"time":  operate.FormatTime,
		"chart": chart,
		"exact": func(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) },
		"body":  func(body string) string { return readable([]byte(body)) },
	}).ParseFS(assets, "pages/*.html"))
}

func script(w http.ResponseWriter, r *http.Request) {
	http.ServeFileFS(w, r, assets, "pages/console.js")
}

// view is what every page's template gets.
type view[Data any] struct {
	Service  string
	HasLogin bool
	Pages    []handlers.Page
	Now      time.Time
	Search   string
	Done     operator.Action // the one that led here
	Posted   bool            // The page answers a button.
	Data     Data
}

func show[Data any](c *Console, w http.ResponseWriter, r *http.Request, status int, name string, data Data) {
	v := view[Data]{Service: c.svc.Runtime.Service, HasLogin: c.hasLogin, Now: time.Now(), Posted: r.Method == http.MethodPost, Data: data}
	v.Pages = c.modulePages
	v.Search = r.URL.Query().Get("id")
	if id := number(r.URL.Query().Get("done")); id != 0 {
		v.Done, _ = operate.Promptly(r.Context(), func(ctx context.Context) (operator.Action, error) { return c.op.Action(ctx, id) }) // It is only a notice.
	}
	render(c, w, status, name, v)
}

func render[Data any](c *Console, w http.ResponseWriter, status int, name string, data Data) {
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_ = c.templates.ExecuteTemplate(w, name, data) // It fails when the browser has left.
}

// page shows the named template with what load returns.
func page[Data any](c *Console, name string, load func(*http.Request) (Data, error)) http.HandlerFunc {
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
func (c *Console) button(do func(*http.Request) (next string, err error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		// A browser drops its first request at a double click, which must not cut the action short.
		next, err := do(r.WithContext(context.WithoutCancel(r.Context())))
		if err != nil {
			c.fail(w, r, err)
			return
		}
		c.redirect(w, r, next)
	}
}

// after returns the address of a page that tells what an action did.
func after(a operator.Action, path string, query url.Values) string {
	query.Set("done", fmt.Sprint(a.ID))
	return path + "?" + query.Encode()
}

func (c *Console) fail(w http.ResponseWriter, r *http.Request, err error) {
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
