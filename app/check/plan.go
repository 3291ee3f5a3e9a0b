package check

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"

	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/database"

	"example.com/millrace/internal/postgres"
)

// planned is a pending migration, with what it would send.
type planned struct {
	postgres.Migration
	statements []string
	inTx       bool
}

// planMigrations returns what Migrate would apply, in its order, or the error with which it would refuse to. It only reads.
func planMigrations(ctx context.Context, db *sql.DB, schemas []postgres.Schema) (plan []planned, err error) {
	pending, err := postgres.Pending(ctx, db, schemas...)
	if err != nil {
		return nil, err
	}
	for _, m := range pending {
		if !m.Schema.IsOwn() {
			continue
		}
		source, err := m.Source()
		if err != nil {
			return nil, err
		}
		plan = append(plan, planned{m, []string{source}, true})
	}
	for _, schema := range schemas {
		if schema.IsOwn() {
			continue
		}
		ofGoose, err := planWithGoose(ctx, db, schema)
		if err != nil {
			return nil, fmt.Errorf("migrate %s: %w", schema.Name, err)
		}
		plan = append(plan, ofGoose...)
	}
	return plan, nil
}

// goose has no dry run, and its parser is private. So it really runs here, on the versions that the database has,
// but through a driver that only writes down what it is sent.
func planWithGoose(ctx context.Context, db *sql.DB, s postgres.Schema) ([]planned, error) {
	store, err := database.NewStore(database.DialectPostgres, s.VersionTable())
	if err != nil {
		return nil, err
	}
	r := &recorder{Store: store, applied: []*database.ListMigrationsResult{{Version: 0, IsApplied: true}}}
	exists, err := postgres.HasTable(ctx, db, s.VersionTable())
	if err == nil && exists {
		r.applied, err = store.ListMigrations(ctx, db)
	}
	if err != nil {
		return nil, err
	}

	nowhere := sql.OpenDB(r)
	defer nowhere.Close()
	const step = "mend the file, or give it a number above all the others"
	provider, err := s.Provider(goose.DialectCustom, nowhere, goose.WithStore(r))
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

	current planned
	done    []planned
}

func (r *recorder) ListMigrations(context.Context, database.DBTxConn) ([]*database.ListMigrationsResult, error) {
	return slices.Clone(r.applied), nil
}

func (*recorder) TableExists(context.Context, database.DBTxConn) (bool, error)       { return true, nil }
func (*recorder) GetLatestVersion(context.Context, database.DBTxConn) (int64, error) { return 0, nil }

// Insert ends each migration.
func (r *recorder) Insert(context.Context, database.DBTxConn, database.InsertRequest) error {
	r.done = append(r.done, r.current)
	r.current = planned{}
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
