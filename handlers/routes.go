package handlers

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/idempotency"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/outbox"
)

// Route is one JSON endpoint.
type Route struct {
	method, path string
	status       int
	serve        func(*Runtime, *http.Request) ([]byte, error)
}

// Get serves what handle returns. path is a net/http pattern such as /notes/{id}.
func Get[Out any](path string, handle func(context.Context, SQL, *http.Request) (Out, error)) Route {
	return Route{http.MethodGet, path, http.StatusOK, func(rt *Runtime, r *http.Request) ([]byte, error) {
		out, err := handle(r.Context(), rt.DB, r)
		if err != nil {
			return nil, err
		}
		return json.Marshal(out)
	}}
}

// Post runs handle once per Idempotency-Key on the validated body, and answers
// 201 with what it returns. A [Permanent] error is a 422.
func Post[In Event, Out any](path string, handle func(context.Context, *Tx, *http.Request, In) (Out, error)) Route {
	return Route{http.MethodPost, path, http.StatusCreated, func(_ *Runtime, r *http.Request) ([]byte, error) {
		ctx := r.Context()
		var in In
		body, err := io.ReadAll(r.Body)
		if err = cmp.Or(err, event.Decode(body, &in)); err == nil {
			err = in.Validate()
		}
		if err != nil {
			return nil, Problem(http.StatusBadRequest, err.Error())
		}
		// A random seed, because a key can be used again once it is pruned.
		tx := newTx(ctx, origin{rand.Text(), trace.SpanContextFromContext(ctx)})
		out, err := handle(ctx, tx, r, in)
		if err = cmp.Or(err, tx.emitErr); err == nil {
			err = outbox.Add(ctx, idempotency.Tx(ctx), tx.emitted...)
		}
		if err != nil {
			return nil, err
		}
		return json.Marshal(out)
	}}
}

// Problem is an error that a route answers with the given status and text.
func Problem(status int, detail string) error { return problem{status, detail} }

type problem struct {
	status int
	detail string
}

func (p problem) Error() string { return p.detail }

// API serves the modules' routes.
func (rt *Runtime) API(modules ...Module) (_ http.Handler, err error) {
	defer func() {
		if r := recover(); r != nil { // how ServeMux reports a bad or repeated pattern
			err = fmt.Errorf("register routes: %v", r)
		}
	}()
	mux := http.NewServeMux()
	for _, m := range modules {
		for _, route := range m.Routes {
			mux.Handle(route.method+" "+route.path, rt.handler(route))
		}
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, pattern := mux.Handler(r); pattern == "" {
			w = &asProblem{w}
		}
		mux.ServeHTTP(w, r)
	}), nil
}

// asProblem rewrites ServeMux's plain-text 404 and 405.
type asProblem struct{ http.ResponseWriter }

func (p *asProblem) Write(text []byte) (int, error) { return len(text), nil }
func (p *asProblem) WriteHeader(status int) {
	idempotency.WriteProblem(p.ResponseWriter, status, "No route has this method and path.")
}

func (rt *Runtime) handler(route Route) http.Handler {
	var next http.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer func() {
			if cause := recover(); cause != nil {
				rt.fail(w, r, fmt.Errorf("panic: %v", cause))
			}
		}()
		body, err := route.serve(rt, r)
		if err != nil {
			rt.fail(w, r, err)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(route.status)
		_, _ = w.Write(append(body, '\n')) // a client that left can ask again
	})
	if route.method == http.MethodPost {
		next = idempotency.HTTP(rt.DB, next)
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx := propagation.TraceContext{}.Extract(r.Context(), propagation.HeaderCarrier(r.Header))
		ctx, span := tracer.Start(ctx, r.Pattern, trace.WithSpanKind(trace.SpanKindServer))
		defer span.End()
		ctx, cancel := context.WithTimeout(ctx, rt.Timeout)
		defer cancel()
		next.ServeHTTP(w, r.WithContext(ctx))
		if route.method == http.MethodPost {
			rt.committed()
		}
	})
}

func (rt *Runtime) fail(w http.ResponseWriter, r *http.Request, err error) {
	p, expected := errors.AsType[problem](err)
	switch class := classify(err); {
	case expected:
	case class == permanent:
		p = problem{http.StatusUnprocessableEntity, err.Error()}
	case class == outage:
		p = problem{http.StatusServiceUnavailable, "Nothing was changed. Try again shortly."}
	default:
		p = problem{http.StatusInternalServerError, "Nothing was changed. The cause is in the service's log."}
	}
	if p.status >= 500 {
		rt.Log.Error("request failed", "route", r.Pattern, "error", err)
	}
	idempotency.WriteProblem(w, p.status, p.detail)
}
