// Package provider calls someone else's HTTP API from an External or Call handler.
package provider

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/failure"
)

// A redirect would turn the POST into a GET, and its 200 would pass for a success.
var client = &http.Client{CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}

// Provider is one endpoint.
type Provider struct {
	Name string // for errors, such as "the carrier"
	URL  string
}

// Post sends body as JSON, and returns the first 64 KiB of a 2xx answer. Its error says what to do next:
// wait as Retry-After asks, wait out an outage, try again, or park the message.
func Post[Body any](ctx context.Context, to Provider, idempotencyKey string, body Body) ([]byte, error) {
	text, err := json.Marshal(body)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, to.URL, bytes.NewReader(text))
	if err != nil {
		return nil, fmt.Errorf("the address of %s is not a URL", to.Name)
	}
	request.Header.Set("Content-Type", "application/json")
	// The IETF draft wants the key in quotes. Providers have stored these keys bare, so quotes would make them new.
	request.Header.Set("Idempotency-Key", idempotencyKey)
	response, err := client.Do(request)
	if err != nil {
		// It is unwrapped because the outer error quotes the URL, which may hold a token.
		return nil, handlers.Outage(fmt.Errorf("call %s: %w", to.Name, errors.Unwrap(err)))
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(io.LimitReader(response.Body, 64<<10))
	if response.StatusCode >= 300 {
		return nil, refusal(response, fmt.Errorf("%s answered %d", to.Name, response.StatusCode))
	}
	return answer, handlers.Outage(err)
}

// misconfigured are the answers to a wrong address or wrong credentials. Like a redirect, they say nothing about the message.
var misconfigured = []int{
	http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound, http.StatusMethodNotAllowed, http.StatusProxyAuthRequired,
}

func refusal(response *http.Response, err error) error {
	switch status := response.StatusCode; {
	case status < 400, slices.Contains(misconfigured, status):
		return failure.Refused{Err: err}
	case status == http.StatusTooManyRequests:
		err = failure.Refused{Err: err}
	case status >= 500, status == http.StatusRequestTimeout, status == http.StatusConflict:
		err = failure.InDoubt{Err: err} // After a 409, an earlier call with this key is still running.
	default:
		return handlers.Permanent(err)
	}
	header := response.Header.Get("Retry-After")
	if seconds, parseErr := strconv.ParseUint(header, 10, 32); parseErr == nil && seconds > 0 {
		return handlers.RetryAfter(time.Duration(seconds)*time.Second, err)
	}
	if date, parseErr := http.ParseTime(header); parseErr == nil && time.Until(date) > 0 {
		return handlers.RetryAfter(time.Until(date), err)
	}
	return handlers.Outage(err)
}
