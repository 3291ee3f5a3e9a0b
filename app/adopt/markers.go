package adopt

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
)

const (
	// batchSize is how many markers one commit makes.
	batchSize = 5000

	// statementTimeout leaves a query the time to sort a large table.
	statementTimeout = 5 * time.Minute

	// longestWait is how long open transactions are waited for, before they are shown as the consumer's problem.
	longestWait = 30 * time.Second
)

// tryQueries reads no row.
func tryQueries(ctx context.Context, db *postgres.DB, rows []Rows) error {
	for _, r := range rows {
		// The line break ends a comment in the query, and the union fails unless it has one column.
		if _, err := db.ExecContext(ctx, "SELECT id::text FROM (("+r.query+"\n) UNION ALL SELECT NULL LIMIT 0) AS old (id)"); err != nil {
			return fmt.Errorf("adopt: the query of the consumer %s must be a SELECT with one column: %w", r.consumer.Name, err)
		}
	}
	return nil
}

// awaitOpenTransactions returns once those that are open now have ended. A handler that has left the broker may still commit.
// Of other users it waits only for those that have written, so that a backup does not hold the consumer up.
func awaitOpenTransactions(ctx context.Context, db *postgres.DB) error {
	var open pq.StringArray // nil at first, which stands for all
	for started := time.Now(); ; {
		var processes sql.NullString
		err := db.QueryRowContext(ctx, `
			SELECT array_agg(virtualxid), string_agg(pid::text, ', ') FROM pg_locks JOIN pg_stat_activity USING (pid)
			WHERE virtualxid = virtualtransaction AND pid <> pg_backend_pid() AND datname = current_database()
			  AND (usename = session_user OR backend_xid IS NOT NULL) AND ($1::text[] IS NULL OR virtualxid = ANY($1))`,
			open).Scan(&open, &processes)
		switch {
		case err != nil || len(open) == 0:
			return err
		case time.Since(started) > longestWait:
			return fmt.Errorf("the server's processes %s keep a transaction open; find them in pg_stat_activity, and end it", processes.String)
		case !pause.For(ctx, 100*time.Millisecond):
			return ctx.Err()
		}
	}
}

// makeMarkers reads the query once, through a cursor, and commits each batch on another connection.
//
// The markers have no fingerprint, which matches any content. They are kept for ever, since a message that
// has no date would be applied again once its marker was pruned, and one with a date would be parked.
func makeMarkers(ctx context.Context, reading *postgres.Tx, db *postgres.DB, consumer, prefix, query string) error {
	if _, err := reading.ExecContext(ctx, "DECLARE adopted NO SCROLL CURSOR FOR SELECT id::text FROM ("+query+"\n) AS old (id)"); err != nil {
		return err
	}
	for {
		batch, err := postgres.Select(ctx, reading, func(id *sql.NullString) []any { return []any{id} }, fmt.Sprintf("FETCH %d FROM adopted", batchSize))
		if err != nil || len(batch) == 0 {
			return err
		}
		ids := make(pq.StringArray, len(batch))
		for i, id := range batch {
			if id.String == "" {
				return errors.New("it yields a NULL or empty value, whose message could be applied again; fill it in, or leave such rows out")
			}
			ids[i] = idempotency.StoredID(prefix + id.String)
		}
		// The order is that of a batch of handlers, and of another replica at this work, so none of them deadlock.
		if _, err := db.ExecContext(ctx, `
			INSERT INTO processed_messages (consumer, message_id, forever)
			SELECT $1, id, true FROM unnest($2::text[]) AS id ORDER BY id COLLATE "C"
			ON CONFLICT DO NOTHING`, consumer, ids); err != nil {
			return err
		}
	}
}
