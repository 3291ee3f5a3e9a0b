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
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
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
	return Route{http.MethodPost, path, http.StatusCreated, func(rt *Runtime, r *http.Request) ([]byte, error) {
		ctx := r.Context()
		var in In
		body, err := io.ReadAll(r.Body)
		if err = cmp.Or(err, event.Decode(body, &in)); err == nil {
			err = in.Validate()
		}
		if err != nil {
			return nil, Problem(http.StatusBadRequest, err.Error())
		}
		tx := newTx(ctx, origin{rt.requestSeed(ctx), trace.SpanContextFromContext(ctx)})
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

// requestSeed is the same for a request that is repeated after the database forgot it. A key
// can be used again once it is pruned, so the seed also names the period of retention.
func (rt *Runtime) requestSeed(ctx context.Context) string {
	if rt.Retention <= 0 {
		return rand.Text()
	}
	period := time.Now().UnixNano() / int64(rt.Retention)
	return fmt.Sprintf("%s\n%d %s", rt.Service, period, idempotency.RequestID(ctx))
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
	share := make(apiShare, rt.Concurrency)
	for _, m := range modules {
		for _, route := range m.Routes {
			mux.Handle(route.method+" "+route.path, rt.handler(route, share))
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

// apiShare holds a value for each request that is using the database.
type apiShare chan struct{}

// maxQueueing is how long a request waits for its turn before it is answered with 503.
const maxQueueing = time.Second

func (s apiShare) admit(ctx context.Context) (context.Context, func(), error) {
	select {
	case s <- struct{}{}:
		return ctx, func() { <-s }, nil
	case <-time.After(maxQueueing):
	case <-ctx.Done():
	}
	return nil, nil, Problem(http.StatusServiceUnavailable, "The service is too busy. Try again shortly.")
}

func (rt *Runtime) handler(route Route, share apiShare) http.Handler {
	serve := route.serve
	if route.method == http.MethodGet {
		serve = func(rt *Runtime, r *http.Request) ([]byte, error) {
			_, done, err := share.admit(r.Context())
			if err != nil {
				return nil, err
			}
			defer done()
			return route.serve(rt, r)
		}
	}
	var next http.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer func() {
			if cause := recover(); cause != nil {
				rt.fail(w, r, fmt.Errorf("panic: %v", cause))
			}
		}()
		body, err := serve(rt, r)
		if err != nil {
			rt.fail(w, r, err)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(route.status)
		_, _ = w.Write(append(body, '\n')) // a client that left can ask again
	})
	if route.method == http.MethodPost {
		next = idempotency.Requests{DB: rt.DB, Admit: share.admit}.Middleware(next)
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx := propagation.TraceContext{}.Extract(r.Context(), propagation.HeaderCarrier(r.Header))
		ctx, span := tracer.Start(ctx, r.Pattern, trace.WithSpanKind(trace.SpanKindServer), trace.WithAttributes(
			attribute.String("http.request.method", r.Method), attribute.String("http.route", route.path)))
		defer span.End()
		ctx, cancel := context.WithTimeout(ctx, rt.Timeout)
		defer cancel()
		next.ServeHTTP(traced{w, span}, r.WithContext(ctx))
		if route.method == http.MethodPost {
			rt.committed()
		}
	})
}

// traced records an answer's status on its span.
type traced struct {
	http.ResponseWriter
	span trace.Span
}

func (t traced) WriteHeader(status int) {
	t.span.SetAttributes(attribute.Int("http.response.status_code", status))
	if status >= 500 {
		t.span.SetStatus(codes.Error, "")
	}
	t.ResponseWriter.WriteHeader(status)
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
