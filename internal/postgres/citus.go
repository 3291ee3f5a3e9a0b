package postgres

import (
	"context"
	"database/sql"
	"fmt"
	"sync"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/internal/pause"
)

// On Citus, a transaction over several nodes commits in two phases. The coordinator commits first, with a record in
// pg_dist_transaction, and then tells the workers. So for a moment, or for as long as a worker is away, a part of it can be seen without the rest.

// citusSettings are made in each transaction, each by itself, since Citus passes a whole text to its workers.
var citusSettings = []string{
	`SET LOCAL citus.propagate_set_commands = local`,
	// Otherwise each statement that changes several shards locks them all. lock_timeout ends a deadlock.
	`SET LOCAL citus.enable_deadlock_prevention = off`,
	// Each of our connections has one to each worker, so DATABASE_POOL bounds those too.
	`SET LOCAL citus.max_adaptive_executor_pool_size = 1`,
	`SET LOCAL lock_timeout FROM CURRENT`,
	`SET LOCAL synchronous_commit FROM CURRENT`,
}

func citusHooks(db *sql.DB) Hooks {
	onCitus := func(statements ...string) func(context.Context, SQL) error {
		return func(ctx context.Context, tx SQL) error {
			if !hasCitus(ctx, db, tx) {
				return nil
			}
			_, err := tx.ExecContext(ctx, statements[0])
			for i := 1; err == nil && i < len(statements); i++ {
				_, err = tx.ExecContext(ctx, statements[i])
			}
			return err
		}
	}
	return Hooks{AfterBegin: onCitus(citusSettings...), BeforeCommit: onCitus(inTwoPhases), AwaitCommits: awaitCommits}
}

// inTwoPhases runs before each commit. If a transaction has written to only one worker, Citus commits there and then on the
// coordinator, so a crash could keep a marker and lose its outbox row. Writing to this empty table, which Citus manages, prevents that.
const inTwoPhases = `DO $$ BEGIN IF to_regclass('millrace_two_phases') IS NOT NULL THEN DELETE FROM millrace_two_phases; END IF; END $$`

// clusters holds an *await for each pool that leads to Citus, and nil for any other.
var clusters sync.Map

// HasCitus reports whether the server has loaded Citus.
func HasCitus(db *sql.DB) bool { return hasCitus(context.Background(), db, db) }

func hasCitus(ctx context.Context, db *sql.DB, through SQL) bool {
	cluster, known := clusters.Load(db)
	if known {
		return cluster != nil
	}
	var loaded bool
	if through.QueryRowContext(ctx, `SELECT current_setting('citus.version', true) IS NOT NULL`).Scan(&loaded) != nil {
		return false
	}
	if loaded {
		cluster = &await{}
	}
	clusters.LoadOrStore(db, cluster)
	return loaded
}

const isDistributed = `EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = to_regclass('processed_messages'))`

// awaitCommits returns once every transaction that has committed can be read on every node. Without Citus it does nothing.
// It uses a connection of its own, so a caller that is in a transaction needs two.
func awaitCommits(ctx context.Context, db *sql.DB) error {
	if !HasCitus(db) {
		return nil
	}
	cluster, _ := clusters.Load(db)
	last := cluster.(*await)
	asked := time.Now()
	last.Lock()
	defer last.Unlock()
	if last.began.Before(asked) { // Otherwise that one has covered all that this caller can have seen.
		last.began = time.Now()
		last.err = confirmCommits(context.WithoutCancel(ctx), db)
	}
	return last.err
}

// await lets all who wait share one round, since Citus runs only one recovery at a time.
type await struct {
	sync.Mutex
	began time.Time
	err   error
}

// confirmCommits uses Citus's recovery. That finishes the commits that a worker lacks, and deletes a record once it has seen that the worker has it.
func confirmCommits(ctx context.Context, db *sql.DB) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	var unconfirmed pq.StringArray
	err := db.QueryRowContext(ctx, `SELECT array_agg(gid) FROM pg_dist_transaction WHERE `+isDistributed).Scan(&unconfirmed)
	if lacksExtension(err) {
		return nil
	}
	for wait := time.Duration(0); err == nil && len(unconfirmed) > 0; wait = 2*wait + time.Millisecond {
		if wait > time.Second || !pause.For(ctx, wait) {
			return errHalfCommitted
		}
		if err = Recover(ctx, db); err == nil {
			err = db.QueryRowContext(ctx, `SELECT array_agg(gid) FROM pg_dist_transaction WHERE gid IN (SELECT unnest($1::text[]))`,
				unconfirmed).Scan(&unconfirmed)
		}
	}
	if err != nil {
		return fmt.Errorf("%w: %w", errHalfCommitted, err)
	}
	return nil
}

// Recover commits or rolls back what a crash has left prepared on the workers. Citus itself does so only once a minute.
func Recover(ctx context.Context, db *sql.DB) error {
	_, err := db.ExecContext(ctx, `SELECT recover_prepared_transactions()`)
	return err
}

// lacksExtension is true of a server that has loaded Citus for another database.
func lacksExtension(err error) bool { return HasCode(err, "42P01") }
