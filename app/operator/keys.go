package operator

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/internal/store/waiting"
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
	Paused   bool      `json:"paused"`           // Its consumer is.
	Deploy   bool      `json:"-"`                // It waits for another version of its consumer.

	// Ahead counts the messages that come before the one that a lookup has found.
	Ahead int64 `json:"ahead,omitempty"`
}

// State says in words when the key goes on.
func (k Key) State() string {
	switch {
	case k.HeldBy != 0:
		return fmt.Sprintf("held by dead letter %d", k.HeldBy)
	case k.Running:
		return "running"
	case k.Paused:
		return "paused with its consumer"
	case k.Deploy:
		return "due after a deploy"
	}
	return "due " + operate.FormatTime(k.DueAt)
}

// selectKeys takes a query for rows of millrace_waiting_keys. Their further column, found, is the id of a message or NULL.
func (o *Operator) selectKeys(ctx context.Context, query string, args ...any) ([]Key, error) {
	const count = `SELECT count(*) FROM millrace_waiting_messages WHERE consumer = k.consumer AND key = k.key`
	return postgres.Select(ctx, o.svc.DB, func(k *Key) []any {
		return []any{&k.Consumer, &k.Key, &k.Messages, &k.Ahead, &k.Since, &k.DueAt, &k.Running, &k.Cause, &k.HeldBy, &k.Deploy, &k.Paused}
	}, `
		SELECT consumer, key, (`+count+`), (`+count+` AND id < found), since, due_at, lease IS NOT NULL AND due_at > now(),
		       cause, coalesce(held_by, 0), needs IS NOT NULL, consumer IN (SELECT consumer COLLATE "C" FROM millrace_paused_consumers)
		FROM (`+query+`) k ORDER BY since, consumer, key`, args...)
}

const allKeys = `SELECT *, NULL::bigint AS found FROM millrace_waiting_keys `

// WaitingKeys returns the keys that have waited longest, of one consumer or of all.
func (o *Operator) WaitingKeys(ctx context.Context, consumer string, skip, limit int) ([]Key, error) {
	found, err := o.selectKeys(ctx, allKeys+`WHERE $1 IN ('', consumer) ORDER BY since, consumer, key OFFSET $2 LIMIT $3`,
		deadletter.Text(o.svc.Meant(consumer)), skip, limit)
	return found, o.svc.Explain(err)
}

// getKey returns one key, or [ErrNoKey].
func (o *Operator) getKey(ctx context.Context, consumer, key string) (Key, error) {
	found, err := o.selectKeys(ctx, allKeys+`WHERE consumer = $1 AND key IN ($2, $3)`, deadletter.Text(consumer), deadletter.Text(key), idempotency.StoredID(key))
	if len(found) == 0 {
		return Key{}, cmp.Or(err, ErrNoKey)
	}
	return found[0], nil
}

// findKeys returns the keys that have one of the names, or a message with one as its event id, business key or correlation id.
func (o *Operator) findKeys(ctx context.Context, names []string) ([]Key, error) {
	var ids, flows pq.StringArray
	for _, name := range names {
		ids = append(ids, idempotency.StoredID(name))
		flows = append(flows, "&correlation_id="+url.QueryEscape(name)+"&")
	}
	return o.selectKeys(ctx, `
		SELECT * FROM millrace_waiting_keys JOIN (
			SELECT consumer, key, min(id) AS found FROM (
				SELECT consumer, key, 0 AS id FROM millrace_waiting_keys WHERE key = ANY($1)
				UNION ALL
				SELECT consumer, key, id FROM millrace_waiting_messages WHERE event_id = ANY($1) OR business_key = ANY($1)
				UNION ALL
				SELECT consumer, key, id FROM millrace_waiting_messages, unnest($2::text[]) AS flow WHERE strpos('&' || headers || '&', flow) > 0
			) matches GROUP BY 1, 2 LIMIT 100) first USING (consumer, key)`, ids, flows)
}

// InLine is a message in its key's order.
type InLine struct {
	Place    int       `json:"place"` // from 1
	EventID  string    `json:"eventId"`
	StoredAt time.Time `json:"storedAt"`
	Failing  bool      `json:"failing"`
	Attempts int       `json:"attempts"`
	Body     string    `json:"body"` // up to 64 KiB of it
}

// lineOf returns some of the key's messages, in order.
func (o *Operator) lineOf(ctx context.Context, k Key, skip, limit int) ([]InLine, error) {
	line, err := postgres.Select(ctx, o.svc.DB, func(m *InLine) []any { return []any{&m.EventID, &m.StoredAt, &m.Failing, &m.Attempts, &m.Body} },
		`SELECT event_id, stored_at, failing_since IS NOT NULL, attempts, substring(body FOR 65536) `+waiting.OfKey+` OFFSET $3 LIMIT $4`,
		k.Consumer, k.Key, skip, limit)
	for i := range line {
		line[i].Place = skip + i + 1
	}
	return line, err
}

