package service

import (
	"context"
	"fmt"
	"io"
	"time"

	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
)

// Distribute migrates, and then spreads the core's large tables and those that the modules name over the workers of Citus.
func (s *Service) Distribute(ctx context.Context, out io.Writer) error {
	if err := s.Migrate(ctx); err != nil {
		return err
	}
	return postgres.Distribute(ctx, s.db, modules.Distributed(s.Parts().Config.Modules...), func(t postgres.Table) {
		fmt.Fprintf(out, "Spreading %s\n", t.Name)
	})
}

// recoverCommits frees the locks of the transactions that a node's crash has left prepared. check tells of any that stay.
func (s *Service) recoverCommits(ctx context.Context) {
	for pause.For(ctx, time.Second) {
		if postgres.HasCitus(s.db) {
			_ = postgres.Recover(ctx, s.db)
		}
	}
}

func (s *Service) schemas() []postgres.Schema { return modules.Schemas(s.Parts().Config.Modules...) }
