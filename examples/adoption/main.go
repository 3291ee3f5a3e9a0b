// This is a Watermill cqrs service on its way to Millrace, as docs/adopting.md describes.
//
// It needs DATABASE_URL and BROKER_URL. MOVED lists the handlers that Millrace runs, such as "charge reward", so that
// one program can stand for each of the builds on that way. With the argument check, it says what a start would do.
package main

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/golang-migrate/migrate/v4"
	pgxmigrate "github.com/golang-migrate/migrate/v4/database/pgx/v5"
	"github.com/golang-migrate/migrate/v4/source/iofs"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"golang.org/x/sync/errgroup"

	"example.com/millrace/app/check"
	"example.com/millrace/app/service"
)

//go:embed migrations
var migrations embed.FS

func main() {
	if err := run(os.Getenv("DATABASE_URL"), os.Getenv("BROKER_URL"), strings.Fields(os.Getenv("MOVED"))); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(databaseURL, brokerURL string, moved []string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	pool, err := pgxpool.New(ctx, databaseURL)
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := migrateUp(pool, migrations, "schema_migrations"); err != nil {
		return err
	}
	router, err := newRouter(pool, brokerURL, moved)
	if err != nil {
		return err
	}

	work, ctx := errgroup.WithContext(ctx)
	if len(moved) > 0 {
		if err := migrateUp(pool, service.Migrations, "schema_migrations_millrace"); err != nil {
			return err
		}
		svc, err := newService(pool, brokerURL, moved)
		if err != nil {
			return err
		}
		if len(os.Args) > 1 && os.Args[1] == "check" {
			return check.Run(ctx, svc, os.Stdout)
		}
		work.Go(func() error { return svc.Run(ctx) })
	}
	if router != nil {
		work.Go(func() error { return router.Run(ctx) })
	}
	return work.Wait()
}

// migrateUp applies a folder of files with golang-migrate, which keeps their version in a table.
func migrateUp(pool *pgxpool.Pool, files fs.FS, table string) error {
	source, err := iofs.New(files, "migrations")
	if err != nil {
		return err
	}
	target, err := pgxmigrate.WithInstance(stdlib.OpenDBFromPool(pool), &pgxmigrate.Config{MigrationsTable: table})
	if err != nil {
		return err
	}
	defer target.Close()
	m, err := migrate.NewWithInstance("iofs", source, "pgx", target)
	if err != nil {
		return err
	}
	if err := m.Up(); !errors.Is(err, migrate.ErrNoChange) {
		return err
	}
	return nil
}
