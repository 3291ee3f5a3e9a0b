package postgres

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"

	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/database"
)

// Pending is a migration that [Migrate] would apply.
type Pending struct {
	Schema     Schema
	File       string
	statements []string
	inTx       bool
}

func (p Pending) String() string { return p.File + " of " + p.Schema.Name }

// Plan returns what [Migrate] would apply, or the error with which it would refuse to. It only reads.
//
// goose has no dry run, and its parser is private. So it really runs here, on the versions that the database has,
// but through a driver that only writes down what it is sent.
func Plan(ctx context.Context, db *sql.DB, schemas ...Schema) (plan []Pending, err error) {
	for _, schema := range schemas {
		pending, err := schema.plan(ctx, db)
		if err != nil {
			return nil, fmt.Errorf("migrate %s: %w", schema.Name, err)
		}
		plan = append(plan, pending...)
	}
	return plan, nil
}

func (s Schema) plan(ctx context.Context, db *sql.DB) ([]Pending, error) {
	store, err := database.NewStore(database.DialectPostgres, s.versionTable())
	if err != nil {
		return nil, err
	}
	r := &recorder{Store: store, applied: []*database.ListMigrationsResult{{Version: 0, IsApplied: true}}}
	var exists bool
	err = db.QueryRowContext(ctx, `SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = $1)`,
		s.versionTable()).Scan(&exists)
	if err == nil && exists {
		r.applied, err = store.ListMigrations(ctx, db)
	}
	if err != nil {
		return nil, err
	}

	nowhere := sql.OpenDB(r)
	defer nowhere.Close()
	const step = "mend the file, or give it a number above all the others"
	provider, err := s.provider(goose.DialectCustom, nowhere, goose.WithStore(r), goose.WithDisableGlobalRegistry(true))
	if err != nil {
		return nil, fmt.Errorf("%w; %s", err, step)
	}
	results, err := provider.Up(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w; %s", err, step)
	}
	for i, result := range results {
		r.done[i].Schema, r.done[i].File = s, result.Source.Path
	}
	return r.done, nil
}

// recorder stands in for the database, both as goose's table of versions and as its one connection.
type recorder struct {
	database.Store // for the table's name
	applied        []*database.ListMigrationsResult

	current Pending
	done    []Pending
}

func (r *recorder) ListMigrations(context.Context, database.DBTxConn) ([]*database.ListMigrationsResult, error) {
	return slices.Clone(r.applied), nil
}

func (*recorder) TableExists(context.Context, database.DBTxConn) (bool, error)       { return true, nil }
func (*recorder) GetLatestVersion(context.Context, database.DBTxConn) (int64, error) { return 0, nil }

// Insert ends each migration.
func (r *recorder) Insert(context.Context, database.DBTxConn, database.InsertRequest) error {
	r.done = append(r.done, r.current)
	r.current = Pending{}
	return nil
}

func (r *recorder) ExecContext(_ context.Context, statement string, _ []driver.NamedValue) (driver.Result, error) {
	r.current.statements = append(r.current.statements, statement)
	return driver.ResultNoRows, nil
}

func (r *recorder) Begin() (driver.Tx, error) {
	r.current.inTx = true
	return r, nil
}

func (r *recorder) Connect(context.Context) (driver.Conn, error) { return r, nil }
func (*recorder) Driver() driver.Driver                          { return nil }
func (*recorder) Prepare(string) (driver.Stmt, error)            { return nil, errors.ErrUnsupported }
func (*recorder) Commit() error                                  { return nil }
func (*recorder) Rollback() error                                { return nil }
func (*recorder) Close() error                                   { return nil }
