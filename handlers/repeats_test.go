package handlers_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
)

func TestOnlyHeadersThatAreKnownToNameNobodyMayChangeInARepeat(t *testing.T) {
	kit := routesKit(t, handlers.Post("/posts", postSecret))
	incidental := []string{
		"Postman-Token", "Request-Start-Time", "X-Stainless-Retry-Count", "Amz-Sdk-Request", "X-Ms-Client-Request-Id",
		"Sentry-Trace", "Sec-Fetch-Site", "X-Amz-Cf-Id", "Cf-Connecting-Ip",
	}
	callers := []string{
		"X-Requester", "X-Requested-By", "X-Forwarded-Groups", "X-Forwarded-Prefix", "Sec-Username", "X-Runtime-Owner",
		"Content-Owner", "Cf-Worker", "X-Envoy-Peer-Metadata-Id", "Proxy-Authorization",
	}
	repeat := func(name string) (status int, body string) {
		require.Equal(t, http.StatusCreated, kit.Request("POST /posts", `{}`, "Idempotency-Key: "+name, name+": 1").Status)
		again := kit.Request("POST /posts", `{}`, "Idempotency-Key: "+name, name+": 2")
		return again.Status, again.Body
	}
	for _, name := range incidental {
		_, body := repeat(name)
		assert.Equal(t, `"secret"`, body, name)
	}
	for _, name := range callers {
		status, _ := repeat(name)
		assert.Equal(t, http.StatusUnprocessableEntity, status, name)
	}
	assert.Equal(t, len(incidental)+len(callers), countPosts(kit))
}

// The SHA-256 sums of these two requests begin with the same four bytes.
func TestAWebhookIsARepeatOnlyIfItsWholeHashIsTheSame(t *testing.T) {
	kit := routesKit(t, postsWebhook("/hook"))
	post := func(text string) int { return kit.Request("POST /hook", `{"text":"`+text+`"}`, "Event-Id: 1").Status }
	assert.Equal(t, []int{200, 409, 200}, []int{post("38845"), post("45389"), post("38845")})

	kit.Int(`UPDATE processed_messages SET fields = NULL RETURNING 1`) // Earlier releases stored only the short hashes.
	assert.Equal(t, []int{200, 409}, []int{post("38845"), post("other")})
	assert.Equal(t, 1, countPosts(kit))
}
