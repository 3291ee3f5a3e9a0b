package waiting

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
)

// Key describes an ordering key that waits.
type Key struct {
	Consumer string    `json:"consumer"`
	Key      string    `json:"key"`
	Messages int64     `json:"messages"`
	Since    time.Time `json:"since"`
	DueAt    time.Time `json:"dueAt"`
	Running  bool      `json:"running"`
	Cause    string    `json:"cause"`
	HeldBy   int64     `json:"heldBy,omitempty"` // the id of a dead letter
}

// State says in words when the key goes on.
func (k Key) State() string {
	switch {
	case k.HeldBy != 0:
		return fmt.Sprintf("held by dead letter %d", k.HeldBy)
	case time.Until(k.DueAt) > 10*365*24*time.Hour:
		return "due after a deploy"
	case k.Running:
		return "running"
	}
	return "due " + k.DueAt.UTC().Format(time.RFC3339)
}

func selectKeys(ctx context.Context, db *sql.DB, rest string, args ...any) ([]Key, error) {
	return postgres.Select(ctx, db, func(k *Key) []any {
		return []any{&k.Consumer, &k.Key, &k.Messages, &k.Since, &k.DueAt, &k.Running, &k.Cause, &k.HeldBy}
	}, `
		SELECT consumer, key, (SELECT count(*) FROM waiting_messages WHERE consumer = k.consumer AND key = k.key),
		       since, due_at, lease IS NOT NULL AND due_at > now(), cause, coalesce(held_by, 0)
		FROM (SELECT * FROM waiting_keys `+rest+`) k ORDER BY since`, args...)
}

// List returns the keys that have waited longest, of one consumer or of all.
func List(ctx context.Context, db *sql.DB, consumer string, limit int) ([]Key, error) {
	return selectKeys(ctx, db, `WHERE $1 IN ('', consumer) ORDER BY since LIMIT $2`, text(consumer), limit)
}

// Find returns the keys that are id, or under which a message with that event id or business key waits.
func Find(ctx context.Context, db *sql.DB, id string) ([]Key, error) {
	return selectKeys(ctx, db, `WHERE key = $1 OR (consumer, key) IN (
		SELECT consumer, key FROM waiting_messages WHERE event_id = $1 OR business_key = $1) LIMIT 100`,
		idempotency.StoredID(id))
}

// These are the errors of an action on a key.
var (
	ErrNoKey   = errors.New("that consumer has no such waiting key; it may have been run or cancelled")
	ErrRunning = errors.New("a replica is running that key now; try again when it has finished")
)

// RunNow makes a key due.
func RunNow(ctx context.Context, db *sql.DB, consumer, key string) error {
	var heldBy int64
	err := db.QueryRowContext(ctx, `
		UPDATE waiting_keys SET due_at = CASE WHEN lease IS NULL THEN now() ELSE due_at END
		WHERE consumer = $1 AND key IN ($2, $3) RETURNING coalesce(held_by, 0)`,
		text(consumer), text(key), idempotency.StoredID(key)).Scan(&heldBy)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return ErrNoKey
	case heldBy != 0:
		return fmt.Errorf("the key is held by dead letter %d; replay or discard that", heldBy)
	}
	return err
}

// Cancel ends a key's wait by parking its messages, in order. It returns how many there were.
func Cancel(ctx context.Context, db *sql.DB, consumer, key string) (parked int64, err error) {
	tx, err := db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
	if err != nil {
		return 0, err
	}
	defer tx.Rollback()

	// Deleting the key waits for any [Store] under way, so the second statement sees every message.
	var running bool
	var cause string
	err = tx.QueryRowContext(ctx, `
		DELETE FROM waiting_keys WHERE consumer = $1 AND key IN ($2, $3)
		RETURNING key, lease IS NOT NULL AND due_at > now(), cause`,
		text(consumer), text(key), idempotency.StoredID(key)).Scan(&key, &running, &cause)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return 0, ErrNoKey
	case err != nil:
		return 0, err
	case running:
		return 0, ErrRunning
	}
	if parked, err = park(ctx, tx, consumer, key, "an operator cancelled its wait", cause); err != nil {
		return 0, err
	}
	return parked, tx.Commit()
}

// ParkAll ends the wait of all of a consumer's keys. Nothing else may be storing its messages.
func ParkAll(ctx context.Context, tx *sql.Tx, consumer string) error {
	if _, err := tx.ExecContext(ctx, `DELETE FROM waiting_keys WHERE consumer = $1`, consumer); err != nil {
		return err
	}
	_, err := park(ctx, tx, consumer, "", "it was waiting when a rebuild began, which will come to it", "")
	return err
}

// park makes dead letters of a key's messages, or of all for "".
func park(ctx context.Context, tx *sql.Tx, consumer, key, why, cause string) (parked int64, err error) {
	err = tx.QueryRowContext(ctx, `
		WITH gone AS (DELETE FROM waiting_messages WHERE consumer = $1 AND (key = $2 OR $2 = '') RETURNING *),
		parked AS (
			INSERT INTO dead_letters (consumer, message_id, digest, headers, body, reason, attempts, names, key, blocks)
			SELECT consumer, event_id, digest, headers, body,
			       $3 || CASE WHEN failing_since IS NULL OR $4 = '' THEN '' ELSE ': ' || $4 END, attempts,
			       array_remove(ARRAY[key, business_key], NULL), key, true
			FROM gone WHERE NOT EXISTS (SELECT FROM discarded_letters WHERE consumer = $1 AND digest = gone.digest)
			ORDER BY id
			ON CONFLICT DO NOTHING)
		SELECT count(*) FROM gone`, consumer, key, why, cause).Scan(&parked)
	return parked, err
}

// CheckNotBehind fails for a dead letter whose message has come again, and waits behind another that holds its key.
func CheckNotBehind(ctx context.Context, db *sql.DB, letter int64) error {
	var holder int64
	err := db.QueryRowContext(ctx, `
		SELECT coalesce(min(held_by), 0)
		FROM dead_letters l JOIN waiting_messages m ON m.digest = l.digest AND m.consumer = l.consumer COLLATE "C"
		JOIN waiting_keys k ON k.consumer = m.consumer AND k.key = m.key WHERE l.id = $1 AND held_by <> $1`, letter).Scan(&holder)
	if holder != 0 {
		return fmt.Errorf("its message waits behind dead letter %d, and will run in its turn; replay or discard that", holder)
	}
	return err
}

// SetPaused pauses or resumes a consumer on every replica.
func SetPaused(ctx context.Context, db *sql.DB, consumer string, paused bool) error {
	statement := `DELETE FROM paused_consumers WHERE consumer = $1`
	if paused {
		statement = `INSERT INTO paused_consumers VALUES ($1) ON CONFLICT DO NOTHING`
	}
	_, err := db.ExecContext(ctx, statement, consumer)
	return err
}
