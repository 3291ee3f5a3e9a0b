package service

import (
	"context"
	"errors"

	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
)

// Migrate brings the service's tables and its modules' up to date. Replicas that call it together take turns.
func (s *Service) Migrate(ctx context.Context) error {
	if s.config.DB == nil {
		return ErrNoDatabase
	}
	return postgres.ExplainSetting(postgres.MigrateOn(ctx, s.config.DB, modules.Schemas(s.config.Modules...)...))
}

// checkTables fails if the core's tables are behind this build.
func (s *Service) checkTables(ctx context.Context) error {
	var migrated bool
	err := s.pools.chores.QueryRowContext(ctx, `SELECT to_regclass('millrace_broker_prefix') IS NOT NULL`).Scan(&migrated)
	if err == nil && !migrated {
		return errors.New("the tables are not up to date; call Migrate first")
	}
	return err
}
