package handlers

import (
	"cmp"
	"context"
	"net/http"
	"reflect"
	"slices"

	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
)

// Route is one endpoint. Make it with [Get], [Post], [Handle] or [Webhook], and adjust it with [Route.With].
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

	// Auth declares the credentials that the middleware checks, for the OpenAPI document.
	Auth *Auth

	// Parameters declares what the route reads from the query and the headers. A request that lacks a required one is a 400.
	Parameters []Parameter
}

// Auth is a kind of credentials. Set one of its fields.
type Auth struct {
	Scheme         string // of the header Authorization, such as "basic". Default: "bearer".
	Header, Cookie string // the name of one that holds a key, such as X-API-Key
}

// Parameter is a text in a request's query, or with InHeader in its headers.
type Parameter struct {
	Name, Description  string
	Required, InHeader bool
}

// With returns the route with the options that o sets. Middleware and parameters are added to what it has.
func (r Route) With(o RouteOptions) Route {
	r.Options.Middleware = slices.Concat(r.Options.Middleware, o.Middleware)
	r.Options.NoAPIToken = r.Options.NoAPIToken || o.NoAPIToken
	r.Options.Auth = cmp.Or(o.Auth, r.Options.Auth)
	r.Options.Parameters = slices.Concat(r.Options.Parameters, o.Parameters)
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

// Query lets a route's middleware read the service's database. It takes one of the API's connections until queries returns.
func Query(r *http.Request, queries func(context.Context, SQL) error) error {
	return job.Read(r.Context(), func(ctx context.Context, db postgres.SQL) error { return queries(ctx, db) })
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
