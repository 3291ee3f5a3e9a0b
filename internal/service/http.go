package service

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/admin"
	"example.com/millrace/internal/api"
)

type web struct {
	api, admin     *http.Server
	serving, ready atomic.Bool
}

func (s *Service) routes(metrics *admin.Metrics, committed func()) (http.Handler, error) {
	return api.New(api.Config{
		DB:          s.pools.api,
		Service:     s.settings.ServiceName,
		Formats:     s.Runtime.Formats,
		Timeout:     s.settings.HandlerTimeout,
		Connections: s.settings.DatabasePool / 3,
		Retention:   s.settings.Retention,
		Authorize:   s.requireToken,
		Committed:   committed,
		Observe:     metrics.ObserveRequest,
		Log:         s.log,
	}, s.modules...)
}

func (s *Service) serveHTTP(metrics *admin.Metrics, committed func()) (*web, error) {
	routes, err := s.routes(metrics, committed)
	if err != nil {
		return nil, err
	}
	if err := s.settings.CheckAddresses(); err != nil {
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

	state := &web{}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		if reason := s.whyUnready(r.Context(), state); reason != "" {
			idempotency.WriteProblem(w, http.StatusServiceUnavailable, reason)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		if !state.serving.Load() {
			idempotency.WriteProblem(w, http.StatusServiceUnavailable, "The service is starting.")
			return
		}
		routes.ServeHTTP(w, r)
	})
	state.api = s.serve(apiListener, mux)
	tokens := admin.Tokens{Admin: s.settings.AdminToken, Metrics: s.settings.MetricsToken}
	state.admin = s.serve(adminListener, admin.Handler(s.Operator, metrics, tokens))
	return state, nil
}

// whyUnready returns "" if the replica is ready. /readyz needs no token, so the causes stay in the log.
// It does not ask the broker: with the outbox, the API works without one.
func (s *Service) whyUnready(ctx context.Context, state *web) string {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	switch {
	case !state.ready.Load():
		return "The service is starting or stopping."
	case s.pingPrimary(ctx) != nil:
		return "The database does not answer, or takes no writes."
	}
	if name := s.unreadyModule(ctx); name != "" {
		return "The module " + name + " is not ready."
	}
	return ""
}

func (s *Service) requireToken(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case s.settings.APIToken == "":
			next.ServeHTTP(w, r)
		case admin.HasBearer(r, s.settings.APIToken):
			next.ServeHTTP(w, idempotency.WithSharedToken(r))
		default:
			w.Header().Set("WWW-Authenticate", "Bearer")
			idempotency.WriteProblem(w, http.StatusUnauthorized, "Send the API token as Authorization: Bearer TOKEN.")
		}
	})
}

func (s *Service) serve(listener net.Listener, handler http.Handler) *http.Server {
	server := &http.Server{
		Addr: listener.Addr().String(), Handler: handler,
		ReadHeaderTimeout: 10 * time.Second, ReadTimeout: time.Minute, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
		ErrorLog: slog.NewLogLogger(s.log.Handler(), slog.LevelWarn),
	}
	go server.Serve(listener) //nolint:errcheck // it returns when the server is closed
	return server
}

// shutdown lets the API's running requests finish.
func (w *web) shutdown(ctx context.Context) { _ = w.api.Shutdown(ctx) } // close ends the rest

func (w *web) close() {
	w.api.Close()
	w.admin.Close()
}
