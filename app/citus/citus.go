// Package citus keeps the guarantees on a Citus cluster, and spreads the tables over its workers. app.Run has it already.
// A program of your own lists it among its modules, deploys, and then spreads the tables once:
//
//	modules = append(modules, citus.Module())
//	err := citus.Distribute(ctx, db, modules, os.Stdout)
//
// On Citus, a transaction over several nodes commits in two phases. The coordinator commits first, with a record in
// pg_dist_transaction, and then tells the workers. So for a moment, or for as long as a worker is away, a part of it can be seen without the rest.
package citus

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/handlers"
)

const moduleName = "millrace_citus"

// Module returns the extra for one service. On a server without Citus, all that it
// does is ask whether that is still so, at most once a second and only while there is work.
func Module() handlers.Module {
	c := &cluster{}
	return handlers.Module{
		Name:     moduleName,
		Check:    c.check,
		Commands: []handlers.Command{{Name: "distribute", Help: "On Citus, spread the large tables over the workers.", Grammar: &distributeCmd{}}},
		Hooks: handlers.Hooks{
			Start:        c.startRecovery,
			AfterBegin:   c.afterBegin,
			BeforeCommit: c.beforeCommit,
			AfterEmit:    c.afterEmit,
			AwaitCommits: c.awaitCommits,
			Sharded:      c.loaded.Load,
		},
	}
}

// cluster is what a replica knows of its database.
type cluster struct {
	loaded   atomic.Bool               // The server has loaded Citus.
	absentAt atomic.Pointer[time.Time] // when it was last asked, and had not

	confirming confirming
}

// believeAbsence is how long a server is taken to be without Citus. It can get
// Citus by a restart while the service runs, so [Distribute] waits this long after one.
const believeAbsence = time.Second

func (c *cluster) isKnownAbsent() bool {
	at := c.absentAt.Load()
	return !c.loaded.Load() && at != nil && time.Since(*at) < believeAbsence
}

func (c *cluster) isLoaded(ctx context.Context, db handlers.SQL) (loaded bool, err error) {
	if c.loaded.Load() {
		return true, nil
	}
	if c.isKnownAbsent() {
		return false, nil
	}
	asked := time.Now()
	if err := db.QueryRowContext(ctx, `SELECT current_setting('citus.version', true) IS NOT NULL`).Scan(&loaded); err != nil {
		return false, err
	}
	if loaded {
		c.loaded.Store(true)
	} else {
		c.absentAt.Store(&asked)
	}
	return loaded, nil
}

// afterBegin makes the coordinator's settings, and then repeats two of the transaction's own, so that they reach the workers.
// Citus passes on only the text of a SET LOCAL, so that must have the values in it.
//
// With deadlock prevention, each statement that changes several shards would lock them all; lock_timeout ends a deadlock instead.
// With a pool size of one, each of our connections has one to each worker, so the service's pool bounds those too.
func (c *cluster) afterBegin(ctx context.Context, tx handlers.SQL) error {
	if loaded, err := c.isLoaded(ctx, tx); !loaded {
		return err
	}
	var lockTimeout, synchronousCommit string
	err := tx.QueryRowContext(ctx, `
		SELECT current_setting('lock_timeout'), current_setting('synchronous_commit')
		FROM set_config('citus.propagate_set_commands', 'local', true) AS passing_on,
		     set_config('citus.enable_deadlock_prevention', 'off', true) AS prevention,
		     set_config('citus.max_adaptive_executor_pool_size', '1', true) AS pool_size`).Scan(&lockTimeout, &synchronousCommit)
	if err != nil {
		return err
	}
	_, err = tx.ExecContext(ctx, fmt.Sprintf(`SET LOCAL lock_timeout = %s; SET LOCAL synchronous_commit = %s;`,
		pq.QuoteLiteral(lockTimeout), pq.QuoteLiteral(synchronousCommit)))
	return err
}

// inTwoPhases may run anywhere in a transaction. If that has written to only one worker, Citus commits there and then on the
// coordinator, so a crash could keep a marker and lose its outbox row. Writing to this empty table, which Citus manages, prevents that.
const inTwoPhases = `DO $$ BEGIN IF to_regclass('millrace_two_phases') IS NOT NULL THEN DELETE FROM millrace_two_phases; END IF; END $$`

func (c *cluster) beforeCommit(ctx context.Context, tx handlers.SQL) error {
	if loaded, err := c.isLoaded(ctx, tx); !loaded {
		return err
	}
	_, err := tx.ExecContext(ctx, inTwoPhases)
	return err
}

// afterEmit cannot ask the server anything through tx, so in doubt it sends the statement, which is harmless without Citus.
func (c *cluster) afterEmit(ctx context.Context, tx handlers.Execer) error {
	if c.isKnownAbsent() {
		return nil
	}
	_, err := tx.ExecContext(ctx, inTwoPhases)
	return err
}
