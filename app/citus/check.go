package citus

import (
	"context"
	"database/sql"
	"errors"

	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
)

const grantAdvice = "this user may not finish the commits that a crash leaves; as a superuser, run " +
	"GRANT EXECUTE ON FUNCTION recover_prepared_transactions TO the user"

// check names the workers that are away or have a prepared transaction that is stuck. It finds nothing until the tables are spread.
func (c *cluster) check(ctx context.Context, db *sql.DB) error {
	if loaded, err := c.isLoaded(ctx, db); !loaded {
		return err
	}
	faults, err := postgres.Select(ctx, db, func(fault *string) []any { return []any{fault} }, `
		SELECT 'the worker ' || nodename || ':' || nodeport || CASE
			WHEN success THEN ' has a prepared transaction that is stuck, and holds its locks: ' || result
			ELSE ' does not answer, so its shards cannot be used: ' || result END
		FROM run_command_on_workers($$
			SELECT coalesce(min(gid), '') FROM pg_prepared_xacts
			WHERE database = current_database() AND prepared < now() - interval '10 seconds' $$)
		WHERE result <> '' AND `+isDistributed+`
		UNION ALL
		SELECT `+pq.QuoteLiteral(grantAdvice)+` WHERE NOT has_function_privilege('recover_prepared_transactions()', 'EXECUTE') AND `+isDistributed)
	if lacksExtension(err) {
		return nil
	}
	for _, fault := range faults {
		err = errors.Join(err, errors.New(fault))
	}
	return err
}
