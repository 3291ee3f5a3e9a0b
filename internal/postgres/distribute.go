package postgres

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"
)

// Table is a table to spread over the workers of Citus by a column. Without a column, every node gets a copy.
type Table struct{ Name, By string }

// CoreTables are those of the core that grow with every message or request.
var CoreTables = []Table{{"processed_messages", "message_id"}, {"millrace_idempotency_keys", "key"}}

// Distribute spreads the tables that are not spread yet, in their order, while they are in use. It calls starting before each.
func Distribute(ctx context.Context, db *sql.DB, tables []Table, starting func(Table)) error {
	ctx = WithTimeout(Migrating(ctx), 20*24*time.Hour)
	if err := checkCoordinator(ctx, db); err != nil {
		return err
	}
	if _, err := db.ExecContext(ctx, `
		CREATE TABLE IF NOT EXISTS millrace_two_phases (unused boolean);
		SELECT citus_add_local_table_to_metadata('millrace_two_phases')
		WHERE NOT EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = 'millrace_two_phases'::regclass)`); err != nil {
		return err
	}
	for _, t := range tables {
		if err := distribute(ctx, db, t, starting); err != nil {
			return fmt.Errorf("distribute %s: %w", t.Name, err)
		}
	}
	return nil
}

const grantAdvice = "this user may not finish the commits that a crash leaves; as a superuser, run " +
	"GRANT EXECUTE ON FUNCTION recover_prepared_transactions TO the user"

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

func distribute(ctx context.Context, db *sql.DB, t Table, starting func(Table)) error {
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
	starting(t)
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

// ClusterFaults lists the workers that are away or have a prepared transaction that is stuck. It is empty until the tables are spread.
func ClusterFaults(ctx context.Context, db *sql.DB) ([]string, error) {
	if !HasCitus(db) {
		return nil, nil
	}
	faults, err := Select(ctx, db, func(fault *string) []any { return []any{fault} }, `
		SELECT 'the worker ' || nodename || ':' || nodeport || CASE
			WHEN success THEN ' has a prepared transaction that is stuck, and holds its locks: ' || result
			ELSE ' does not answer, so its shards cannot be used: ' || result END
		FROM run_command_on_workers($$
			SELECT coalesce(min(gid), '') FROM pg_prepared_xacts
			WHERE database = current_database() AND prepared < now() - interval '10 seconds' $$)
		WHERE result <> '' AND `+isDistributed+`
		UNION ALL
		SELECT $1 WHERE NOT has_function_privilege('recover_prepared_transactions()', 'EXECUTE') AND `+isDistributed, grantAdvice)
	if lacksExtension(err) || isUndefinedFunction(err) {
		return nil, nil
	}
	return faults, err
}
