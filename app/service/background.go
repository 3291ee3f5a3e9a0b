package service

import (
	"context"
	"fmt"
	"runtime/debug"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/pause"
)

// keepRunning runs a module's background work until it returns nil or ctx ends.
func (s *Service) keepRunning(ctx context.Context, m handlers.Module) {
	for failures := 1; ; failures++ {
		err := s.runBackground(ctx, m)
		if err == nil || ctx.Err() != nil {
			return
		}
		s.config.Log.Error("background work failed, will start again", "module", m.Name, "error", err)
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
	return m.Background(ctx, s.config.DB)
}
