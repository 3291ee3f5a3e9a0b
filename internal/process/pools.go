package process

import (
	"context"
	"database/sql"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/drivers"
	"example.com/millrace/internal/postgres"
)

// backgroundConnections is what the engine leaves for each module's background work.
const backgroundConnections = 2

func (s *Process) openPool(size int) (*sql.DB, error) {
	return drivers.Open(s.settings.DatabaseURL, drivers.Options{
		Size:    size,
		Timeout: max(s.settings.HandlerTimeout, postgres.DefaultTimeout),
		Pooler:  s.settings.DatabasePooler,
		Primary: true,
	})
}

// withOwnPools gives each module's background work a pool of its own, so that it cannot take the service's connections.
func (s *Process) withOwnPools(modules []handlers.Module) []handlers.Module {
	for i, m := range modules {
		if m.Background == nil {
			continue
		}
		s.setAside += backgroundConnections
		modules[i].Background = func(ctx context.Context, _ *sql.DB) error {
			db, err := s.openPool(backgroundConnections)
			if err != nil {
				return err
			}
			defer db.Close()
			return m.Background(ctx, db)
		}
	}
	return modules
}
