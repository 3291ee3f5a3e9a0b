package postgres

import (
	"context"
	"fmt"
)

// FewestUnstated is how many connections [DB.Check] takes at once, to see that a pool has them.
const FewestUnstated = 3

// Check refuses an owner's pool on which a guarantee would not hold.
func (db *DB) Check(ctx context.Context) error {
	if db.own {
		return nil
	}
	whole := db.Within(Share{}, db.timeout)
	var conns []*connection
	for range FewestUnstated {
		conn, err := whole.connect(ctx, oneStatement)
		if err != nil {
			return fmt.Errorf("take %d connections at once: %w", FewestUnstated, err)
		}
		defer conn.release()
		conn.expectReply(FewestUnstated * conn.limit())
		conns = append(conns, conn)
	}
	// A pooler gives these the same session, or gives one of them several. Either shows a driver that names its statements.
	for _, conn := range append(conns, conns...) {
		err := whole.checkStandby(conn)
		if HasCode(err, "42P05", noSuchStatement) {
			return fmt.Errorf("the driver keeps statements prepared, and the pooler loses them (%s); set PgBouncer's "+
				"max_prepared_statements, or add default_query_exec_mode=exec to pgx's URL", ServerErrorOf(err).Message)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// checkStandby fails if there is no way to learn of a commit that the standby lacks.
func (db *DB) checkStandby(conn *connection) error {
	tx, err := db.beginOn(conn, oneStatement)
	if err != nil {
		return err
	}
	defer conn.expectReply(FewestUnstated * conn.limit())
	defer func() { _ = tx.rollBack() }()
	var user string
	var mayAsk bool
	err = tx.QueryRowContext(conn.work, `SELECT quote_ident(current_user), pg_has_role($1, 'USAGE')`, "pg_read_all_stats").Scan(&user, &mayAsk)
	if err != nil || mayAsk || !tx.hasStandby || conn.pq != nil {
		return conn.explain(err)
	}
	return fmt.Errorf("the server has a synchronous standby, and this pool's driver does not tell of a commit that the standby lacks; "+
		"run GRANT pg_read_all_stats TO %s, so that the service can ask, or open its pool with app/pgxdb or app/pqdb", user)
}
