package idempotency

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestACertificateIsACredentialAndASharedTokenIsNot(t *testing.T) {
	credentialsOf := func(r *http.Request) string { return newRequest(r, r.URL.RequestURI(), "k", "", nil).credentials }
	r := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", nil)
	r.Header.Set("Authorization", "Bearer of all")
	assert.NotEmpty(t, credentialsOf(r))
	r = WithSharedToken(r)
	assert.Empty(t, credentialsOf(r))
	r.TLS = &tls.ConnectionState{PeerCertificates: []*x509.Certificate{{Raw: []byte("alice")}}}
	assert.NotEmpty(t, credentialsOf(r))
}

func TestARequestsStoredFingerprintStaysValid(t *testing.T) {
	r := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/a?b=c", nil)
	assert.Equal(t, "2309fbc90618b4f100d964e58cdaafb627cbf9726d3a5bf862e199d8aaa6ac23",
		fmt.Sprintf("%x", newRequest(r, r.URL.RequestURI(), "k", "", []byte(`{"b": 1.0, "a": 2}`)).fingerprint))
}

func FuzzIdempotencyKey(f *testing.F) {
	for _, seed := range []string{"k", `"k\"1"`, `"`, `""`, "a\nb", `"\\"`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		key, ok := keyOf(http.Header{"Idempotency-Key": {value}})
		if !ok {
			return
		}
		require.NotContains(t, key, "\n", "it could reach a caller's key")
		quoted := `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(key) + `"`
		again, ok := keyOf(http.Header{"Idempotency-Key": {quoted}})
		require.True(t, ok)
		require.Equal(t, key, again)
	})
}

func FuzzRequestFingerprint(f *testing.F) {
	for _, seed := range []string{``, `{"b": [1e400, null], "a": "\ud800"}`, `[[[`, "\xff"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		canonical := CanonicalBody(body)
		require.Equal(t, canonical, CanonicalBody(canonical))
		var compact bytes.Buffer
		if json.Compact(&compact, body) != nil {
			require.Equal(t, body, canonical)
			return
		}
		require.Equal(t, canonical, CanonicalBody(compact.Bytes()))
		require.NotEqual(t, canonical, CanonicalBody(fmt.Appendf(nil, "[%s]", body)))
	})
}
