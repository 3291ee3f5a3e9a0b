package admin

import (
	"embed"
	"errors"
	"html/template"
	"net/http"
	"net/http/pprof"
	"strconv"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"example.com/millrace/handlers"
	"example.com/millrace/pubsub/deadletter"
)

const (
	pageSize = 25
	maxShown = 64 << 10 // of a body
)

//go:embed console.html style.css
var assets embed.FS

var pages = template.Must(template.New("").Funcs(template.FuncMap{
	"text": Printable,
	"time": func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 UTC") },
}).ParseFS(assets, "console.html"))

// Stylesheet serves the console's stylesheet.
func Stylesheet(w http.ResponseWriter, r *http.Request) { http.ServeFileFS(w, r, assets, "style.css") }

// Handler serves the console, /metrics and /debug/pprof/.
func Handler(o *Operator, metrics *Metrics, token string) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /{$}", page(o.overview))
	mux.Handle("GET /dead-letters/{id}", page(o.letter))
	mux.Handle("POST /dead-letters/{id}/replay", page(o.replay))
	mux.Handle("POST /dead-letters/{id}/discard", page(o.discard))
	mux.Handle("/login", http.RedirectHandler("/", http.StatusSeeOther))
	mux.HandleFunc("GET /style.css", Stylesheet)
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics.registry, promhttp.HandlerOpts{}))
	// Not pprof's cmdline: flags can hold passwords.
	mux.HandleFunc("GET /debug/pprof/", pprof.Index)
	mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	return Protect(token, mux)
}

type page func(http.ResponseWriter, *http.Request) error

func (p page) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := p(w, r); errors.Is(err, deadletter.ErrNotFound) {
		render(w, http.StatusNotFound, "error", err.Error())
	} else if err != nil {
		render(w, http.StatusServiceUnavailable, "error", err.Error())
	}
}

func render[Data any](w http.ResponseWriter, status int, name string, data Data) {
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_ = pages.ExecuteTemplate(w, name, data) // fails when the browser has left
}

// number returns 0, which is no row's id, for what is not a number.
func number(text string) int64 {
	n, _ := strconv.ParseInt(text, 10, 64)
	return n
}

var notices = map[string]string{
	"applied":   "Replayed: the event was applied.",
	"duplicate": "Replayed: the event had been applied already, so nothing changed.",
	"ignored":   "Replayed: the message holds no event, so nothing changed.",
	"discarded": "Discarded.",
}

func (o *Operator) overview(w http.ResponseWriter, r *http.Request) (err error) {
	ctx, query := r.Context(), r.URL.Query()
	data := struct {
		Status
		Service, Notice string
		Now             time.Time
		Lookup          Lookup
		Filter          deadletter.Filter
		Letters         []deadletter.Letter
		Next            int64
	}{
		Service: o.Runtime.Service, Notice: notices[query.Get("done")], Now: time.Now(),
		Filter: deadletter.Filter{Consumer: query.Get("consumer"), After: number(query.Get("after")), Limit: pageSize + 1},
	}
	if data.Status, err = o.Status(ctx); err != nil {
		return err
	}
	if id := query.Get("id"); id != "" {
		if data.Lookup, err = o.Lookup(ctx, id); err != nil {
			return err
		}
	}
	if data.Letters, err = deadletter.List(ctx, o.db(), data.Filter); err != nil {
		return err
	}
	if len(data.Letters) > pageSize {
		data.Letters, data.Next = data.Letters[:pageSize], data.Letters[pageSize-1].ID
	}
	render(w, http.StatusOK, "overview", data)
	return nil
}

func (o *Operator) letter(w http.ResponseWriter, r *http.Request) error {
	return o.showLetter(w, r, http.StatusOK, "")
}

func (o *Operator) showLetter(w http.ResponseWriter, r *http.Request, status int, failure string) error {
	letter, msg, err := deadletter.Get(r.Context(), o.db(), number(r.PathValue("id")))
	if err != nil {
		return err
	}
	render(w, status, "letter", struct {
		deadletter.Letter
		Headers       message.Metadata
		Body, Failure string
		Size          int
		Decoded       *DecodedEvent
	}{letter, msg.Metadata, string(msg.Payload[:min(len(msg.Payload), maxShown)]), failure, len(msg.Payload),
		o.Decode(r.Context(), letter, msg)})
	return nil
}

func (o *Operator) replay(w http.ResponseWriter, r *http.Request) error {
	outcome, err := o.Replay(r.Context(), number(r.PathValue("id")), r.PostFormValue("force") != "")
	if outcome == handlers.Parked {
		return o.showLetter(w, r, http.StatusConflict, err.Error())
	}
	if err == nil {
		http.Redirect(w, r, "/?done="+string(outcome), http.StatusSeeOther)
	}
	return err
}

func (o *Operator) discard(w http.ResponseWriter, r *http.Request) error {
	err := deadletter.Discard(r.Context(), o.db(), number(r.PathValue("id")))
	if err == nil {
		http.Redirect(w, r, "/?done=discarded", http.StatusSeeOther)
	}
	return err
}
