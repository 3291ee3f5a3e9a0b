package handlertest

import (
	"crypto/rand"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/api"
)

// Response is a route's answer, with the events that its request emitted.
type Response struct {
	Status  int
	Header  http.Header
	Body    string
	Emitted []Emitted
}

// Request calls a route through its middleware. target is like "POST /notes", and each
// header like "Authorization: Bearer x". Without an Idempotency-Key it sends a new one.
func (k *Kit) Request(target, body string, headers ...string) Response {
	k.t.Helper()
	method, path, ok := strings.Cut(target, " ")
	require.True(k.t, ok, `write the target like "POST /notes"`)
	r := httptest.NewRequestWithContext(k.t.Context(), method, path, strings.NewReader(body))
	r.Header.Set("Idempotency-Key", rand.Text())
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ":")
		r.Header.Set(name, strings.TrimSpace(value))
	}
	for topic, f := range k.formats {
		if f.Prepare != nil {
			_ = f.Prepare(k.t.Context(), topic) // As in the service, a failure is left for an emit to report.
		}
	}
	routes, err := api.New(api.Config{DB: k.withHooks(), Service: "test", Formats: k.formats, Log: k.log(), ClockAhead: k.elapsed}, k.modules...)
	require.NoError(k.t, err)
	w := httptest.NewRecorder()
	routes.ServeHTTP(w, r)
	return Response{w.Code, w.Header(), strings.TrimSpace(w.Body.String()), k.takeEmitted()}
}
