package history

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"database/sql"
	"slices"
	"time"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/readmodel"
	"example.com/millrace/pubsub/event"
)

// past is what the database knows of a consumer's messages at one moment, to compare its topic with.
type past struct {
	erased operate.Erased
	fates  map[string]fate // by digest

	// Only readPastWithMarkers fills these.
	names   []markerName // sorted
	matched []bool       // for each marker, whether a message of the topic has been found for it
	horizon sql.NullTime // the latest date among the markers that were pruned
}

// fate is what has become of a message that was set aside. It is empty for any other.
type fate string

const (
	pending   fate = "pending" // It waits or is parked.
	hole      fate = "hole"    // So does this, but it had been applied before a rebuild.
	discarded fate = "discarded"
	tooOld    fate = "too old" // It was discarded as a possible copy of one whose marker is pruned.
)

// markerName is a marker's id, or the event id of one that has a business key. There may be millions, so it is kept as a digest.
type markerName struct {
	digest [16]byte
	marker int32
}

func nameOf(column, storedID string, marker int) markerName {
	sum := sha256.Sum256([]byte(column + " " + storedID))
	return markerName{[16]byte(sum[:16]), int32(marker)}
}

func (n markerName) compare(other markerName) int { return bytes.Compare(n.digest[:], other.digest[:]) }

// readPast reads the fates in one statement, so that it misses no message that is on its way from waiting to parked.
func (h *History) readPast(ctx context.Context, c handlers.Consumer) (*past, error) {
	type row struct {
		digest string
		fate   fate
	}
	const ofStored = `digest, CASE WHEN ` + readmodel.IsHole + ` THEN 'hole' ELSE 'pending' END`
	rows, err := postgres.Select(ctx, h.svc.DB, func(r *row) []any { return []any{&r.digest, &r.fate} }, `
		SELECT `+ofStored+` FROM millrace_waiting_messages WHERE consumer = $1
		UNION ALL SELECT `+ofStored+` FROM millrace_dead_letters WHERE consumer = $1
		UNION ALL SELECT digest, CASE WHEN strpos(reason, $2) > 0 THEN 'too old' ELSE 'discarded' END
		FROM millrace_discarded_letters WHERE consumer = $1`, c.Name, idempotency.ErrTooOld.Error())
	if err != nil {
		return nil, h.svc.Explain(err)
	}
	p := &past{fates: make(map[string]fate, len(rows))}
	for _, r := range rows {
		p.fates[r.digest] = r.fate
	}
	p.erased, err = h.svc.ReadErased(ctx, c.Topic)
	return p, h.svc.Explain(err)
}

// readPastWithMarkers reads the horizon last, so that it covers any marker that is pruned meanwhile.
func (h *History) readPastWithMarkers(ctx context.Context, c handlers.Consumer) (*past, error) {
	p, err := h.readPast(ctx, c)
	if err != nil {
		return nil, err
	}
	hasKeys := slices.ContainsFunc(c.Handlers, func(h job.Handler) bool { return h.BusinessKey != nil })
	type row struct{ id, eventID string }
	for after := ""; ; {
		page, err := postgres.Select(ctx, h.svc.DB, func(r *row) []any { return []any{&r.id, &r.eventID} }, `
			SELECT message_id, CASE WHEN forever OR $3 THEN coalesce(alias, '') ELSE '' END FROM processed_messages
			WHERE consumer = $1 AND message_id > $2 ORDER BY message_id LIMIT 10000`, c.Name, after, hasKeys)
		if err != nil {
			return nil, h.svc.Explain(err)
		}
		if len(page) == 0 {
			break
		}
		for _, r := range page {
			p.names = append(p.names, nameOf("id", r.id, len(p.matched)))
			if r.eventID != "" {
				p.names = append(p.names, nameOf("alias", r.eventID, len(p.matched)))
			}
			p.matched = append(p.matched, false)
			after = r.id
		}
	}
	slices.SortFunc(p.names, markerName.compare)
	return p, h.svc.Explain(h.svc.DB.QueryRowContext(ctx, `SELECT millrace_prune_horizon($1)`, c.Name).Scan(&p.horizon))
}

func (p *past) fateOf(s consume.Seen) fate {
	for _, digest := range s.Digests {
		if f, found := p.fates[string(digest)]; found {
			return f
		}
	}
	return ""
}

// match reports whether a message has a marker, and notes that the topic has that marker's message.
func (p *past) match(m idempotency.Marker) (found bool) {
	eventID := cmp.Or(m.Alias, m.ID)
	names := []markerName{nameOf("id", idempotency.StoredID(m.ID), 0), nameOf("alias", idempotency.StoredID(eventID), 0)}
	if m.Former != nil {
		names = append(names, nameOf("id", idempotency.StoredID(m.Former.ID), 0))
	}
	for _, name := range names {
		i, _ := slices.BinarySearchFunc(p.names, name, markerName.compare)
		for ; i < len(p.names) && p.names[i].digest == name.digest; i++ {
			p.matched[p.names[i].marker] = true
			found = true
		}
	}
	return found
}

// unmatched counts the markers for which no message has been found.
func (p *past) unmatched() (count int64) {
	for _, matched := range p.matched {
		if !matched {
			count++
		}
	}
	return count
}

// mayHaveBeenApplied is false only of a message that is known not to have been. One that the
// consumer has passed without setting it aside may have had a marker that is pruned.
func (p *past) mayHaveBeenApplied(s consume.Seen) bool {
	if f := p.fateOf(s); f != "" {
		return f == hole
	}
	return s.Finished || p.match(s.Marker)
}

// mayBePruned reports whether a message is old enough to have had a marker that is gone.
func (p *past) mayBePruned(m idempotency.Marker) bool {
	date := m.OccurredAt.Truncate(time.Microsecond)
	return p.horizon.Valid && !m.Forever && !date.IsZero() && !date.After(p.horizon.Time)
}

// wouldBeApplied is true of a message that the consumer has missed, and that can be proved new.
func (p *past) wouldBeApplied(s consume.Seen) bool {
	if s.Err != nil || s.Ignored || p.fateOf(s) != "" || p.isErased(s) {
		return false
	}
	return !p.mayBePruned(s.Marker) && !p.match(s.Marker)
}

// isErased is false for a record that still shows that it is nothing to this consumer.
func (p *past) isErased(s consume.Seen) bool {
	blanked := s.Message.Metadata[event.Erased] != ""
	return (blanked || !s.Ignored) && p.erased.Has(s.Record)
}
