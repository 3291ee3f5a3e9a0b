package job

import (
	"context"
	"errors"
	"net/http"
	"reflect"

	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/postgres"
)

// Endpoint is the owner's code for one route. It has either Read or Serve.
type Endpoint struct {
	// In and Out are the types of the two bodies, or nil for none. Status is that of a success, or 0 if the route chooses it.
	In, Out reflect.Type
	Status  int

	// Read needs no transaction.
	Read func(*http.Request, postgres.SQL) (Answer, error)

	// Serve finds its transaction in the request's context.
	Serve func(*http.Request, *emit.Emitter) (Answer, error)

	// Verify makes the route a webhook. It checks the signature over the raw body, and returns the sender's id for the event.
	Verify func(r *http.Request, body []byte) (id string, err error)

	// Readable returns what a webhook's Serve can read of a body.
	Readable func(r *http.Request, body []byte) []byte
}

// Answer is a route's successful response. Its body is JSON, unless its header says otherwise.
type Answer struct {
	Status int
	Header http.Header
	Body   []byte
}

// Reader runs queries on one of the API's connections.
type Reader func(ctx context.Context, queries func(context.Context, postgres.SQL) error) error

type readerKey struct{}

// WithReader returns a request's context, in which [Read] works.
func WithReader(ctx context.Context, r Reader) context.Context {
	return context.WithValue(ctx, readerKey{}, r)
}

// Read is the context's [Reader].
func Read(ctx context.Context, queries func(context.Context, postgres.SQL) error) error {
	read, ok := ctx.Value(readerKey{}).(Reader)
	if !ok {
		return errors.New("this request has not come through the service's handler, so it has no database")
	}
	return read(ctx, queries)
}
