package service

import (
	"context"
	"errors"
	"time"

	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
)

// start does all that comes before the first message. It returns nil too if ctx ends first.
func (s *Service) start(ctx context.Context) error {
	admit := func(ctx context.Context) error {
		if err := s.admit(ctx); err != nil && !errors.Is(err, errNewType) {
			return err
		}
		return s.claimSchema(ctx)
	}
	if err := pause.Await(ctx, s.config.Log, admit, postgres.IsFinal); err != nil || ctx.Err() != nil {
		return err
	}
	s.prepareFormats(ctx)

	brokerRefuses := func(err error) bool { return errors.Is(err, backend.ErrRefused) }
	declare := func(ctx context.Context) error {
		err := s.Declare(ctx)
		s.ready.Store(s.admitted.Load() && err != nil && !brokerRefuses(err)) // The routes work while the broker is away.
		return err
	}
	if err := pause.Await(ctx, s.config.Log, declare, brokerRefuses); err != nil || ctx.Err() != nil {
		return err
	}
	if err := pause.Await(ctx, s.config.Log, s.runtime.Ledger.Enter, postgres.IsFinal); err != nil || ctx.Err() != nil {
		return err
	}
	s.admitted.Store(true)
	return nil
}

var errNewType = errors.New("this build gives a consumer a new type, which the replicas that run would not know to keep; " +
	"it can emit once Run has started, here or on another replica")

// admit fails unless this build may write to the database: its tables are up to date, they belong to this
// environment, and the ledger accepts the build. Routes and Emit ask too, so they need not wait for Run.
// Once it has passed, it asks the database nothing.
func (s *Service) admit(ctx context.Context) error {
	if s.admitted.Load() {
		return nil
	}
	if s.config.DB == nil {
		return ErrNoDatabase
	}
	if err := s.admission.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.admission.Release(1)
	if s.admitted.Load() {
		return nil
	}
	if err := s.pools.chores.Check(ctx); err != nil {
		return postgres.ExplainSetting(err)
	}
	if err := s.checkTables(ctx); err != nil {
		return postgres.ExplainSetting(err)
	}
	if err := s.CheckPrefix(ctx); err != nil {
		return err
	}
	mayEmit, err := s.runtime.Ledger.Admit(ctx)
	if err != nil {
		return err
	}
	if !mayEmit {
		return errNewType
	}
	s.admitted.Store(true)
	return nil
}

// prepareFormats fetches what the formats need for writing, so that a route's first emit does not have to.
// A failure is left for an emit to report, since the topic may only be read.
func (s *Service) prepareFormats(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	for topic, f := range s.runtime.Formats {
		if f.Prepare != nil {
			_ = f.Prepare(ctx, topic)
		}
	}
}
