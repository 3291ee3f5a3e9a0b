package postgres

import (
	"context"
	"fmt"
	"io/fs"
	"time"

	"github.com/pressly/goose/v3"
)

// Schema is one package's tables.
type Schema struct {
	// Name keeps its versions apart, in the table NAME_migrations.
	Name string
	// Files holds goose files in a folder named migrations.
	Files fs.FS
}

// Migrate applies what is missing. Replicas that start together take turns.
func Migrate(ctx context.Context, url string, pooler bool, schemas ...Schema) error {
	db, err := Open(url, Options{Timeout: time.Hour, Pooler: pooler})
	if err != nil {
		return err
	}
	defer db.Close()

	lock, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer lock.Rollback()
	if _, err := lock.ExecContext(ctx, `SELECT pg_advisory_xact_lock(hashtextextended(current_schema() || ' migrations', 0))`); err != nil {
		return fmt.Errorf("wait for another replica's migrations: %w", err)
	}

	for _, schema := range schemas {
		files, err := fs.Sub(schema.Files, "migrations")
		if err != nil {
			return err
		}
		provider, err := goose.NewProvider(goose.DialectPostgres, db, files, goose.WithTableName(schema.Name+"_migrations"))
		if err == nil {
			_, err = provider.Up(ctx)
		}
		if err != nil {
			return fmt.Errorf("migrate %s: %w", schema.Name, err)
		}
	}
	return nil
}
