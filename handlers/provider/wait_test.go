package provider_test

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers/provider"
	"example.com/millrace/internal/failure"
)

func TestAnAnswerWithRetryAfterIsWaitedFor(t *testing.T) {
	t.Parallel()
	const providersClock = "Mon, 01 Jan 2001 12:00:00 GMT"
	for _, c := range []struct {
		status     int
		retryAfter string
		want       time.Duration
	}{
		{429, "8", 8 * time.Second},
		{429, "8.0", 8 * time.Second},
		{503, "0.25", 250 * time.Millisecond},
		{403, "60", time.Minute},
		{413, "60", time.Minute},
		{429, "Mon, 01 Jan 2001 12:00:30 GMT", 30 * time.Second},
		{429, "99999999999999999999", 365 * 24 * time.Hour},
		{429, "soon", 0},
		{429, "NaN", 0},
		{400, "-1", 0},
		{403, "", 0},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Date", providersClock)
			w.Header().Set("Retry-After", c.retryAfter)
			w.WriteHeader(c.status)
		}))
		_, err := provider.Post(t.Context(), provider.Provider{Name: "the bank", URL: server.URL}, "key", "a card")
		server.Close()
		delay, _ := failure.Delay(err)
		assert.Equal(t, c.want, delay, "%+v", c)
		assert.Equal(t, c.want > 0 || c.status == http.StatusTooManyRequests, failure.IsOutage(err), "%+v", c)
	}
}
