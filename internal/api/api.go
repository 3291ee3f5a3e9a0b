// Package api serves the owner's routes and webhooks.
package api

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"net/http"
	"runtime/debug"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/event"
)

// maxQueueing is how long a request waits for a connection before it is answered with 503.
const maxQueueing = time.Second

// Config is what a service's routes share. Only DB is required.
type Config struct {
	DB *postgres.DB

	// Service is part of every id that a route emits or mints.
	Service string

	// Formats holds the format of each topic that does not have the default one.
	Formats map[string]event.Format

	Timeout     time.Duration // for one request. Default 30 s.
	Connections int           // the API's share of DB's. Default 8.

	// Retention is how long HTTP keys are kept. Without it, a request that is repeated after a restore mints other ids.
	Retention time.Duration

	// Authorize wraps every route but those with NoAPIToken.
	Authorize func(http.Handler) http.Handler

	// Committed is called after each request that may have filled the outbox.
	Committed func()

	// Observe hears of each request. Its route is a pattern, or "none".
	Observe func(route string, status int, took time.Duration)

	Log *slog.Logger

	// ClockAhead is how far the test kit has moved the clock.
	ClockAhead time.Duration
}

type api struct {
	Config
	connections *semaphore.Weighted
	declared    []emit.Declaration // of the module whose routes it serves
}

// New serves the modules' routes.
func New(cfg Config, modules ...handlers.Module) (_ http.Handler, err error) {
	defer func() {
		if cause := recover(); cause != nil { // This is how ServeMux reports a bad or repeated pattern.
			err = fmt.Errorf("register routes: %v", cause)
		}
	}()
	cfg.Log = cmp.Or(cfg.Log, slog.Default())
	a := &api{Config: cfg, connections: semaphore.NewWeighted(int64(cmp.Or(cfg.Connections, 8)))}
	mux := http.NewServeMux()
	routes := map[string]bool{}
	for _, m := range modules {
		own := &api{cfg, a.connections, emit.Declare(m.Emits)}
		for _, route := range m.Routes {
			mux.Handle(route.Method+" "+route.Path, own.chain(route))
			routes[route.Method+" "+route.Path] = true
		}
	}
	noRoute := a.authorized(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mux.ServeHTTP(asProblem{w}, r)
	}))
	var all http.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, pattern := mux.Handler(r); pattern == "" {
			noRoute.ServeHTTP(w, r)
		} else {
			mux.ServeHTTP(w, r)
		}
	})
	for _, m := range slices.Backward(modules) {
		if m.Hooks.AroundRoutes != nil {
			all = m.Hooks.AroundRoutes(all)
		}
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, pattern := mux.Handler(r)
		if !routes[pattern] { // If it is redirected, the pattern may be the client's own path.
			pattern = "none"
		}
		a.observe(w, r.WithContext(job.WithReader(r.Context(), a.query)), pattern, all)
	}), nil
}

// chain takes a request through the API's token, its span, the owner's middleware and then the route.
func (a *api) chain(route handlers.Route) http.Handler {
	handler := requiring(route.Options.Parameters, a.handler(route))
	for _, middleware := range slices.Backward(route.Options.Middleware) {
		handler = middleware(handler)
	}
	handler = a.traced(route, handler)
	if route.Options.NoAPIToken {
		return handler
	}
	return a.authorized(handler)
}

// requiring refuses a request that lacks a required parameter.
func requiring(parameters []handlers.Parameter, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for _, p := range parameters {
			if p.Required && (p.InHeader && r.Header.Get(p.Name) == "" || !p.InHeader && r.URL.Query().Get(p.Name) == "") {
				idempotency.WriteProblem(w, http.StatusBadRequest, "The request lacks its "+p.Name+".")
				return
			}
		}
		next.ServeHTTP(w, r)
	})
}

func (a *api) authorized(next http.Handler) http.Handler {
	if a.Authorize == nil {
		return next
	}
	return a.Authorize(next)
}

