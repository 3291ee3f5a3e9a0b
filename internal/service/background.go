package service

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/store/readmodel"
	"example.com/millrace/internal/store/waiting"
	"example.com/millrace/pubsub/sqlbroker"
)

// keepRunning runs a module's background work until it returns nil or ctx ends.
func (s *Service) keepRunning(ctx context.Context, m handlers.Module) {
	for failures := 1; ; failures++ {
		err := s.runBackground(ctx, m)
		if err == nil || ctx.Err() != nil {
			return
		}
		s.log.Error("background work failed, will start again", "module", m.Name, "error", err)
		if !pause.Backoff(ctx, failures) {
			return
		}
	}
}

func (s *Service) runBackground(ctx context.Context, m handlers.Module) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	return m.Background(ctx, s.pools.background[m.Name])
}

// unreadyModule returns the name of a module whose own check fails, or "".
func (s *Service) unreadyModule(ctx context.Context) string {
	for _, m := range s.modules {
		if m.Ready == nil {
			continue
		}
		if err := m.Ready(ctx); err != nil {
			s.log.Warn("not ready", "module", m.Name, "error", err)
			return m.Name
		}
	}
	return ""
}

func (s *Service) prune(ctx context.Context) {
	retention := s.settings.Retention
	interval := min(max(retention/4, 100*time.Millisecond), time.Minute)
	for running := true; running; running = pause.For(ctx, interval) {
		_, err := idempotency.PruneExcept(ctx, s.pools.chores, retention, s.markersInUse())
		err = errors.Join(err, sqlbroker.Prune(ctx, s.pools.chores, retention))
		if err != nil && ctx.Err() == nil {
			s.log.Warn("pruning failed, will try again", "error", err)
		}
	}
}

// markersInUse selects what waiting messages and rebuilds need. The messages of a stalled
// consumer are still on the broker, and would become too old if its pruning went on.
func (s *Service) markersInUse() string {
	conditions := []string{waiting.InUse, "p.consumer IN (SELECT consumer " + readmodel.Behind + ")"}
	for _, c := range s.consumers {
		if s.Operator.Health.Of(c.Name).Err != nil {
			conditions = append(conditions, "p.consumer = "+pq.QuoteLiteral(c.Name))
		}
	}
	return strings.Join(conditions, " OR ")
}
