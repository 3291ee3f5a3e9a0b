package operator

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// ErrReplaying is the error for a letter that someone else is replaying.
var ErrReplaying = errors.New("someone else is replaying this dead letter")

const notReplaying = `coalesce(replaying_until < now(), true)`

// discard deletes a letter for good, and remembers that. A copy with the same id, type and body is then skipped.
func (o *Operator) discard(ctx context.Context, id int64) error {
	return o.onIdleLetter(ctx, `
		WITH gone AS (DELETE FROM millrace_dead_letters WHERE id = $1 AND `+notReplaying+` RETURNING *)
		INSERT INTO millrace_discarded_letters (consumer, digest, letter, message_id, names, reason)
		SELECT consumer, digest, id, message_id, names, reason FROM gone
		ON CONFLICT (consumer, digest) DO UPDATE SET letter = excluded.letter`, id)
}

// checkOrder fails if a letter must not be replayed yet, because it would overtake an earlier one of its key.
func (o *Operator) checkOrder(ctx context.Context, id int64) error {
	var earlier int64
	err := o.svc.DB.QueryRowContext(ctx, `
		SELECT coalesce(min(e.id), 0) FROM millrace_dead_letters l JOIN millrace_dead_letters e USING (key, consumer)
		WHERE l.id = $1 AND e.blocks AND e.id < l.id`, id).Scan(&earlier)
	if earlier != 0 {
		return fmt.Errorf("dead letter %d comes before it in its key's order; replay or discard that first", earlier)
	}
	return err
}

// beginReplay keeps other replays and discards away from a letter, until [Operator.endReplay] or for at most limit.
func (o *Operator) beginReplay(ctx context.Context, id int64, limit time.Duration) error {
	return o.onIdleLetter(ctx, `
		UPDATE millrace_dead_letters SET replaying_until = now() + make_interval(secs => $2) WHERE id = $1 AND `+notReplaying,
		id, limit.Seconds())
}

// endReplay is for a letter that is still parked.
func (o *Operator) endReplay(ctx context.Context, id int64) error {
	_, err := o.svc.DB.ExecContext(ctx, `UPDATE millrace_dead_letters SET replaying_until = NULL WHERE id = $1`, id)
	return err
}

// onIdleLetter runs a statement whose first argument is a letter's id, and says why if it changed nothing.
func (o *Operator) onIdleLetter(ctx context.Context, statement string, args ...any) error {
	result, err := o.svc.DB.ExecContext(ctx, statement, args...)
	if err != nil {
		return err
	}
	if n, err := result.RowsAffected(); n > 0 || err != nil {
		return err
	}
	var exists bool
	err = o.svc.DB.QueryRowContext(ctx, `SELECT EXISTS (SELECT FROM millrace_dead_letters WHERE id = $1)`, args[0]).Scan(&exists)
	if err != nil {
		return err
	}
	if exists {
		return ErrReplaying
	}
	return ErrNoLetter
}
