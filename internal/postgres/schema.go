package postgres

import (
	"context"
	"database/sql"
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"slices"

	"github.com/pressly/goose/v3"
)

// Schema is one set of migrations. There are two kinds. Each of Millrace's own files is a single statement that records
// itself in millrace_migrations, so that any tool can apply it. Any other set is applied by goose, which records it in NAME_migrations.
type Schema struct {
	Name string
	// Files holds the files in a folder named migrations.
	Files fs.FS
}

// ownFile matches the path of one of Millrace's files, and captures the name under which it records itself.
var ownFile = regexp.MustCompile(`/\d+_(millrace_\w+)\.up\.sql$`)

func (s Schema) paths() []string {
	paths, _ := fs.Glob(s.Files, "migrations/*.sql") // The pattern is valid.
	return paths
}

// IsOwn reports whether all of the files are Millrace's.
func (s Schema) IsOwn() bool {
	paths := s.paths()
	return len(paths) > 0 && !slices.ContainsFunc(paths, func(path string) bool { return !ownFile.MatchString(path) })
}

// VersionTable returns the name of the table that says which files have been applied.
func (s Schema) VersionTable() string {
	if s.IsOwn() {
		return "millrace_migrations"
	}
	return s.Name + "_migrations"
}

// Provider returns goose for the files. It leaves out the Go migrations that the program may have registered for its own goose.
func (s Schema) Provider(dialect goose.Dialect, db *sql.DB, options ...goose.ProviderOption) (*goose.Provider, error) {
	files, err := fs.Sub(s.Files, "migrations")
	if err != nil {
		return nil, err
	}
	return goose.NewProvider(dialect, db, files, append(options, goose.WithDisableGlobalRegistry(true))...)
}

// Migration is one file of a [Schema].
type Migration struct {
	Schema Schema
	File   string
}

func (m Migration) String() string { return m.File + " of " + m.Schema.Name }

// Source returns the file's text.
func (m Migration) Source() (string, error) {
	source, err := fs.ReadFile(m.Schema.Files, "migrations/"+m.File)
	return string(source), err
}

// Pending lists the files that have not been applied. It only reads. A database that has more than these files is not behind.
func Pending(ctx context.Context, db *sql.DB, schemas ...Schema) (all []Migration, err error) {
	for _, schema := range schemas {
		pending, err := schema.pending(ctx, db)
		if err != nil {
			return nil, fmt.Errorf("migrate %s: %w", schema.Name, err)
		}
		all = append(all, pending...)
	}
	return all, nil
}

func (s Schema) pending(ctx context.Context, db *sql.DB) (pending []Migration, err error) {
	if s.IsOwn() {
		applied, err := recorded[string](ctx, db, "name", s.VersionTable())
		if err != nil {
			return nil, err
		}
		for _, file := range s.paths() {
			if !slices.Contains(applied, ownFile.FindStringSubmatch(file)[1]) {
				pending = append(pending, Migration{s, path.Base(file)})
			}
		}
		return pending, nil
	}
	provider, err := s.Provider(goose.DialectPostgres, db)
	if err != nil {
		return nil, err
	}
	applied, err := recorded[int64](ctx, db, "version_id", s.VersionTable()) // goose's own Status would make the table.
	if err != nil {
		return nil, err
	}
	for _, source := range provider.ListSources() {
		if !slices.Contains(applied, source.Version) {
			pending = append(pending, Migration{s, source.Path})
		}
	}
	return pending, nil
}

// recorded reads a column of a table of versions, which need not exist.
func recorded[T any](ctx context.Context, db *sql.DB, column, table string) ([]T, error) {
	if exists, err := HasTable(ctx, db, table); err != nil || !exists {
		return nil, err
	}
	return Select(ctx, db, func(value *T) []any { return []any{value} }, `SELECT `+column+` FROM `+table)
}

// HasTable reports whether the service's schema has a table. Another schema on the search path may be another service's.
// The name is one of ours, and is put into the text, since behind a pooler lib/pq cannot send arguments outside a transaction.
func HasTable(ctx context.Context, db *sql.DB, name string) (exists bool, err error) {
	err = db.QueryRowContext(ctx, `SELECT to_regclass(quote_ident(current_schema()) || '.`+name+`') IS NOT NULL`).Scan(&exists)
	return exists, err
}
