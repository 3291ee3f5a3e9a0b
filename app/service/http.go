package service

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"example.com/millrace/app/admin"
	"example.com/millrace/idempotency"
	"example.com/millrace/pubsub/backend"
)

type web struct {
	api, admin      *http.Server
	migrated, ready atomic.Bool
}

func (s *Service) serveHTTP(metrics *admin.Metrics) (*web, error) {
	api, err := s.Runtime.API(s.modules...)
	if err != nil {
		return nil, err
	}
	apiListener, err := listen("HTTP_ADDR", s.settings.HTTPAddr, "API_TOKEN", s.settings.APIToken)
	if err != nil {
		return nil, err
	}
	adminListener, err := listen("ADMIN_ADDR", s.settings.AdminAddr, "ADMIN_TOKEN", s.settings.AdminToken)
	if err != nil {
		apiListener.Close()
		return nil, err
	}

	state := &web{}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), 2*time.Second)
		defer cancel()
		// The route needs no token, so the causes stay in the log.
		switch {
		case !state.ready.Load():
			idempotency.WriteProblem(w, http.StatusServiceUnavailable, "The service is starting or stopping.")
		case s.pingPrimary(ctx) != nil:
			idempotency.WriteProblem(w, http.StatusServiceUnavailable, "The database does not answer, or takes no writes.")
		case s.Brokers[0].Ping(ctx) != nil:
			idempotency.WriteProblem(w, http.StatusServiceUnavailable, "The broker does not answer.")
		case s.Operator.Health.Has(brokerSettings[0], backend.ErrRefused):
			idempotency.WriteProblem(w, http.StatusServiceUnavailable, "The broker refuses a consumer.")
		default:
			fmt.Fprintln(w, "ok")
		}
	})
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		switch {
		case s.settings.APIToken != "" && !admin.HasBearer(r, s.settings.APIToken):
			w.Header().Set("WWW-Authenticate", "Bearer")
			idempotency.WriteProblem(w, http.StatusUnauthorized, "Send the API token as Authorization: Bearer TOKEN.")
		case !state.migrated.Load():
			idempotency.WriteProblem(w, http.StatusServiceUnavailable, "The service is starting.")
		default:
			api.ServeHTTP(w, r)
		}
	})
	state.api = s.serve(apiListener, mux)
	state.admin = s.serve(adminListener, admin.Handler(s.Operator, metrics, s.settings.AdminToken))
	return state, nil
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
