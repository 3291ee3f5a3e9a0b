package service

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store"
)

// Migrations creates the core's tables, for a team that migrates with a tool of its own. Its files are in a folder named
// migrations, and suit goose, golang-migrate and psql alike. Each records itself, so [Service.Migrate] knows what the tool has done.
var Migrations fs.FS = store.Schema.Files

// ErrNotMigrated is the error of Run, Emit and the routes while a migration of the core, a broker or a module has not been applied.
var ErrNotMigrated = errors.New("the tables are not up to date")

// Migrate brings the service's tables and its modules' up to date. Replicas that call it together take turns.
func (s *Service) Migrate(ctx context.Context) error {
	if s.config.DB == nil {
		return ErrNoDatabase
	}
	if err := s.pools.chores.Check(ctx); err != nil {
		return postgres.ExplainSetting(err)
	}
	if err := postgres.Migrate(ctx, s.config.DB, modules.Schemas(s.config.Modules...)...); err != nil {
		return postgres.ExplainSetting(err)
	}
	if !s.config.Partial {
		// Otherwise the first Emit would need a second connection, which others that emit may all hold. Run reports a refusal.
		_ = s.admit(ctx)
	}
	return nil
}

// checkTables fails if any table is behind this build.
func (s *Service) checkTables(ctx context.Context) error {
	pending, err := postgres.Pending(ctx, s.config.DB, modules.Schemas(s.config.Modules...)...)
	if err != nil {
		return err
	}
	if len(pending) > 0 {
		return fmt.Errorf("%w: the migration %s has not been applied; call Migrate first, or apply it with your own tool", ErrNotMigrated, pending[0])
	}
	return s.CheckModules(ctx)
}

// CheckModules fails if the schema has recorded that its tables are safe only with a module that this service lacks.
func (s *Service) CheckModules(ctx context.Context) error {
	if exists, err := postgres.HasTable(ctx, s.config.DB, "millrace_migrations"); err != nil || !exists {
		return err
	}
	type need struct{ module, importPath string }
	needs, err := postgres.Select(ctx, s.config.DB, func(n *need) []any { return []any{&n.module, &n.importPath} },
		`SELECT name, needs_package FROM millrace_migrations WHERE needs_package IS NOT NULL`)
	if err != nil {
		return err
	}
	for _, n := range needs {
		if !slices.ContainsFunc(s.config.Modules, func(m handlers.Module) bool { return m.Name == n.module }) {
			return fmt.Errorf("this database's tables are safe only with the module %s: import %q, and add its Module() to Config.Modules",
				n.module, n.importPath)
		}
	}
	return nil
}
