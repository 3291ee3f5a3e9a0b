package admin

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
)

const (
	sessionCookie = "millrace_session"
	sessionLength = 12 * time.Hour
)

// IsLoopback reports whether a host name or address can only be this machine.
func IsLoopback(host string) bool {
	return strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback()
}

// HasBearer reports whether the request carries the token.
func HasBearer(r *http.Request, token string) bool {
	scheme, given, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	return strings.EqualFold(scheme, "Bearer") && same(strings.TrimSpace(given), token)
}

func same(a, b string) bool { return hmac.Equal([]byte(a), []byte(b)) }

// Protect guards pages. It refuses writes from other sites. With a token it
// wants that, or a login. Without one it refuses host names other than this
// machine's, under which another site could reach it through the user's browser.
func Protect(token string, next http.Handler) http.Handler {
	return http.NewCrossOriginProtection().Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", "default-src 'self'; img-src 'self' data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		r.Body = http.MaxBytesReader(w, r.Body, 64<<10)
		switch {
		case token == "" && !IsLoopback((&url.URL{Host: r.Host}).Hostname()):
			http.Error(w, "Without a token, this page answers only under localhost or 127.0.0.1.", http.StatusForbidden)
		case token == "", HasBearer(r, token), hasSession(r, token):
			next.ServeHTTP(w, r)
		case r.Method == http.MethodPost && r.URL.Path == "/login" && same(r.PostFormValue("token"), token):
			http.SetCookie(w, &http.Cookie{
				Name: sessionCookie, Value: session(token, time.Now().Add(sessionLength).Unix()), Path: "/",
				HttpOnly: true, SameSite: http.SameSiteStrictMode, Secure: r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https",
			})
			http.Redirect(w, r, "/", http.StatusSeeOther)
		default:
			// The stylesheet needs the token too, so the form carries its own.
			w.Header().Set("Content-Security-Policy", "default-src 'none'; img-src data:; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'")
			w.Header().Set("WWW-Authenticate", "Bearer")
			render(w, http.StatusUnauthorized, "login", r.URL.Path == "/login" && r.Method == http.MethodPost)
		}
	}))
}

// session is an expiry time signed with the token, so the cookie does not hold the token.
func session(token string, expires int64) string {
	mac := hmac.New(sha256.New, []byte(token))
	fmt.Fprint(mac, expires)
	return fmt.Sprintf("%d.%x", expires, mac.Sum(nil))
}

func hasSession(r *http.Request, token string) bool {
	cookie, err := r.Cookie(sessionCookie)
	if err != nil {
		return false
	}
	text, _, _ := strings.Cut(cookie.Value, ".")
	expires, _ := strconv.ParseInt(text, 10, 64)
	return expires > time.Now().Unix() && same(cookie.Value, session(token, expires))
}
