package citus

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/postgres"
)

type distributeCmd struct{}

func (*distributeCmd) Run(ctx context.Context, svc *service.Service) error {
	if err := svc.Migrate(ctx); err != nil {
		return err
	}
	config := svc.Parts().Config
	if err := Distribute(ctx, config.DB, config.Modules, os.Stdout); err != nil {
		return err
	}
	fmt.Println("The tables are spread.")
	return nil
}

// Distribute spreads the markers, the HTTP keys and then the tables that the modules name in Distributed, while they are in use.
// It leaves out those that are spread already, and writes a line to out for each other one. Migrate first.
//
// The replicas that run must have [Module]. From now on, a service without it does not start on this schema.
func Distribute(ctx context.Context, db *sql.DB, modules []handlers.Module, out io.Writer) error {
	if !slices.ContainsFunc(modules, func(m handlers.Module) bool { return m.Name == moduleName }) {
		return errors.New("the service would not be safe on spread tables; add citus.Module() to its modules, and deploy that first")
	}
	ctx = postgres.WithTimeout(postgres.Migrating(ctx), 20*24*time.Hour)
	if err := checkCoordinator(ctx, db); err != nil {
		return err
	}
	if err := prepare(ctx, db); err != nil {
		return err
	}
	tables := []handlers.Table{{Name: "processed_messages", By: "message_id"}, {Name: "millrace_idempotency_keys", By: "key"}}
	for _, m := range modules {
		tables = append(tables, m.Distributed...)
	}
	for _, t := range tables {
		if err := distribute(ctx, db, t, out); err != nil {
			return fmt.Errorf("distribute %s: %w", t.Name, err)
		}
	}
	return nil
}

// prepare does what must come before the first table is spread. It lets the replicas notice that their
// server now has Citus, records that the schema needs this module, and makes the table of [inTwoPhases].
func prepare(ctx context.Context, db *sql.DB) error {
	_, err := db.ExecContext(ctx, fmt.Sprintf(`
		SELECT pg_sleep_until(pg_postmaster_start_time() + make_interval(secs => %g));
		INSERT INTO millrace_migrations (name, needs_package) VALUES ('%s', 'example.com/millrace/app/citus') ON CONFLICT DO NOTHING;
		CREATE TABLE IF NOT EXISTS millrace_two_phases (unused boolean);
		SELECT citus_add_local_table_to_metadata('millrace_two_phases')
		WHERE NOT EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = 'millrace_two_phases'::regclass)`,
		believeAbsence.Seconds(), moduleName))
	return err
}

func checkCoordinator(ctx context.Context, db *sql.DB) error {
	var hasWorkers, mayRecover, isCoordinator bool
	err := db.QueryRowContext(ctx, `
		SELECT EXISTS (SELECT FROM pg_dist_node WHERE isactive AND shouldhaveshards),
		       has_function_privilege('recover_prepared_transactions()', 'EXECUTE'),
		       (SELECT groupid = 0 FROM pg_dist_local_group)`).Scan(&hasWorkers, &mayRecover, &isCoordinator)
	switch {
	case lacksExtension(err):
		return errors.New("DATABASE_URL names a database without Citus: install it there, and run CREATE EXTENSION citus")
	case err != nil:
		return err
	case !isCoordinator:
		return errors.New("DATABASE_URL names a worker of Citus: name the coordinator")
	case !hasWorkers:
		return errors.New("the coordinator has no workers: add them with citus_add_node")
	case !mayRecover:
		return errors.New(grantAdvice)
	}
	return nil
}

func distribute(ctx context.Context, db *sql.DB, t handlers.Table, out io.Writer) error {
	var name string
	var by sql.NullString // It is not valid while the table is on the coordinator alone.
	err := db.QueryRowContext(ctx, `
		SELECT $1::regclass::text, (SELECT coalesce(column_to_column_name(logicalrelid, partkey), '') FROM pg_dist_partition
		                            WHERE logicalrelid = $1::regclass AND (partkey IS NOT NULL OR repmodel = 't'))`, t.Name).Scan(&name, &by)
	switch {
	case err != nil:
		return err
	case by.Valid && by.String != t.By:
		return fmt.Errorf("it is spread by %q already, and not by %q; change that with alter_distributed_table", by.String, t.By)
	case by.Valid:
		return nil
	}
	fmt.Fprintf(out, "Spreading %s\n", t.Name)
	// Tables whose columns are alike keep equal values on one worker. Citus's own default overlooks the collation.
	var hasRows bool
	var together string
	if err := db.QueryRowContext(ctx, `
		SELECT EXISTS (TABLE `+name+`), coalesce(min(logicalrelid::text), 'none')
		FROM pg_dist_partition JOIN pg_class ON oid = logicalrelid
		JOIN pg_attribute theirs ON attrelid = logicalrelid AND attname = column_to_column_name(logicalrelid, partkey)
		JOIN pg_attribute ours USING (atttypid, attcollation)
		WHERE ours.attrelid = $1::regclass AND ours.attname = $2 AND relnamespace = current_schema()::regnamespace`,
		name, t.By).Scan(&hasRows, &together); err != nil {
		return err
	}
	// The forms that block writes leave a copy of the rows on the coordinator.
	const thenEmpty = `, truncate_local_data_after_distributing_table($1::regclass)`
	switch {
	case t.By == "":
		_, err = db.ExecContext(ctx, `SELECT create_reference_table($1::regclass)`+thenEmpty, name)
	case hasRows:
		_, err = db.ExecContext(ctx, `SELECT create_distributed_table_concurrently($1::regclass, $2, colocate_with => $3)`, name, t.By, together)
	default:
		_, err = db.ExecContext(ctx, `SELECT create_distributed_table($1::regclass, $2, colocate_with => $3)`+thenEmpty, name, t.By, together)
	}
	return err
}
