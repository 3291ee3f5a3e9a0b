package provider_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers/provider"
	"example.com/millrace/internal/failure"
)

// echo has a certificate that only its own client trusts.
func echo(t *testing.T, status int) provider.Provider {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("Location", "/elsewhere")
		w.WriteHeader(status)
		fmt.Fprint(w, r.Method, " ", r.RequestURI, r.Header["Authorization"], r.Header["Content-Type"], r.Header["Request-Id"], string(body))
	}))
	t.Cleanup(server.Close)
	return provider.Provider{
		Name: "the bank", URL: server.URL + "/v1?token=secret", KeyHeader: "Request-Id",
		Header: http.Header{"authorization": {"Bearer secret"}}, Client: server.Client(),
	}
}

func TestARequestIsSentAsItWasDescribed(t *testing.T) {
	t.Parallel()
	bank := echo(t, http.StatusOK)
	for want, request := range map[string]provider.Request{
		`POST /v1?token=secret[Bearer secret] [application/json] [key]{"a":1}`: {JSON: map[string]int{"a": 1}},
		`PUT /v1/cards/..%2Fx%3F%25?token=secret&q=a%26b[Bearer secret] [application/x-www-form-urlencoded] [key]a=1`: {
			Method: http.MethodPut, Path: []string{"cards", "../x?%"}, Query: url.Values{"q": {"a&b"}}, Form: url.Values{"a": {"1"}},
		},
		`DELETE /v1?token=secret[Basic other] [text/xml] [key]<a/>`: {
			Method: http.MethodDelete, Body: []byte("<a/>"),
			Header: http.Header{"Authorization": {"Basic other"}, "Content-Type": {"text/xml"}},
		},
	} {
		answer, err := provider.Do(t.Context(), bank, "key", request)
		require.NoError(t, err)
		assert.Equal(t, want, string(answer))
	}
	for _, segment := range []string{"", ".", ".."} {
		_, err := provider.Do(t.Context(), bank, "key", provider.Request{Path: []string{"cards", segment}})
		assert.True(t, failure.IsPermanent(err), "%q gave %v", segment, err)
	}
}

func TestAnyOtherAnswerIsAnErrorWithItsStatusAndBody(t *testing.T) {
	t.Parallel()
	for _, status := range []int{302, 401, 402, 429, 503} {
		_, err := provider.Post(t.Context(), echo(t, status), "key", "a card")
		require.EqualError(t, err, fmt.Sprint("the bank answered ", status))
		answer, ok := provider.Answered(err, status)
		require.True(t, ok)
		assert.Contains(t, string(answer.Body), "a card")
		_, ok = provider.Answered(err, http.StatusTeapot)
		assert.False(t, ok)
	}
}
