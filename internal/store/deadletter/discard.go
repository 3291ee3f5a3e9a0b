package deadletter

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
)

var (
	// ErrDiscarded is the error for a message that an operator has discarded.
	ErrDiscarded = errors.New("an operator has discarded this message")

	// ErrReplaying is the error for a letter that someone else is replaying.
	ErrReplaying = errors.New("someone else is replaying this dead letter")
)

const notReplaying = `coalesce(replaying_until < now(), true)`

// Discard deletes a letter for good, and remembers that. A copy with the same id, type and body is then skipped.
func Discard(ctx context.Context, db *sql.DB, id int64) error {
	return onIdleLetter(ctx, db, `
		WITH gone AS (DELETE FROM millrace_dead_letters WHERE id = $1 AND `+notReplaying+` RETURNING *)
		INSERT INTO millrace_discarded_letters (consumer, digest, letter, message_id, names, reason)
		SELECT consumer, digest, id, message_id, names, reason FROM gone
		ON CONFLICT (consumer, digest) DO UPDATE SET letter = excluded.letter`, id)
}

// CheckOrder fails if a letter must not be replayed yet, because it would overtake an earlier one of its key.
func CheckOrder(ctx context.Context, db *sql.DB, id int64) error {
	var earlier int64
	err := db.QueryRowContext(ctx, `
		SELECT coalesce(min(e.id), 0) FROM millrace_dead_letters l JOIN millrace_dead_letters e USING (key, consumer)
		WHERE l.id = $1 AND e.blocks AND e.id < l.id`, id).Scan(&earlier)
	if earlier != 0 {
		return fmt.Errorf("dead letter %d comes before it in its key's order; replay or discard that first", earlier)
	}
	return err
}

// Unblock takes a consumer's letters out of their keys' order, for a rebuild that will come to each in its turn.
func Unblock(ctx context.Context, tx *sql.Tx, consumer string) error {
	_, err := tx.ExecContext(ctx, `UPDATE millrace_dead_letters SET blocks = false WHERE consumer = $1 AND blocks`, consumer)
	return err
}

// TakeBack deletes letters that [Unblock] has left to a rebuild. Call it in the transaction that stores their messages to wait.
func TakeBack(ctx context.Context, tx postgres.Execer, consumer string, digests [][]byte) error {
	_, err := tx.ExecContext(ctx, `DELETE FROM millrace_dead_letters`+these+` AND NOT blocks`, consumer, pq.ByteaArray(digests))
	return err
}

// BeginReplay keeps other replays and discards away from a letter, until [EndReplay] or for at most limit.
func BeginReplay(ctx context.Context, db *sql.DB, id int64, limit time.Duration) error {
	return onIdleLetter(ctx, db, `
		UPDATE millrace_dead_letters SET replaying_until = now() + make_interval(secs => $2) WHERE id = $1 AND `+notReplaying,
		id, limit.Seconds())
}

// EndReplay is for a letter that is still parked.
func EndReplay(ctx context.Context, db *sql.DB, id int64) error {
	_, err := db.ExecContext(ctx, `UPDATE millrace_dead_letters SET replaying_until = NULL WHERE id = $1`, id)
	return err
}

// onIdleLetter runs a statement whose first argument is a letter's id, and says why if it changed nothing.
func onIdleLetter(ctx context.Context, db *sql.DB, statement string, args ...any) error {
	result, err := db.ExecContext(ctx, statement, args...)
	if err != nil {
		return err
	}
	if n, err := result.RowsAffected(); n > 0 || err != nil {
		return err
	}
	var exists bool
	err = db.QueryRowContext(ctx, `SELECT EXISTS (SELECT FROM millrace_dead_letters WHERE id = $1)`, args[0]).Scan(&exists)
	if err != nil {
		return err
	}
	if exists {
		return ErrReplaying
	}
	return ErrNotFound
}

// CheckDiscarded returns [ErrDiscarded] if any of the messages has been.
func CheckDiscarded(ctx context.Context, db postgres.Querier, consumer string, digests ...[]byte) error {
	found, err := postgres.Select(ctx, db, func(id *int64) []any { return []any{id} },
		`SELECT letter FROM millrace_discarded_letters WHERE consumer = $1 AND digest = ANY($2)`, consumer, pq.ByteaArray(digests))
	if len(found) > 0 {
		return ErrDiscarded
	}
	return err
}
