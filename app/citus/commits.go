package citus

import (
	"context"
	"database/sql"
	"errors"
	"sync"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
)

const isDistributed = `EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = to_regclass('processed_messages'))`

// confirming lets all who wait share one round, since Citus runs only one recovery at a time.
type confirming struct {
	sync.Mutex
	began time.Time
	err   error
}

// awaitCommits returns once every transaction that has committed can be read on every node.
// It uses a connection of its own, so a caller that is in a transaction needs two.
func (c *cluster) awaitCommits(ctx context.Context, db *sql.DB) error {
	if loaded, err := c.isLoaded(ctx, db); !loaded {
		return err
	}
	last := &c.confirming
	asked := time.Now()
	last.Lock()
	defer last.Unlock()
	if last.began.Before(asked) { // Otherwise that one has covered all that this caller can have seen.
		last.began = time.Now()
		last.err = confirmCommits(context.WithoutCancel(ctx), db)
	}
	return last.err
}

// confirmCommits uses Citus's recovery. That finishes the commits that a worker lacks, and deletes a record once it has seen that the worker has it.
// Its statements have no arguments, which lib/pq could not send through a pooler outside a transaction.
func confirmCommits(ctx context.Context, db *sql.DB) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	const listRecords = `SELECT array_agg(gid)::text FROM pg_dist_transaction WHERE `
	var unconfirmed sql.NullString
	err := db.QueryRowContext(ctx, listRecords+isDistributed).Scan(&unconfirmed)
	if lacksExtension(err) {
		return nil
	}
	for wait := time.Duration(0); err == nil && unconfirmed.Valid; wait = 2*wait + time.Millisecond {
		if wait > time.Second || !pause.For(ctx, wait) {
			return errors.New("a worker of Citus has yet to confirm it")
		}
		if err := recoverCommits(ctx, db); err != nil {
			return err
		}
		err = db.QueryRowContext(ctx, listRecords+`gid IN (SELECT unnest(`+pq.QuoteLiteral(unconfirmed.String)+`::text[]))`).Scan(&unconfirmed)
	}
	return err
}

// startRecovery frees, each second, the locks of the transactions that a node's crash has left prepared. check tells of any that stay.
func (c *cluster) startRecovery(ctx context.Context, db *sql.DB, _ []string) (stop func()) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	running.Go(func() {
		for pause.For(ctx, time.Second) {
			if c.loaded.Load() { // The replica's first transaction has asked.
				_ = recoverCommits(ctx, db)
			}
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}

// recoverCommits commits or rolls back what a crash has left prepared on the workers. Citus itself does so only once a minute.
func recoverCommits(ctx context.Context, db *sql.DB) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	_, err := db.ExecContext(ctx, `SELECT recover_prepared_transactions()`)
	return err
}

// lacksExtension is true of a server that has loaded Citus for another database.
func lacksExtension(err error) bool { return postgres.HasCode(err, "42P01", "42883") }
