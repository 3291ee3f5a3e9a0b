package job

import (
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
	Readable func(body []byte) []byte
}

// Answer is a route's successful response. Its body is JSON, or empty.
type Answer struct {
	Status int
	Header http.Header
	Body   []byte
}
