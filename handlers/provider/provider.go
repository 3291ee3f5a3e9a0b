// Package provider calls someone else's HTTP API from an External or Call handler.
package provider

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"example.com/millrace/handlers"
)

// Provider is one API.
type Provider struct {
	Name string // for errors, such as "the carrier"
	URL  string

	// Header goes with every request, such as Authorization.
	Header http.Header

	// KeyHeader is where the provider wants the idempotency key. Default: Idempotency-Key.
	KeyHeader string

	// Refusals are further statuses by which this provider says that it has done nothing, such as 503.
	// Name one only if no proxy in front of it answers so for a request that it has passed on.
	Refusals []int

	// Client sends the requests, for a proxy, a certificate or OAuth. It follows no redirect unless it has a CheckRedirect.
	Client *http.Client
}

// Request is one call. The zero value is a POST to the provider's URL, with no body.
type Request struct {
	Method string

	// Path is added to the provider's URL. Each segment is escaped, so it may be anyone's text.
	Path  []string
	Query url.Values

	// Header replaces those of the provider's that have the same names.
	Header http.Header

	// The body is the first of these that is set. Give Body a Content-Type.
	JSON any
	Form url.Values
	Body []byte
}

// maxAnswer is how much of an answer's body is read.
const maxAnswer = 1 << 20

// Post is [Do] for a POST of body as JSON.
func Post[Body any](ctx context.Context, to Provider, idempotencyKey string, body Body) ([]byte, error) {
	return Do(ctx, to, idempotencyKey, Request{JSON: body})
}

// Do sends a request, and returns the first MiB of a 2xx answer. Any other answer is an [Error]. Returned from the
// handler, the error says what to do next: wait as Retry-After asks, wait out an outage, try again, or park the message.
func Do(ctx context.Context, to Provider, idempotencyKey string, r Request) ([]byte, error) {
	request, err := to.build(ctx, r)
	if err != nil {
		return nil, err
	}
	// The IETF draft wants the key in quotes. Providers have stored these keys bare, so quotes would make them new.
	request.Header.Set(cmp.Or(to.KeyHeader, "Idempotency-Key"), idempotencyKey)
	response, err := to.client().Do(request)
	if err != nil {
		// It is unwrapped because the outer error quotes the URL, which may hold a token.
		return nil, handlers.Outage(fmt.Errorf("call %s: %w", to.Name, errors.Unwrap(err)))
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	if response.StatusCode >= 300 && err == nil {
		return nil, classify(&Error{Provider: to.Name, Status: response.StatusCode, Header: response.Header, Body: answer}, to.Refusals)
	}
	return answer, handlers.Outage(err)
}

func (p Provider) build(ctx context.Context, r Request) (*http.Request, error) {
	body, contentType, err := r.body()
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, cmp.Or(r.Method, http.MethodPost), p.URL, bytes.NewReader(body))
	if err != nil {
		return nil, fmt.Errorf("the address of %s is not a URL, or the method is not valid", p.Name)
	}
	for _, segment := range r.Path {
		if segment == "" || segment == "." || segment == ".." { // It would name another resource, however it is escaped.
			return nil, handlers.Permanent(fmt.Errorf("%q cannot be part of a path of %s", segment, p.Name))
		}
		request.URL.Path = cmp.Or(request.URL.Path, "/")
		request.URL = request.URL.JoinPath(url.PathEscape(segment))
	}
	if request.URL.RawQuery != "" && len(r.Query) > 0 {
		request.URL.RawQuery += "&"
	}
	request.URL.RawQuery += r.Query.Encode()
	if contentType != "" {
		request.Header.Set("Content-Type", contentType)
	}
	for _, header := range []http.Header{p.Header, r.Header} {
		for name, values := range header {
			request.Header[http.CanonicalHeaderKey(name)] = values
		}
	}
	return request, nil
}

func (r Request) body() (body []byte, contentType string, err error) {
	switch {
	case r.JSON != nil:
		body, err = json.Marshal(r.JSON)
		return body, "application/json", err
	case r.Form != nil:
		return []byte(r.Form.Encode()), "application/x-www-form-urlencoded", nil
	}
	return r.Body, "", nil
}

// transport keeps a connection for each call that may run at once. Go's default keeps two.
var transport = func() *http.Transport {
	t := http.DefaultTransport.(*http.Transport).Clone()
	t.MaxIdleConnsPerHost = t.MaxIdleConns
	return t
}()

// client follows no redirect, which would turn a POST into a GET whose 200 would pass for a success.
func (p Provider) client() *http.Client {
	client := *cmp.Or(p.Client, &http.Client{})
	if client.Transport == nil {
		client.Transport = transport
	}
	if client.CheckRedirect == nil {
		client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	}
	return &client
}
