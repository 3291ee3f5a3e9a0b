package handlers

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"reflect"
	"slices"

	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/event"
)

// Route is one JSON endpoint. Make it with [Get], [Post], [Handle] or [Webhook], and adjust it with [Route.With].
type Route struct {
	Method, Path string
	Options      RouteOptions

	// Endpoint is what the constructor was given, in the form that the service runs.
	Endpoint job.Endpoint
}

// RouteOptions adjust one route.
type RouteOptions struct {
	// Middleware runs first, outermost first. That is before a stored answer is
	// replayed, so this is the place for authentication.
	Middleware []func(http.Handler) http.Handler

	// NoAPIToken lets requests in without API_TOKEN. It is for a route that is
	// public, or whose middleware checks credentials of its own.
	NoAPIToken bool
}

// With returns the route with the options that o sets. Middleware is added to what it has.
func (r Route) With(o RouteOptions) Route {
	r.Options.Middleware = slices.Concat(r.Options.Middleware, o.Middleware)
	r.Options.NoAPIToken = r.Options.NoAPIToken || o.NoAPIToken
	return r
}

// Get serves what handle returns. path is a net/http pattern such as /notes/{id}.
func Get[Out any](path string, handle func(context.Context, SQL, *http.Request) (Out, error)) Route {
	read := func(r *http.Request, db postgres.SQL) (job.Answer, error) {
		out, err := handle(r.Context(), db, r)
		if err != nil {
			return job.Answer{}, err
		}
		return answer(http.StatusOK, out)
	}
	e := endpoint[NoBody, Out](http.StatusOK)
	e.Read = read
	return Route{Method: http.MethodGet, Path: path, Endpoint: e}
}

// Post runs handle once per Idempotency-Key on the validated body, and answers
// 201 with what it returns. A [Permanent] error is a 422. Only a [Problem]'s text is sent to the client.
func Post[In Event, Out any](path string, handle func(context.Context, *Tx, *http.Request, In) (Out, error)) Route {
	return Handle(http.MethodPost, path, handle)
}

// Handle is [Post] for any method. It answers 200, or 201 to a POST, unless Out is a [Reply] or [NoBody].
// GET, HEAD and OPTIONS need no Idempotency-Key, and their transaction is read-only.
func Handle[In Event, Out any](
	method, path string, handle func(context.Context, *Tx, *http.Request, In) (Out, error),
) Route {
	status := http.StatusOK
	if method == http.MethodPost {
		status = http.StatusCreated
	}
	e := endpoint[In, Out](status)
	e.Serve = serve(status, handle)
	return Route{Method: method, Path: path, Endpoint: e}
}

// Webhook applies each event that a sender posts to path once, and answers 200. It needs neither
// API_TOKEN nor an Idempotency-Key. verify gets the raw body. It must check the sender's signature,
// and return the sender's id for the event. Its error is a 401. The request's path and its caller
// scope the ids, which are kept for good. Other content under a known id is a 409.
func Webhook[In Event](
	path string,
	verify func(r *http.Request, body []byte) (id string, err error),
	handle func(context.Context, *Tx, *http.Request, In) error,
) Route {
	withoutAnswer := func(ctx context.Context, tx *Tx, r *http.Request, in In) (NoBody, error) {
		return NoBody{}, handle(ctx, tx, r, in)
	}
	e := job.Endpoint{
		In: bodyType[In](), Status: http.StatusOK,
		Serve: serve(http.StatusOK, withoutAnswer), Verify: verify, Readable: readable[In],
	}
	return Route{Method: http.MethodPost, Path: path, Options: RouteOptions{NoAPIToken: true}, Endpoint: e}
}

// endpoint describes a route's bodies, for the contract.
func endpoint[In, Out any](status int) job.Endpoint {
	e := job.Endpoint{In: bodyType[In](), Out: bodyType[Out](), Status: status}
	if e.Out == nil {
		e.Status = http.StatusNoContent
		return e
	}
	t := e.Out
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if reply, ok := reflect.TypeAssert[interface{ bodyType() reflect.Type }](reflect.New(t)); ok {
		e.Out, e.Status = reply.bodyType(), 0
	}
	return e
}

func bodyType[Body any]() reflect.Type {
	if t := reflect.TypeFor[Body](); t != reflect.TypeFor[NoBody]() {
		return t
	}
	return nil
}

// readable returns the fields of a body that In holds, or the whole body if it cannot tell them.
func readable[In Event](body []byte) []byte {
	in, err := decode[In](body)
	if err != nil {
		return body
	}
	fields, err := json.Marshal(in)
	if err != nil || string(fields) == "{}" {
		return body
	}
	return fields
}

// WithCaller is for a middleware that has found out who made a request.
// Each caller then has Idempotency-Keys and webhook ids of its own.
func WithCaller(r *http.Request, caller string) *http.Request {
	return r.WithContext(context.WithValue(r.Context(), callerKey{}, caller))
}

// CallerOf returns what a middleware gave to [WithCaller], or "".
func CallerOf(ctx context.Context) string {
	caller, _ := ctx.Value(callerKey{}).(string)
	return caller
}

type callerKey struct{}

// NoBody as a route's input leaves the request's body unread. As its output it answers 204.
type NoBody struct{}

// Validate implements Event.
func (NoBody) Validate() error { return nil }

// Reply is a route's output with a status or headers of its own.
// With a status of 400 or more, the route's writes are rolled back.
type Reply[Body any] struct {
	Status int // Default: what Body alone would get.
	Header http.Header
	Body   Body
}

func (Reply[Body]) bodyType() reflect.Type { return bodyType[Body]() }

func (r Reply[Body]) answer(status int) (job.Answer, error) {
	a, err := answer(status, r.Body)
	a.Status = cmp.Or(r.Status, a.Status)
	a.Header = r.Header
	return a, err
}

func answer[Out any](status int, out Out) (job.Answer, error) {
	switch out := any(out).(type) {
	case interface {
		answer(status int) (job.Answer, error)
	}:
		return out.answer(status)
	case NoBody:
		return job.Answer{Status: http.StatusNoContent}, nil
	}
	body, err := json.Marshal(out)
	return job.Answer{Status: status, Body: append(body, '\n')}, err
}

func serve[In Event, Out any](
	status int, handle func(context.Context, *Tx, *http.Request, In) (Out, error),
) func(*http.Request, *emit.Emitter) (job.Answer, error) {
	return func(r *http.Request, emitter *emit.Emitter) (job.Answer, error) {
		in, err := readBody[In](r)
		if err != nil {
			return job.Answer{}, Problem(http.StatusBadRequest, err.Error())
		}
		out, err := handle(r.Context(), newTx(r.Context(), emitter), r, in)
		if err != nil {
			return job.Answer{}, err
		}
		return answer(status, out)
	}
}

func readBody[In Event](r *http.Request) (in In, err error) {
	if _, unread := any(in).(NoBody); unread {
		return in, nil
	}
	body, err := io.ReadAll(http.MaxBytesReader(nil, r.Body, 1<<20))
	if err != nil {
		return in, err
	}
	return decode[In](body)
}

func decode[In Event](body []byte) (in In, err error) {
	if err := event.Decode(body, &in); err != nil {
		return in, err
	}
	return in, in.Validate()
}
