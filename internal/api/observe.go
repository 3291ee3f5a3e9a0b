package api

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/handlers"
)

var tracer = otel.Tracer("example.com/millrace/handlers")

// observe serves a request, and tells of it.
func (a *api) observe(w http.ResponseWriter, r *http.Request, route string, next http.Handler) {
	status, start := http.StatusInternalServerError, time.Now() // That status stays if a middleware panics.
	if a.Observe != nil {
		defer func() { a.Observe(route, status, time.Since(start)) }()
	}
	answer := &statusWriter{ResponseWriter: w}
	next.ServeHTTP(answer, r)
	status = answer.sent()
}

// traced gives a request its span and its timeout.
func (a *api) traced(route handlers.Route, next http.Handler) http.Handler {
	about := trace.WithAttributes(
		attribute.String("http.request.method", route.Method),
		attribute.String("http.route", route.Path))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx := propagation.TraceContext{}.Extract(r.Context(), propagation.HeaderCarrier(r.Header))
		ctx, span := tracer.Start(ctx, r.Pattern, trace.WithSpanKind(trace.SpanKindServer), about)
		defer span.End()
		ctx, cancel := context.WithTimeout(ctx, cmp.Or(a.Timeout, 30*time.Second))
		defer cancel()
		answer := &statusWriter{ResponseWriter: w}
		next.ServeHTTP(answer, r.WithContext(ctx))
		span.SetAttributes(attribute.Int("http.response.status_code", answer.sent()))
		if answer.sent() >= 500 {
			span.SetStatus(codes.Error, "")
		}
		if route.Method != http.MethodGet && a.Committed != nil {
			a.Committed()
		}
	})
}

// statusWriter notes an answer's status.
type statusWriter struct {
	http.ResponseWriter
	status int
}

func (s *statusWriter) sent() int { return cmp.Or(s.status, http.StatusOK) }

func (s *statusWriter) Unwrap() http.ResponseWriter { return s.ResponseWriter }

func (s *statusWriter) WriteHeader(status int) {
	s.status = status
	s.ResponseWriter.WriteHeader(status)
}
