package operator

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/lib/pq"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
)

// maxFound is the most that a lookup lists of each kind.
const maxFound = 100

// NothingFound says what an empty [Lookup] can mean.
const NothingFound = "It is not in what was searched. It may not have been sent. It may have been applied so long ago that its " +
	"marker was pruned, or have been ignored or fired some time ago. A timer that a handler withdraws leaves no trace."

// neverSearched is what every lookup leaves out.
var neverSearched = []string{
	"what is on Kafka or RabbitMQ", "the fields of applied, waiting and scheduled events, and of large dead letters", "your own tables",
}

// OnlyTheLatest explains [Lookup.More].
const OnlyTheLatest = "Only the latest 100 applied events are shown."

// Lookup is what is known of one id.
type Lookup struct {
	ID        string      `json:"id"`
	Processed []Processed `json:"processed"`
	Parked    []Letter    `json:"parked"`
	Discarded []Discarded `json:"discarded"`
	Waiting   []Key       `json:"waiting"`
	Timers    []Timer     `json:"timers"`
	Notes     []Note      `json:"notes"`
	Traces    []Trace     `json:"traces"`

	NotSearched []string `json:"notSearched"`

	// More says that Processed holds only the latest.
	More bool `json:"more,omitempty"`

	// Decoded holds the parked messages that are not flat events, by their letter's id.
	Decoded map[int64]*DecodedEvent `json:"decoded,omitempty"`
}

// Processed is a marker.
type Processed struct {
	Consumer    string    `json:"consumer"`
	ProcessedAt time.Time `json:"processedAt"`
	EventID     string    `json:"eventId"`

	// Outcome is empty if it was applied. Otherwise it is "skipped", or "given up: " and the cause.
	Outcome string `json:"outcome,omitempty"`

	// These are empty if it has none, or was applied before they were kept.
	Key           string `json:"key,omitempty"`
	CorrelationID string `json:"correlationId,omitempty"`

	storedAs string // its event id, or its business key
	hour     int32  // in which its indexes have it
}

func (p Processed) episode() Episode {
	state, cause, hasCause := strings.Cut(cmp.Or(p.Outcome, "applied"), ": ")
	detail := "event " + p.EventID
	if p.Key != "" {
		detail += ", key " + p.Key
	}
	if p.CorrelationID != "" {
		detail += ", correlation id " + p.CorrelationID
	}
	if hasCause {
		detail += ": " + cause
	}
	return Episode{At: p.ProcessedAt, State: state, Where: p.Consumer, Detail: detail}
}

// Note is the latest time that a consumer ignored the message or failed at it, or that the timer fired.
type Note struct {
	Consumer string    `json:"consumer"`
	Outcome  string    `json:"outcome"`
	Detail   string    `json:"detail"` // the ignored type, the error, or the timer's name
	EventID  string    `json:"eventId"`
	At       time.Time `json:"at"`
}

// Lookup finds an event id, a business key, an ordering key, a correlation id, a timer's name or an Idempotency-Key.
// If nothing has exactly that, it tries again without the spaces and quotes that come with pasting.
func (o *Operator) Lookup(ctx context.Context, id string) (Lookup, error) {
	found, err := o.lookUp(ctx, id)
	trimmed := strings.TrimFunc(id, func(r rune) bool {
		return unicode.In(r, unicode.White_Space, unicode.Cf, unicode.Quotation_Mark) || r == ',' || r == '`'
	})
	if err == nil && trimmed != id && len(found.Story()) == 0 {
		found, err = o.lookUp(ctx, trimmed)
	}
	return found, o.svc.Explain(err)
}

func (o *Operator) lookUp(ctx context.Context, id string) (found Lookup, err error) {
	found = Lookup{ID: id, Processed: []Processed{}, Parked: []Letter{}, Traces: []Trace{}, NotSearched: slices.Clone(neverSearched)}
	if id == "" {
		return found, nil
	}
	if err := o.findTraces(ctx, &found, cheapTraces(id)); err != nil {
		return found, err
	}
	if err := o.findByName(ctx, &found); err != nil {
		return found, err
	}
	if len(found.Story()) > 0 {
		found.NotSearched = append(found.NotSearched, "the contents of HTTP answers and of messages on sql://")
		return found, nil
	}
	costly, err := o.costlyTraces(ctx, id)
	if err != nil {
		return found, err
	}
	if err := o.findTraces(ctx, &found, costly); err != nil || len(found.leads()) == 0 {
		return found, err
	}
	err = o.findByName(ctx, &found)
	return found, err
}

