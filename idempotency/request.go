package idempotency

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"strings"
)

// request is what identifies an HTTP request and its repeats.
type request struct {
	bareKey     string // as the client sent it
	key         string // as it is stored, with its caller
	fingerprint []byte
	host        string
	credentials string // empty if it shows none
	unknown     string // the headers that might be credentials too
}

func newRequest(r *http.Request, target, key, caller string, body []byte) request {
	fingerprint := sha256.Sum256(fmt.Appendf(nil, "%s %s\n%s", r.Method, target, CanonicalBody(body)))
	req := request{bareKey: key, key: key, fingerprint: fingerprint[:], host: HostName(r)}
	req.credentials, req.unknown = comparedHeaders(r)
	if caller != "" {
		// No client can send a line break in its key, so no client can reach another's.
		req.key = fmt.Sprintf("%x\n%s", sha256.Sum256([]byte(caller)), key)
	}
	return req
}

// proof is the hash that a request must match to get the answer under storedKey.
// A key with a caller already says whose it is, so that caller may change its credentials.
func (req request) proof(storedKey string) []byte {
	credentials := req.credentials + req.unknown
	if storedKey != req.bareKey {
		credentials = ""
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %s", storedKey, req.host, credentials))
	return sum[:]
}

// owns reports whether the stored answer was given to whoever makes this request.
func (req request) owns(stored storedAnswer) bool {
	if stored.proof == nil { // Nothing was recorded, so only a caller's own key tells one client from another.
		return stored.key != req.bareKey || req.credentials == ""
	}
	return bytes.Equal(stored.proof, req.proof(stored.key))
}

// keepable returns the headers that a repeat may get. Any client can repeat an anonymous request, so that gets no cookie.
func (req request) keepable(header http.Header) http.Header {
	header = header.Clone()
	if req.key == req.bareKey && req.credentials == "" {
		header.Del("Set-Cookie")
	}
	return header
}

var (
	validKey = regexp.MustCompile(`^[ -~]{1,255}$`)
	unescape = strings.NewReplacer(`\"`, `"`, `\\`, `\`)
)

// keyOf returns the request's one Idempotency-Key, which may be quoted or bare.
func keyOf(header http.Header) (key string, ok bool) {
	key = header.Get("Idempotency-Key")
	if len(key) >= 2 && key[0] == '"' && key[len(key)-1] == '"' {
		key = unescape.Replace(key[1 : len(key)-1])
	}
	return key, validKey.MatchString(key) && len(header.Values("Idempotency-Key")) == 1
}

// CanonicalBody returns a JSON body without its spacing and with its keys in order, and any other body as it is.
// Hashes of the result are stored, so it must never change.
func CanonicalBody(body []byte) []byte {
	if !json.Valid(body) {
		return body
	}
	var value any
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.UseNumber()
	_ = decoder.Decode(&value) // It is valid, so neither call fails.
	body, _ = json.Marshal(value)
	return body
}

// HostName returns the name that a request was sent to, which may stand for
// a tenant. It is empty for an address, which stands only for a replica.
func HostName(r *http.Request) string {
	host := cmp.Or(r.Header.Get("X-Forwarded-Host"), r.Host)
	name := strings.ToLower((&url.URL{Host: host}).Hostname())
	if _, err := netip.ParseAddr(name); err == nil || name == "localhost" {
		return ""
	}
	return name
}

type sharedTokenKey struct{}

// WithSharedToken is for a middleware that has found the Authorization header to hold
// the one token of all clients. That tells none from another, and may change between repeats.
func WithSharedToken(r *http.Request) *http.Request {
	return r.WithContext(context.WithValue(r.Context(), sharedTokenKey{}, true))
}
