package process

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"example.com/millrace/app/console"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/web"
)

type listeners struct {
	api, admin *http.Server
	migrated   atomic.Bool
}

func (s *Process) serveHTTP() (*listeners, error) {
	if err := s.settings.CheckAddresses(); err != nil {
		return nil, err
	}
	adminRoutes, err := s.adminRoutes()
	if err != nil {
		return nil, err
	}
	apiListener, err := listen("HTTP_ADDR", s.settings.HTTPAddr)
	if err != nil {
		return nil, err
	}
	adminListener, err := listen("ADMIN_ADDR", s.settings.AdminAddr)
	if err != nil {
		apiListener.Close()
		return nil, err
	}

	state, routes := &listeners{}, s.Handler()
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		if err := s.Ready(r.Context()); err != nil {
			reason := err.Error()
			idempotency.WriteProblem(w, http.StatusServiceUnavailable, strings.ToUpper(reason[:1])+reason[1:]+".")
			return
		}
		fmt.Fprintln(w, "ok")
	})
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		if !state.migrated.Load() {
			idempotency.WriteProblem(w, http.StatusServiceUnavailable, "The service is starting.")
			return
		}
		routes.ServeHTTP(w, r)
	})
	state.api = s.serve(apiListener, mux)
	state.admin = s.serve(adminListener, adminRoutes)
	return state, nil
}

// adminRoutes are the console, and behind its login the process's metrics and profiles. METRICS_TOKEN opens only /metrics.
func (s *Process) adminRoutes() (http.Handler, error) {
	config := console.Config{Token: s.settings.AdminToken}
	if config.Token == "" { // Then ADMIN_ADDR is on loopback.
		config.Guard = web.LocalNamesOnly
	}
	pages, err := console.New(s.Operator, config)
	if err != nil {
		return nil, err
	}
	metrics := promhttp.HandlerFor(s.registry, promhttp.HandlerOpts{})
	pages.Handle("GET", "/metrics", metrics)
	// pprof's cmdline is left out, because flags can hold passwords.
	pages.Handle("GET", "/debug/pprof/", http.HandlerFunc(pprof.Index))
	pages.Handle("GET", "/debug/pprof/profile", http.HandlerFunc(pprof.Profile))
	pages.Handle("GET", "/debug/pprof/trace", http.HandlerFunc(pprof.Trace))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/metrics" && web.HasBearer(r, s.settings.MetricsToken) {
			metrics.ServeHTTP(w, r)
			return
		}
		pages.ServeHTTP(w, r)
	}), nil
}

func (s *Process) requireToken(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case s.settings.APIToken == "":
			next.ServeHTTP(w, r)
		case web.HasBearer(r, s.settings.APIToken):
			next.ServeHTTP(w, idempotency.WithSharedToken(r))
		default:
			w.Header().Set("WWW-Authenticate", "Bearer")
			idempotency.WriteProblem(w, http.StatusUnauthorized, "Send the API token as Authorization: Bearer TOKEN.")
		}
	})
}

func (s *Process) serve(listener net.Listener, handler http.Handler) *http.Server {
	server := &http.Server{
		Addr: listener.Addr().String(), Handler: handler,
		ReadHeaderTimeout: 10 * time.Second, ReadTimeout: time.Minute, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
		ErrorLog: slog.NewLogLogger(s.log.Handler(), slog.LevelWarn),
	}
	go server.Serve(listener) //nolint:errcheck // it returns when the server is closed
	return server
}

// shutdown lets the API's running requests finish, for as long as the consumers may drain.
func (w *listeners) shutdown(ctx context.Context, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	defer cancel()
	_ = w.api.Shutdown(ctx) // close ends the rest
}

func (w *listeners) close() {
	w.api.Close()
	w.admin.Close()
}
