// Package waiting keeps the messages that have been acked and must run later, in order for each key.
package waiting

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/lib/pq"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/event"
)

// Message is a message to store.
type Message struct {
	EventID, BusinessKey string
	OtherID              string // that its marker may have: a business key, or its id in a former format
	Digest               []byte
	*message.Message
}

// Wait says how long a key's first message waits, and why. It is zero for a message that only waits behind others.
type Wait struct {
	Delay      time.Duration
	Cause      string
	Outage     bool
	Attempts   int
	FailingFor time.Duration

	// Needs is the type of a message that waits for another version of its consumer, until [Release].
	Needs string
}

// Store puts messages behind the others of a key, which is as [idempotency.StoredID] returns it. The first
// waits as w says. A copy of a message that waits, or that is parked, adds nothing.
//
// It always writes the key's row. That makes the commit wait for a standby, even for a
// copy, and keeps [Turn.Finish] from deleting the row without having seen these messages.
func Store(ctx context.Context, db postgres.Querier, consumer, key string, w Wait, msgs ...Message) error {
	var ids, otherIDs, businessKeys, headers pq.StringArray
	var digests, bodies pq.ByteaArray
	for _, m := range msgs {
		ids = append(ids, idempotency.StoredID(m.EventID))
		otherIDs = append(otherIDs, idempotency.StoredID(m.OtherID))
		businessKeys = append(businessKeys, idempotency.StoredID(m.BusinessKey))
		headers = append(headers, event.PackHeaders(m.Message))
		digests = append(digests, m.Digest)
		bodies = append(bodies, append([]byte{}, m.Payload...))
	}
	// The horizon is read afterwards, so it covers any marker that this has missed.
	var marked pq.StringArray
	err := postgres.QueryRow(ctx, db, `SELECT array_agg(message_id) FROM processed_messages WHERE message_id = ANY($2) AND consumer = $1`,
		consumer, slices.Concat(ids, otherIDs)).Scan(&marked)
	if err != nil {
		return err
	}
	_, err = db.ExecContext(ctx, `
		WITH locked AS (
			INSERT INTO millrace_waiting_keys AS k (consumer, key, due_at, cause, outage, needs)
			VALUES ($1, $2, now() + make_interval(secs => $3), $4, $5, nullif($6, ''))
			ON CONFLICT (consumer, key) DO UPDATE SET cause = coalesce(nullif(k.cause, ''), excluded.cause)
			RETURNING 1)
		INSERT INTO millrace_waiting_messages (consumer, key, digest, event_id, business_key, headers, body, attempts, failing_since, horizon)
		SELECT $1, $2, m.digest, event_id, nullif(business_key, ''), headers, body,
		       CASE WHEN n = 1 THEN $7 ELSE 0 END,
		       CASE WHEN n = 1 AND $4 <> '' AND $6 = '' THEN now() - make_interval(secs => $8) END,
		       CASE WHEN event_id <> '' AND NOT ARRAY[event_id, other_id] && coalesce($15::text[], '{}')
		            THEN coalesce((SELECT horizon FROM millrace_prune_horizons WHERE consumer = $1), '0001-01-01T00:00:00Z') END
		FROM locked, unnest($9::bytea[], $10::text[], $11::text[], $12::text[], $13::text[], $14::bytea[])
			WITH ORDINALITY AS m (digest, event_id, other_id, business_key, headers, body, n)
		WHERE (SELECT true FROM millrace_dead_letters WHERE consumer = $1 AND digest = m.digest) IS NULL
		ORDER BY n
		ON CONFLICT (digest, consumer) DO NOTHING`,
		consumer, key, w.Delay.Seconds(), text(w.Cause), w.Outage, w.Needs, w.Attempts, w.FailingFor.Seconds(),
		digests, ids, otherIDs, businessKeys, headers, bodies, marked)
	return err
}

// InUse is true, in SQL, of a marker p that a waiting message may need, or that belongs to a paused consumer.
// In a group, a business key's marker has a prefix that ends in a colon.
const InUse = `p.consumer IN (SELECT consumer COLLATE "C" FROM millrace_paused_consumers) OR
	(SELECT true FROM millrace_waiting_messages w WHERE w.event_id = p.message_id AND w.consumer = p.consumer LIMIT 1) OR
	(SELECT true FROM millrace_waiting_messages w
	 WHERE w.business_key IN (p.message_id, substr(p.message_id, strpos(p.message_id, ':') + 1)) AND w.consumer = p.consumer LIMIT 1)`

