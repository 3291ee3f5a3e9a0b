package service

import (
	"context"
	"errors"
	"net/http"
	"time"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/api"
	"example.com/millrace/internal/postgres"
)

// patience is how long a request or a probe waits to learn whether the service can serve.
const patience = 2 * time.Second

// Handler serves the modules' routes and webhooks, at the paths that they name. To mount it
// elsewhere, use [http.StripPrefix]. It lets everyone in, unless you wrap it or set [Config.Authorize].
func (s *Service) Handler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := s.admitPromptly(r.Context()); err != nil {
			s.config.Log.Warn("request refused, because the service has not started", "error", err)
			idempotency.WriteProblem(w, http.StatusServiceUnavailable, "The service is starting.")
			return
		}
		s.routes.ServeHTTP(w, r)
	})
}

func (s *Service) admitPromptly(ctx context.Context) error {
	if s.admitted.Load() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return s.admit(ctx)
}

func (s *Service) newRoutes() (http.Handler, error) {
	return api.New(api.Config{
		DB:          s.pools.api,
		Service:     s.config.Name,
		Formats:     s.runtime.Formats,
		Timeout:     s.config.HandlerTimeout,
		Connections: s.config.Connections / 3,
		Retention:   s.config.Retention,
		Authorize:   s.config.Authorize,
		Committed:   s.wakeRelay,
		Observe:     s.metrics.observeRequest,
		Log:         s.config.Log,
	}, s.config.Modules...)
}

func (s *Service) wakeRelay() {
	if s.relay != nil {
		s.relay.Wake()
	}
}

// Ready is for a readiness probe. It returns nil while [Service.Run] runs, the database takes writes and each module's own
// Ready passes. It does not ask the broker: with the outbox, the routes work without one.
// Its error may be shown to anyone, since the causes stay in the log.
func (s *Service) Ready(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if !s.ready.Load() {
		return errors.New("the service is starting or stopping")
	}
	switch err := s.pools.chores.PingContext(ctx); {
	case postgres.IsRefused(err):
		return errors.New("the database refuses the login")
	case err != nil:
		return errors.New("the database does not answer, or takes no writes")
	}
	for _, m := range s.config.Modules {
		if m.Ready == nil {
			continue
		}
		if err := m.Ready(ctx); err != nil {
			s.config.Log.Warn("not ready", "module", m.Name, "error", err)
			return errors.New("the module " + m.Name + " is not ready")
		}
	}
	return nil
}
