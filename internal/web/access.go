// Package web has what the console and the other pages share: their guards, and their stylesheet.
package web

import (
	"crypto/hmac"
	"net"
	"net/http"
	"net/url"
	"strings"
)

const pagePolicy = "default-src 'self'; img-src 'self' data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"

// IsLoopback reports whether a host name or address can only be this machine.
func IsLoopback(host string) bool {
	return strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback()
}

// HasBearer reports whether the request carries the token.
func HasBearer(r *http.Request, token string) bool {
	scheme, given, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	return token != "" && strings.EqualFold(scheme, "Bearer") && Same(strings.TrimSpace(given), token)
}

// Same compares secrets, in a time that tells nothing of them.
func Same(a, b string) bool { return hmac.Equal([]byte(a), []byte(b)) }

// Protect refuses writes from other sites, and keeps pages out of their frames and of caches.
func Protect(next http.Handler) http.Handler {
	return http.NewCrossOriginProtection().Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", pagePolicy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		r.Body = http.MaxBytesReader(w, r.Body, 64<<10)
		next.ServeHTTP(w, r)
	}))
}

// LocalNamesOnly guards pages on loopback that have no token. It refuses host names other than
// this machine's, under which another site could reach them through the user's browser.
func LocalNamesOnly(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !IsLoopback((&url.URL{Host: r.Host}).Hostname()) {
			http.Error(w, "Without a token, this page answers only under localhost or 127.0.0.1.", http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}