// admit waits briefly for one of the API's connections.
func (a *api) admit(ctx context.Context) (context.Context, func(), error) {
	queueing, cancel := context.WithTimeout(ctx, maxQueueing)
	defer cancel()
	if a.connections.Acquire(queueing, 1) != nil {
		return nil, nil, handlers.Problem(http.StatusServiceUnavailable, "The service is too busy. Try again shortly.")
	}
	return ctx, func() { a.connections.Release(1) }, nil
}

// answering writes what serve returns, and its error or panic as a problem.
func (a *api) answering(serve func(*http.Request) (job.Answer, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer func() {
			if cause := recover(); cause != nil {
				a.fail(w, r, fmt.Errorf("panic: %v\n%s", cause, debug.Stack()))
			}
		}()
		answer, err := serve(r)
		if err == nil && (answer.Status < 200 || answer.Status > 599) {
			err = fmt.Errorf("the route answered with %d, which is not a final HTTP status", answer.Status)
		}
		if err != nil {
			a.fail(w, r, err)
			return
		}
		if len(answer.Body) > 0 {
			w.Header().Set("Content-Type", "application/json")
		}
		maps.Copy(w.Header(), answer.Header)
		w.WriteHeader(answer.Status)
		_, _ = w.Write(answer.Body) // A client that left can ask again.
	})
}

func (a *api) fail(w http.ResponseWriter, r *http.Request, err error) {
	log := a.Log.With("route", r.Pattern, "correlationId", fmt.Sprintf("%.255s", r.Header.Get(correlationHeader)))
	p, expected := errors.AsType[failure.Problem](err)
	switch {
	case expected && p.Status >= 400 && p.Status <= 599:
	case errors.Is(err, idempotency.ErrInDoubt):
		p.Status = http.StatusServiceUnavailable
		p.Detail = "The request may or may not have taken effect. Repeat it as it is, with the same key."
	case errors.Is(err, idempotency.ErrTxEnded):
		p.Status = http.StatusInternalServerError
		p.Detail = "The request failed. The cause is in the service's log."
	case failure.IsPermanent(err): // Its text was written for an operator.
		log.Warn("request refused", "error", err)
		p.Status = http.StatusUnprocessableEntity
		p.Detail = "The request cannot be carried out. The cause is in the service's log."
	case postgres.IsUnfitValue(err): // The error may quote the value.
		log.Warn("request refused, because PostgreSQL cannot hold a value", "code", postgres.Code(err))
		p.Status = http.StatusBadRequest
		p.Detail = "A value cannot be stored. It may hold a NUL or text that is not UTF-8, be too long or too large, or be of the wrong kind."
	case failure.IsOutage(err):
		p.Status = http.StatusServiceUnavailable
		p.Detail = "The request could not be completed. Try again shortly."
	default:
		p.Status = http.StatusInternalServerError
		p.Detail = "Nothing was changed. The cause is in the service's log."
	}
	if missing, ok := errors.AsType[emit.Unprepared](err); ok { // The client's next try will find it.
		go func() {
			if err := missing.Prepare(context.WithoutCancel(r.Context())); err != nil {
				log.Error("a route cannot emit", "error", err)
			}
		}()
	}
	if delay, asked := failure.Delay(err); asked {
		w.Header().Set("Retry-After", fmt.Sprint(max(int64(math.Ceil(delay.Seconds())), 1)))
	}
	if p.Status >= 500 {
		log.Error("request failed", "error", err)
	}
	idempotency.WriteProblem(w, p.Status, p.Detail)
}

// asProblem rewrites ServeMux's plain-text 404 and 405.
type asProblem struct{ http.ResponseWriter }

func (p asProblem) Write(text []byte) (int, error) { return len(text), nil }

func (p asProblem) WriteHeader(status int) {
	idempotency.WriteProblem(p.ResponseWriter, status, "No route has this method and path.")
}
