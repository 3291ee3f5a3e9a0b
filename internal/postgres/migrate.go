package postgres

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"io/fs"
	"regexp"
	"time"

	"github.com/pressly/goose/v3"

	"example.com/millrace/internal/pause"
)

// Schema is one package's tables.
type Schema struct {
	// Name keeps its versions apart, in the table NAME_migrations.
	Name string
	// Files holds goose files in a folder named migrations.
	Files fs.FS
}

func (s Schema) versionTable() string { return s.Name + "_migrations" }

func (s Schema) provider(dialect goose.Dialect, db *sql.DB, options ...goose.ProviderOption) (*goose.Provider, error) {
	files, err := fs.Sub(s.Files, "migrations")
	if err != nil {
		return nil, err
	}
	return goose.NewProvider(dialect, db, files, options...)
}

// Migrate applies what is missing. Replicas that start together take turns.
func Migrate(ctx context.Context, url string, pooler bool, schemas ...Schema) error {
	c, err := newConnector(url, Options{Timeout: time.Hour, Pooler: pooler, Primary: true})
	if err != nil {
		return err
	}
	c.migrating = true
	// A transaction soon gives up on a lock, since consumers queue behind it and it can be
	// tried again. A statement outside one waits, since giving up would leave it half done.
	c.timeouts["lock_timeout"] = "0"
	db := c.open(4)
	defer db.Close()
	return MigrateOn(ctx, db, schemas...)
}

// MigrateOn is [Migrate] on a pool of the caller's.
func MigrateOn(ctx context.Context, db *sql.DB, schemas ...Schema) error {
	turn, err := awaitTurn(ctx, db)
	if err != nil {
		return err
	}
	defer turn.Rollback()
	for _, schema := range schemas {
		if err := migrate(ctx, db, schema); err != nil {
			return fmt.Errorf("migrate %s: %w", schema.Name, err)
		}
	}
	return nil
}

const tryTurn = `SELECT pg_try_advisory_xact_lock(hashtextextended(coalesce(current_schema(), '') || ' migrations', 0))`

// awaitTurn returns a transaction that holds the lock. It polls, since a statement that waited
// would hold a snapshot, which CREATE INDEX CONCURRENTLY on the other replica would wait for in its turn.
// Between tries it leaves a pooler's sessions to that replica.
func awaitTurn(ctx context.Context, db *sql.DB) (*sql.Tx, error) {
	for {
		tx, err := db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
		if err != nil {
			return nil, err
		}
		var myTurn bool
		if err = tx.QueryRowContext(ctx, tryTurn).Scan(&myTurn); myTurn {
			return tx, nil
		}
		tx.Rollback()
		if err != nil || !pause.For(ctx, 50*time.Millisecond) {
			return nil, fmt.Errorf("wait for another replica's migrations: %w", cmp.Or(err, ctx.Err()))
		}
	}
}

func migrate(ctx context.Context, db *sql.DB, schema Schema) error {
	provider, err := schema.provider(goose.DialectPostgres, db, goose.WithTableName(schema.versionTable()))
	if err != nil {
		return err
	}
	migrations, err := provider.Status(ctx)
	if err != nil {
		return err
	}
	for _, migration := range migrations {
		if migration.State != goose.StatePending || migration.Source.Type != goose.TypeSQL {
			continue
		}
		source, err := fs.ReadFile(schema.Files, "migrations/"+migration.Source.Path)
		if err != nil {
			return err
		}
		if err := dropHalfBuiltIndexes(ctx, db, string(source)); err != nil {
			return err
		}
	}
	_, err = provider.Up(ctx)
	return err
}

var concurrentIndex = regexp.MustCompile(
	`(?i)CREATE\s+(?:UNIQUE\s+)?INDEX\s+CONCURRENTLY\s+IF\s+NOT\s+EXISTS\s+("[^"]+"|\w+)`)

// dropHalfBuiltIndexes removes what an interrupted run of a migration left. Otherwise
// IF NOT EXISTS would accept the invalid index, and the migration would count as applied.
func dropHalfBuiltIndexes(ctx context.Context, db *sql.DB, source string) error {
	for _, match := range concurrentIndex.FindAllStringSubmatch(source, -1) {
		index := match[1]
		var invalid bool
		err := db.QueryRowContext(ctx,
			`SELECT EXISTS (SELECT FROM pg_index WHERE indexrelid = to_regclass($1) AND NOT indisvalid)`, index).Scan(&invalid)
		if err == nil && invalid {
			_, err = db.ExecContext(ctx, `DROP INDEX CONCURRENTLY `+index)
		}
		if err != nil {
			return fmt.Errorf("drop the half-built index %s: %w", index, err)
		}
	}
	return nil
}