// Trouble is those of a consumer's keys that wait because something has failed.
type Trouble struct {
	Consumer string    `json:"consumer"`
	Keys     int64     `json:"keys"`
	First    []string  `json:"first"` // the three that have waited longest
	Cause    string    `json:"cause"` // of the first
	Since    time.Time `json:"since"`
}

// troubles leaves out the keys that only wait their turn.
func (o *Operator) troubles(ctx context.Context) ([]Trouble, error) {
	const troubled = `FROM millrace_waiting_keys WHERE (cause <> '' OR held_by IS NOT NULL)`
	return postgres.Select(ctx, o.svc.DB, func(t *Trouble) []any { return []any{&t.Consumer, &t.Keys, &t.Since, pq.Array(&t.First), &t.Cause} }, `
		SELECT consumer, keys, since, names, causes[1]
		FROM (SELECT consumer, count(*) AS keys, min(since) AS since `+troubled+` GROUP BY 1) c,
		LATERAL (
			SELECT array_agg(key) AS names, array_agg(coalesce('held by dead letter ' || held_by, cause)) AS causes
			FROM (SELECT * `+troubled+` AND consumer = c.consumer ORDER BY since, key LIMIT 3) longest) first
		ORDER BY consumer`)
}

// These are the errors of an action on a key.
var (
	ErrNoKey   = errors.New("that consumer has no such waiting key; it may have been run or cancelled")
	ErrRunning = errors.New("a replica is running that key now; try again when it has finished")
	ErrPaused  = errors.New("its consumer is paused; resume that first")
)

// makeDue makes a key due.
func (o *Operator) makeDue(ctx context.Context, consumer, key string) error {
	if err := o.checkNotPaused(ctx, consumer); err != nil {
		return err
	}
	var heldBy int64
	err := o.svc.DB.QueryRowContext(ctx, `
		UPDATE millrace_waiting_keys SET due_at = CASE WHEN lease IS NULL THEN now() ELSE due_at END
		WHERE consumer = $1 AND key IN ($2, $3) RETURNING coalesce(held_by, 0)`,
		deadletter.Text(consumer), deadletter.Text(key), idempotency.StoredID(key)).Scan(&heldBy)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return ErrNoKey
	case heldBy != 0:
		return fmt.Errorf("the key is held by dead letter %d; replay or discard that", heldBy)
	}
	return err
}

// cancelWait ends a key's wait by parking its messages, in order, and returns how many there were.
// With hold, the key's later messages wait until those letters are replayed or discarded.
func (o *Operator) cancelWait(ctx context.Context, consumer, key string, hold bool) (parked int64, err error) {
	tx, err := o.svc.DB.Begin(ctx)
	if err != nil {
		return 0, err
	}
	defer tx.Rollback()

	// Deleting the key waits for any [Store] under way, so the second statement sees every message.
	var running bool
	var cause string
	err = tx.QueryRowContext(ctx, `
		DELETE FROM millrace_waiting_keys WHERE consumer = $1 AND key IN ($2, $3)
		RETURNING key, lease IS NOT NULL AND due_at > now(), cause`,
		deadletter.Text(consumer), deadletter.Text(key), idempotency.StoredID(key)).Scan(&key, &running, &cause)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return 0, ErrNoKey
	case err != nil:
		return 0, err
	case running:
		return 0, ErrRunning
	}
	if parked, err = operate.Park(ctx, tx, consumer, key, "an operator cancelled its wait", cause); err != nil {
		return 0, err
	}
	if hold {
		if _, err := tx.ExecContext(ctx, `
			INSERT INTO millrace_waiting_keys (consumer, key, due_at, held_by)
			SELECT consumer, key, now(), id FROM millrace_dead_letters WHERE key = $2 AND consumer = $1 AND blocks
			ORDER BY id LIMIT 1 FOR KEY SHARE`, consumer, key); err != nil {
			return 0, err
		}
	}
	return parked, tx.Commit()
}

// checkNotWaiting fails for a dead letter whose message waits too, unless the letter holds its key.
// That is so for a moment while a stored message is parked, and when a copy of it is stored just then.
func (o *Operator) checkNotWaiting(ctx context.Context, letter int64) error {
	var waits bool
	err := o.svc.DB.QueryRowContext(ctx, `
		SELECT EXISTS (
			SELECT FROM millrace_dead_letters l JOIN millrace_waiting_messages m ON m.digest = l.digest AND m.consumer = l.consumer COLLATE "C"
			JOIN millrace_waiting_keys k ON k.consumer = m.consumer AND k.key = m.key WHERE l.id = $1 AND held_by IS DISTINCT FROM $1)`, letter).Scan(&waits)
	if waits {
		return errors.New("its message is waiting too, and will run in its key's turn; see the waiting command")
	}
	return err
}

// checkNotPaused returns [ErrPaused] if the consumer is.
func (o *Operator) checkNotPaused(ctx context.Context, consumer string) error {
	view, err := waiting.Look(ctx, o.svc.DB, deadletter.Text(consumer), nil, nil)
	if view.Paused {
		return ErrPaused
	}
	return err
}