// Hold makes a key's later messages wait until the dead letter is gone.
func Hold(ctx context.Context, db postgres.Execer, consumer, key string, letter int64) error {
	_, err := db.ExecContext(ctx, `
		INSERT INTO millrace_waiting_keys AS k (consumer, key, due_at, held_by)
		SELECT $1, $2, now(), id FROM millrace_dead_letters WHERE id = $3 FOR KEY SHARE
		ON CONFLICT (consumer, key) DO UPDATE SET held_by = excluded.held_by`, consumer, key, letter)
	return err
}

// Release makes the keys due that wait for a version with one of these types, or with any for nil.
func Release(ctx context.Context, db postgres.Execer, consumer string, types []string) error {
	_, err := db.ExecContext(ctx, `
		UPDATE millrace_waiting_keys SET needs = NULL, due_at = CASE WHEN lease IS NULL THEN now() ELSE due_at END
		WHERE ctid = ANY(ARRAY(
			SELECT ctid FROM millrace_waiting_keys
			WHERE consumer = $1 AND needs = ANY(coalesce($2::text[], ARRAY(
				SELECT needs FROM millrace_waiting_keys WHERE consumer = $1 AND needs IS NOT NULL)))
			ORDER BY needs FOR UPDATE))`,
		consumer, pq.StringArray(types))
	return err
}

// Remove deletes a message that is being parked, by its row's id or by its digest.
func Remove(ctx context.Context, db postgres.Execer, consumer string, id int64, digest []byte) error {
	_, err := db.ExecContext(ctx, `
		DELETE FROM millrace_waiting_messages
		WHERE id = ANY(ARRAY[$2, (SELECT id FROM millrace_waiting_messages WHERE digest = $3 AND consumer = $1)])`, consumer, id, digest)
	return err
}

// View is what a consumer must know before it runs messages.
type View struct {
	Paused     bool
	Waiting    map[string]bool // has those of the keys that wait, with true if they are due or running
	HasLetters bool            // The consumer has some dead letter or discard.
	Letters    map[string]bool // has those of the digests that have one
}

// Look is one statement. It searches for the keys and the digests only if the consumer has anything to find.
func Look(ctx context.Context, db *postgres.DB, consumer string, keys []string, digests [][]byte) (View, error) {
	v := View{Waiting: map[string]bool{}, Letters: map[string]bool{}}
	var waiting pq.StringArray
	var running pq.BoolArray
	var letters pq.ByteaArray
	// The plan is kept. A subquery for each key or digest uses the index, however small the table was when that was
	// made. So does one with an order and a limit, where EXISTS would read all the rows of another consumer that has many.
	err := db.QueryRowContext(ctx, `
		WITH has AS MATERIALIZED (
			SELECT coalesce((SELECT true FROM millrace_dead_letters WHERE consumer = $1 ORDER BY digest LIMIT 1),
			                (SELECT true FROM millrace_discarded_letters WHERE consumer = $1 ORDER BY digest LIMIT 1), false) AS letters)
		SELECT EXISTS (SELECT FROM millrace_paused_consumers WHERE consumer = $1), array_agg(found.key), array_agg(running),
		       (TABLE has),
		       ARRAY(SELECT asked FROM unnest((SELECT $3::bytea[])) AS asked WHERE (TABLE has) AND coalesce(
		           (SELECT true FROM millrace_dead_letters WHERE consumer = $1 AND digest = asked),
		           (SELECT true FROM millrace_discarded_letters WHERE consumer = $1 AND digest = asked)))
		FROM unnest((SELECT $2::text[])) AS asked (key),
		LATERAL (SELECT key, held_by IS NULL AND (lease IS NOT NULL OR due_at <= now()) AS running
		         FROM millrace_waiting_keys WHERE consumer = $1 AND key = asked.key LIMIT 1) found
		WHERE (SELECT min(key) FROM millrace_waiting_keys WHERE consumer = $1) IS NOT NULL`,
		consumer, keys, digests).Scan(&v.Paused, &waiting, &running, &v.HasLetters, &letters)
	for i, key := range waiting {
		v.Waiting[key] = running[i]
	}
	for _, digest := range letters {
		v.Letters[string(digest)] = true
	}
	return v, err
}

// Usage returns how many messages of a consumer wait, and how many bytes they have.
func Usage(ctx context.Context, db *postgres.DB, consumer string) (messages, bytes int64, err error) {
	err = db.QueryRowContext(ctx, `
		SELECT count(*), coalesce(sum(octet_length(body) + octet_length(headers)), 0)
		FROM millrace_waiting_messages WHERE consumer = $1`, consumer).Scan(&messages, &bytes)
	return messages, bytes, err
}

// text makes s fit a text column.
func text(s string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(s[:min(len(s), 1000)], "\x00", "?"), "?")
}
