package idempotency

import (
	"context"
	"database/sql"
	"hash/crc32"
	"slices"
	"time"
)

// Event is what a message under a business key is, apart from that key.
//
// The key comes from the owner's function, which a deploy can change without anyone being able to tell. The event
// then comes again under a key that has no marker. So it is also looked for by its own id, among the markers'
// aliases, and it is a duplicate if one of those has its content. With other content it is another event,
// since a producer whose events need a business key may well give two of them one id.
type Event struct {
	id   string
	body uint32

	// Since is the time before which markers do not count.
	Since time.Time
}

// EventOf takes the id that a message's producer gave it, and its body.
func EventOf(id string, body []byte) Event {
	return Event{id: StoredID(id), body: crc32.ChecksumIEEE(body)}
}

// eventsOf returns the arguments of the function millrace_markers_of_events. Two events that
// share a lock only wait for each other. The body is in it for a producer that sends one id with everything.
func eventsOf(consumer string, markers []Marker) (ids []string, locks []int64) {
	ofConsumer := crc32.ChecksumIEEE([]byte(consumer + " "))
	for _, m := range markers {
		if m.Event.id != "" {
			ids = append(ids, m.Event.id)
			locks = append(locks, int64(crc32.Update(ofConsumer, crc32.IEEETable, []byte(m.Event.id)))<<32|int64(m.Event.body))
		}
	}
	slices.Sort(locks)
	return ids, slices.Compact(locks)
}

// earlierMarkers are those from before this transaction, by the id of their event.
type earlierMarkers map[string][]earlierMarker

type earlierMarker struct {
	content
	processedAt time.Time
}

func readEarlier(ctx context.Context, tx *sql.Tx, consumer string, ids []string) (earlierMarkers, error) {
	if len(ids) == 0 {
		return nil, nil
	}
	rows, err := tx.QueryContext(ctx, `
		SELECT coalesce(nullif(alias, ''), message_id), fingerprint, fields, processed_at FROM processed_messages
		WHERE consumer = $1 AND message_id = ANY($2)`, consumer, ids)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	found := earlierMarkers{}
	for rows.Next() {
		var event string
		var m earlierMarker
		if err := rows.Scan(&event, &m.fingerprint, &m.fields, &m.processedAt); err != nil {
			return nil, err
		}
		found[event] = append(found[event], m)
	}
	return found, rows.Err()
}

// include reports whether one of them is of m's event.
func (all earlierMarkers) include(m Marker) bool {
	return slices.ContainsFunc(all[m.Event.id], func(earlier earlierMarker) bool {
		return !earlier.processedAt.Before(m.Event.Since) && m.has(earlier.content)
	})
}
