package testenv

import (
	"context"

	"example.com/millrace/internal/drivers"
	"example.com/millrace/internal/postgres"
)

// Migrate applies the schemas on a pool of its own.
func Migrate(ctx context.Context, url string, pooler bool, schemas ...postgres.Schema) error {
	db, err := drivers.Open(url, drivers.Options{Pooler: pooler, Primary: true})
	if err != nil {
		return err
	}
	defer db.Close()
	return postgres.Migrate(ctx, db, schemas...)
}