// findByName fills in all that is stored under the id, or under a name that it leads to.
func (o *Operator) findByName(ctx context.Context, found *Lookup) (err error) {
	names := []string{found.ID}
	if err := o.findEnded(ctx, found, names); err != nil {
		return err
	}
	if names = append(names, found.leads()...); len(names) > 1 {
		if err := o.findEnded(ctx, found, names); err != nil {
			return err
		}
	}
	if found.Parked, err = o.findLetters(ctx, names, maxFound); err != nil {
		return err
	}
	if found.Discarded, err = o.findDiscarded(ctx, names, maxFound); err != nil {
		return err
	}
	if found.Waiting, err = o.findKeys(ctx, names); err != nil {
		return err
	}
	found.Timers, err = o.findTimers(ctx, found.ID, maxFound)
	found.Decoded = o.decodeAll(ctx, found.Parked)
	return err
}

// leads returns the names under which the story goes on: the flow of a business key or of a request, and the event of a timer.
func (l Lookup) leads() (names []string) {
	for _, p := range l.Processed {
		if p.storedAs != p.EventID && strings.HasSuffix(p.storedAs, l.ID) && p.CorrelationID != "" {
			names = append(names, p.CorrelationID)
		}
	}
	for _, n := range l.Notes {
		if n.Outcome == fired {
			names = append(names, n.EventID)
		}
	}
	for _, t := range l.Traces {
		if t.CorrelationID != "" && t.CorrelationID != l.ID {
			names = append(names, t.CorrelationID)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// findEnded fills in the markers and the notes.
func (o *Operator) findEnded(ctx context.Context, found *Lookup, names []string) error {
	prefixes, err := o.keyPrefixes(ctx)
	if err != nil {
		return err
	}
	var stored, businessKeys []string
	for _, name := range names {
		stored = append(stored, idempotency.StoredID(name))
	}
	for _, prefix := range prefixes {
		businessKeys = append(businessKeys, idempotency.StoredID(prefix+names[0]))
	}
	markers, err := o.findMarkers(ctx, stored, businessKeys)
	if err != nil {
		return err
	}
	found.More = len(markers) > maxFound
	found.Processed = markers[:min(len(markers), maxFound)]
	slices.Reverse(found.Processed)

	found.Notes, err = postgres.Select(ctx, o.svc.DB, func(n *Note) []any { return []any{&n.Consumer, &n.Outcome, &n.Detail, &n.EventID, &n.At} }, `
		SELECT DISTINCT ON (consumer, outcome IN ('retried', 'waited')) consumer, outcome, detail, event_id, at FROM millrace_consumer_activity
		WHERE count = 0 AND names && $1 ORDER BY consumer, outcome IN ('retried', 'waited'), id DESC`, stored)
	return err
}

// decodeAll decodes as many letters as it can in a second, since a schema registry may be away.
func (o *Operator) decodeAll(ctx context.Context, letters []Letter) map[int64]*DecodedEvent {
	decoded := map[int64]*DecodedEvent{}
	decoding, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	for _, l := range letters {
		_, msg, err := o.getLetter(ctx, l.ID)
		if err != nil || decoding.Err() != nil { // It may have been replayed meanwhile.
			continue
		}
		if e := o.Decode(decoding, l, msg); e != nil {
			decoded[l.ID] = e
		}
	}
	return decoded
}

// keyPrefixes returns all that any handler has put before its business keys.
func (o *Operator) keyPrefixes(ctx context.Context) (prefixes []string, err error) {
	err = o.svc.DB.QueryRowContext(ctx, `
		SELECT ARRAY(SELECT DISTINCT h->>'keyPrefix' FROM millrace_consumer_versions, jsonb_array_elements(handlers) h WHERE h ? 'keyPrefix')`).
		Scan(pq.Array(&prefixes))
	return prefixes, err
}
