package api

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
)

// handler runs a route in the kind of transaction that suits it. One that writes runs once for each Idempotency-Key.
func (a *api) handler(route handlers.Route) http.Handler {
	e := route.Endpoint
	switch {
	case e.Verify != nil:
		return webhook{route.Path, e}.handler(a)
	case slices.Contains([]string{http.MethodGet, http.MethodHead, http.MethodOptions}, route.Method):
		return a.answering(func(r *http.Request) (job.Answer, error) { return a.read(r, e) })
	}
	once := idempotency.Requests{
		Transact: a.transact, Admit: a.admit, Fail: a.fail,
		Caller: handlers.CallerOf, Target: targetAsSent, OnDuplicate: a.DB.AwaitCommits,
	}
	return once.Middleware(a.answering(func(r *http.Request) (job.Answer, error) {
		answer, err := a.write(r, a.requestSeed(r.Context()), e)
		*r.Context().Value(routeErrorKey{}).(*error) = err
		return answer, err
	}))
}

// targetAsSent keeps the prefix that a mount has stripped. Under another prefix, the same path is another service's.
func targetAsSent(r *http.Request) string {
	if sent, err := url.ParseRequestURI(r.RequestURI); err == nil {
		return sent.RequestURI()
	}
	return r.URL.RequestURI()
}

type routeErrorKey struct{}

// transact lets the database see a route's error, which has become an answer by the time that work
// returns. If a stale statement may be the cause, the route runs again, and only a repeat of that error is answered.
// After an oversized error the connection must be dropped.
func (a *api) transact(ctx context.Context, work func(context.Context, *sql.Tx) error) error {
	var routeErr error
	return a.DB.TransactSQL(context.WithValue(ctx, routeErrorKey{}, &routeErr), func(ctx context.Context, tx *sql.Tx) error {
		routeErr = nil
		err := work(ctx, tx)
		if postgres.IsOversized(routeErr) || postgres.TxOf(ctx).WouldRerun(routeErr) {
			return routeErr
		}
		return err
	})
}

// query is a [job.Reader].
func (a *api) query(ctx context.Context, queries func(context.Context, postgres.SQL) error) error {
	ctx, done, err := a.admit(ctx)
	if err != nil {
		return err
	}
	defer done()
	return a.DB.Read(ctx, queries)
}

func (a *api) read(r *http.Request, e job.Endpoint) (answer job.Answer, err error) {
	if e.Read != nil {
		err = a.query(r.Context(), func(ctx context.Context, db postgres.SQL) (err error) {
			answer, err = e.Read(r.WithContext(ctx), db)
			return err
		})
		return answer, err
	}
	ctx, done, err := a.admit(r.Context())
	if err != nil {
		return job.Answer{}, err
	}
	defer done()
	err = a.DB.TransactReadOnly(ctx, func(ctx context.Context, tx *postgres.Tx) (err error) {
		emitter := emit.Emitter{Formats: a.Formats, ClockAhead: a.ClockAhead}
		answer, err = e.Serve(r.WithContext(idempotency.WithTx(ctx, tx.SQL())), &emitter)
		if emitted, emitErr := emitter.Result(nil); emitErr != nil || len(emitted) > 0 {
			return errors.New("a route that only reads cannot emit")
		}
		return failure.OfOwner(ctx, err)
	})
	return answer, err
}

const correlationHeader = "X-Correlation-Id"

// write runs a route in the request's transaction, and adds what it emitted to the outbox.
func (a *api) write(r *http.Request, seed string, e job.Endpoint) (job.Answer, error) {
	ctx := r.Context()
	flow := emit.CorrelationID(seed, r.Header.Get(correlationHeader), r.Header.Get("Correlation-ID"))
	r.Header.Set(correlationHeader, flow) // The route and the log find it there.
	trace.SpanFromContext(ctx).SetAttributes(attribute.String("messaging.message.conversation_id", flow))
	emitter := emit.Emitter{
		Service:       a.Service,
		Formats:       a.Formats,
		Declared:      a.declared,
		Seed:          seed,
		Span:          trace.SpanContextFromContext(ctx),
		CorrelationID: flow,
		ClockAhead:    a.ClockAhead,
	}
	tx := postgres.TxOf(ctx)
	var answer job.Answer
	err := idempotency.Protect(ctx, tx.SQL(), func(ctx context.Context) (err error) {
		answer, err = e.Serve(r.WithContext(ctx), &emitter)
		return err
	})
	emitted, emitErr := emitter.Result(nil)
	switch {
	case failure.IsOutage(emitErr):
		return job.Answer{}, emitErr
	case emitErr != nil: // This is the service's own fault, whatever the route made of it.
		return job.Answer{}, errors.New(emitErr.Error())
	case err != nil:
		return job.Answer{}, failure.OfOwner(ctx, err)
	}
	header := http.Header{correlationHeader: {flow}}
	maps.Copy(header, answer.Header)
	answer.Header = header
	tx.HoldWrites() // The route has returned, so the rest can go with the commit.
	return answer, emit.Save(ctx, tx, emitted...)
}

// requestSeed is the same for a request that is repeated after the database forgot it. A key
// can be used again once it is pruned, so the seed also names the period of retention.
func (a *api) requestSeed(ctx context.Context) string {
	if a.Retention <= 0 {
		return rand.Text()
	}
	period := time.Now().UnixNano() / int64(a.Retention)
	return fmt.Sprintf("%s\n%d %s", a.Service, period, idempotency.RequestID(ctx))
}
