package console

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"strings"
	"sync"
	"time"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/web"
)

const (
	sessionLength = 12 * time.Hour

	// The stylesheet needs the token too, so the login form carries its own.
	loginPolicy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; " +
		"form-action 'self'; frame-ancestors 'none'"
)

// logins keeps the browsers' sessions. Any replica takes a session, until one has logged it out.
type logins struct {
	*Console
	token string

	mu    sync.Mutex
	known map[string]bool // whether a session was open when this replica last heard, for while the database is away
}

func (c *Console) requireLogin(token string, next http.Handler) http.Handler {
	l := &logins{Console: c, token: token, known: map[string]bool{}}
	c.Handle("POST", "/logout", http.HandlerFunc(l.logOut))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		isLogin := c.pageOf(r) == "/login"
		logsIn := isLogin && r.Method == http.MethodPost
		open := web.HasBearer(r, token) || l.isOpen(r)
		switch {
		case open && isLogin:
			c.redirect(w, r, l.destination(r))
		case open:
			next.ServeHTTP(w, r)
		case logsIn && web.Same(r.PostFormValue("token"), token):
			session := fmt.Sprint(time.Now().Add(sessionLength).Unix(), "-", rand.Text())
			l.remember(session, true)
			l.setSession(w, r, l.sign(session), 0)
			c.redirect(w, r, l.destination(r))
		default:
			w.Header().Set("Content-Security-Policy", loginPolicy)
			w.Header().Set("WWW-Authenticate", "Bearer")
			render(c, w, http.StatusUnauthorized, "login", struct {
				Refused bool
				Next    string
			}{logsIn, l.destination(r)})
		}
	})
}

// sign makes a cookie of a session, so that the cookie need not hold the token.
// It opens no other console, even one that has the same token.
func (l *logins) sign(session string) string {
	mac := hmac.New(sha256.New, []byte(l.token))
	fmt.Fprintln(mac, l.svc.Config.Name, l.base, session)
	return fmt.Sprintf("%s.%x", session, mac.Sum(nil))
}

// sessionOf returns "" unless the request's cookie is signed and in date.
func (l *logins) sessionOf(r *http.Request) string {
	cookie, err := r.Cookie(l.cookieName(r))
	if err != nil {
		return ""
	}
	session, _, _ := strings.Cut(cookie.Value, ".")
	if hasExpired(session) || !web.Same(cookie.Value, l.sign(session)) {
		return ""
	}
	return session
}

func hasExpired(session string) bool {
	expires, _, _ := strings.Cut(session, "-")
	return number(expires) <= time.Now().Unix()
}

func (l *logins) isOpen(r *http.Request) bool {
	session := l.sessionOf(r)
	if session == "" {
		return false
	}
	ctx, cancel := context.WithTimeout(r.Context(), time.Second)
	defer cancel()
	open, err := operate.Promptly(ctx, func(ctx context.Context) (open bool, err error) {
		err = l.svc.DB.QueryRowContext(ctx, `SELECT NOT EXISTS (SELECT FROM millrace_operator_logouts WHERE session = $1)`, session).Scan(&open)
		return open, err
	})
	if err == nil {
		l.remember(session, open)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.known[session]
}

// remember never opens a session again that has been closed.
func (l *logins) remember(session string, open bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.DeleteFunc(l.known, func(session string, _ bool) bool { return hasExpired(session) })
	if _, heard := l.known[session]; !heard || !open {
		l.known[session] = open
	}
}

// logOut goes on trying to tell the other replicas, if the database is away.
func (l *logins) logOut(w http.ResponseWriter, r *http.Request) {
	if session := l.sessionOf(r); session != "" {
		l.remember(session, false)
		telling, cancel := context.WithTimeout(r.Context(), time.Second)
		defer cancel()
		contain.Wait(telling, func() {
			for !hasExpired(session) && postgres.IsTransient(l.tellOthers(session)) {
				time.Sleep(time.Second)
			}
		})
	}
	l.setSession(w, r, "", -1)
	l.redirect(w, r, "/")
}

func (l *logins) tellOthers(session string) error {
	_, err := l.svc.DB.ExecContext(context.Background(), `
		WITH expired AS (DELETE FROM millrace_operator_logouts WHERE expires < now())
		INSERT INTO millrace_operator_logouts VALUES ($1, now() + make_interval(secs => $2)) ON CONFLICT DO NOTHING`, session, sessionLength.Seconds())
	return err
}

var localPage = regexp.MustCompile(`^/([\w-]+/?)*(\?[[:graph:]]*)?$`)

// destination returns the page to show after the login. It is always one of this console's.
func (l *logins) destination(r *http.Request) string {
	var wanted string
	if l.pageOf(r) == "/login" {
		wanted = r.URL.Query().Get("next")
	} else if r.Method == http.MethodGet {
		wanted = strings.TrimSuffix(l.pageOf(r)+"?"+r.URL.RawQuery, "?")
	}
	if !localPage.MatchString(wanted) {
		return "/"
	}
	return wanted
}

// cookieName keeps consoles apart. A browser sends a cookie to all of a host's ports, and to all that lies under its path.
func (l *logins) cookieName(r *http.Request) string {
	return "millrace_session" + (&url.URL{Host: r.Host}).Port() + url.QueryEscape(l.base)
}

// cookiePath keeps the cookie from the rest of the server. It ends before a part that clients would not read alike.
func (l *logins) cookiePath() string {
	if i := strings.IndexAny(l.base, "%;"); i >= 0 {
		return path.Dir(l.base[:i])
	}
	return cmp.Or(l.base, "/")
}

func (l *logins) setSession(w http.ResponseWriter, r *http.Request, value string, maxAge int) {
	http.SetCookie(w, &http.Cookie{
		Name:     l.cookieName(r),
		Value:    value,
		Path:     l.cookiePath(),
		MaxAge:   maxAge,
		HttpOnly: true,
		SameSite: http.SameSiteStrictMode,
		Secure:   r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https",
	})
}
