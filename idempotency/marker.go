package idempotency

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Trying again does not help with these errors.
var (
	ErrNoID     = errors.New("the message has no id")
	ErrConflict = errors.New("conflict: this key was already processed with different content")
	ErrTooOld   = errors.New("too old: the message is dated no later than markers that were pruned, so it may be a duplicate")
)

// Marker is what a consumer remembers of a message.
type Marker struct {
	// ID is the event id or a business key: any bytes, but not empty.
	ID string
	// Fingerprint is a hash of the content. Zero matches any.
	Fingerprint int64
	// Fields, if set, is stored too. Repeats, if set, gets what the first copy stored, and says in place
	// of the fingerprints whether this is the same content. Another version of the consumer may have read it.
	Fields  []byte
	Repeats func(fingerprint int64, fields []byte) bool
	// OccurredAt is the message's date. Without one, a copy that comes after
	// the marker was pruned is applied again.
	OccurredAt time.Time
	// Forever exempts the marker from pruning.
	Forever bool
	// Force accepts a message that would be ErrTooOld.
	Force bool
	// Alias is another id of the message. Under a business key it is the event's own.
	Alias string
	// Event, if set, finds the marker that the message got under another business key.
	Event Event
	// These are stored for lookups, and decide nothing: the message's ordering key and its flow.
	Key, CorrelationID string
	// Format names the way in which the id was read from the message.
	Format string
	// Former, if set, is the marker that the message got if it was applied under another Format.
	Former *Marker
}

// Claim inserts markers and reports which were not there yet. Of two copies in
// one call the first is fresh. After an error, roll tx back.
func Claim(ctx context.Context, tx *sql.Tx, consumer string, markers ...Marker) (fresh []bool, err error) {
	return claim(ctx, tx, consumer, markers, nil)
}

func (c Config) claim(ctx context.Context, tx *sql.Tx, msgs []*message.Message) (fresh []bool, err error) {
	return claim(ctx, tx, c.consumer(ctx), c.markers(msgs), c.Sharded)
}

func claim(ctx context.Context, tx *sql.Tx, consumer string, markers []Marker, sharded func() bool) (fresh []bool, err error) {
	if consumer == "" {
		return nil, errors.New("no consumer name: set idempotency.Config.Consumer")
	}
	if slices.ContainsFunc(markers, func(m Marker) bool { return m.ID == "" }) {
		return nil, ErrNoID
	}
	found, err := insert(ctx, tx, consumer, markers, sharded)
	if err != nil {
		return nil, fmt.Errorf("insert the marker: %w", err)
	}
	horizon := found.horizon
	inserted := make(map[string]bool, len(markers))
	for _, id := range found.added {
		inserted[id] = true
	}
	if found.all {
		for _, m := range markers {
			inserted[StoredID(m.ID)] = true
		}
	}
	earlier, err := readEarlier(ctx, tx, consumer, slices.DeleteFunc(found.ofEvents, func(id string) bool { return inserted[id] }))
	if err != nil {
		return nil, fmt.Errorf("read the event's earlier markers: %w", err)
	}

	fresh = make([]bool, len(markers))
	var copies []Marker
	for i, m := range markers {
		id := StoredID(m.ID)
		switch {
		case earlier.include(m):
		case !inserted[id]:
			copies = append(copies, m)
		case m.Former != nil:
			if fresh[i], horizon, err = claimFormer(ctx, tx, consumer, m); err != nil {
				return nil, fmt.Errorf("read the former marker: %w", err)
			}
		default:
			fresh[i] = true
		}
		delete(inserted, id)
	}
	if err := checkCopies(ctx, tx, consumer, copies); err != nil {
		return nil, err
	}
	return fresh, checkHorizon(horizon, markers, fresh)
}

// checkCopies fails if a copy's content differs from its marker's. It also moves
// the marker's date up to the copy's, so that the horizon will cover both.
func checkCopies(ctx context.Context, tx *sql.Tx, consumer string, copies []Marker) error {
	if len(copies) == 0 {
		return nil
	}
	var ids, dates []string
	for _, m := range copies {
		ids = append(ids, StoredID(m.ID))
		dates = append(dates, m.date())
	}
	stored, err := contentByID(ctx, tx, `
		WITH redated AS (
			UPDATE processed_messages p SET occurred_at = c.date
			FROM (SELECT id, max(nullif(date, '')::timestamptz) AS date
			      FROM unnest($2::text[], $3::text[]) AS c (id, date) GROUP BY id) c
			WHERE consumer = $1 AND message_id = ANY($2) AND message_id = c.id
			  AND NOT forever AND c.date > coalesce(occurred_at, processed_at))
		SELECT message_id, fingerprint, fields FROM processed_messages WHERE consumer = $1 AND message_id = ANY($2)`,
		consumer, ids, dates)
	if err != nil {
		return fmt.Errorf("read the marker: %w", err)
	}
	for i, m := range copies {
		first := stored[ids[i]]
		if first.fingerprint != 0 && m.Fingerprint != 0 && !m.has(first) {
			return ErrConflict
		}
	}
	return nil
}

// content is what a marker holds of its message.
type content struct {
	fingerprint int64
	fields      []byte
}

func (m Marker) has(c content) bool {
	if m.Repeats != nil {
		return m.Repeats(c.fingerprint, c.fields)
	}
	return m.Fingerprint == c.fingerprint
}

func contentByID(ctx context.Context, tx *sql.Tx, query string, args ...any) (map[string]content, error) {
	rows, err := tx.QueryContext(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	found := map[string]content{}
	for rows.Next() {
		var id string
		var c content
		if err := rows.Scan(&id, &c.fingerprint, &c.fields); err != nil {
			return nil, err
		}
		found[id] = c
	}
	return found, rows.Err()
}

func (m Marker) date() string {
	if m.OccurredAt.IsZero() {
		return ""
	}
	return m.OccurredAt.UTC().Truncate(time.Microsecond).Format(time.RFC3339Nano)
}

// StoredID returns id as it stands in processed_messages: unchanged, or hashed
// if a text index could not hold it or if it could be taken for such a hash.
func StoredID(id string) string {
	if len(id) <= 512 && utf8.ValidString(id) && !strings.Contains(id, "\x00") && !strings.HasPrefix(id, "sha256:") {
		return id
	}
	return fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(id)))
}
