package admin

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/lib/pq"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/internal/store/timers"
	"example.com/millrace/internal/store/waiting"
)

// maxFound is the most that a lookup lists of each kind.
const maxFound = 100

// NothingFound says what an empty [Lookup] can mean.
const NothingFound = "Nothing is known of it. It may not have been sent, or may still be on the broker. " +
	"It may have been applied so long ago that its marker was pruned, or have been ignored some time ago."

// OnlyTheLatest explains [Lookup.More].
const OnlyTheLatest = "Only the latest 100 applied events are shown."

// Lookup is what is known of one id.
type Lookup struct {
	ID        string                 `json:"id"`
	Processed []Processed            `json:"processed"`
	Parked    []deadletter.Letter    `json:"parked"`
	Discarded []deadletter.Discarded `json:"discarded"`
	Waiting   []waiting.Key          `json:"waiting"`
	Timers    []timers.Timer         `json:"timers"`
	Notes     []Note                 `json:"notes"`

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

	// These are empty if it has none, or was applied before they were kept.
	Key           string `json:"key,omitempty"`
	CorrelationID string `json:"correlationId,omitempty"`
}

func (p Processed) detail() string {
	detail := "event " + p.EventID
	if p.Key != "" {
		detail += ", key " + p.Key
	}
	if p.CorrelationID != "" {
		detail += ", correlation id " + p.CorrelationID
	}
	return detail
}

// Note is the latest time that a consumer ignored the message, or failed at it.
type Note struct {
	Consumer string    `json:"consumer"`
	Outcome  string    `json:"outcome"`
	Detail   string    `json:"detail"` // the ignored type, or the error
	At       time.Time `json:"at"`
}

// Lookup finds an event id, a business key, an ordering key, a correlation id or a timer's name.
// If nothing has exactly that, it tries again without the spaces and quotes that come with pasting.
func (o *Operator) Lookup(ctx context.Context, id string) (Lookup, error) {
	found, err := o.lookUp(ctx, id)
	trimmed := strings.TrimFunc(id, func(r rune) bool {
		return unicode.In(r, unicode.White_Space, unicode.Cf, unicode.Quotation_Mark) || r == ',' || r == '`'
	})
	if err == nil && trimmed != id && len(found.Story()) == 0 {
		found, err = o.lookUp(ctx, trimmed)
	}
	return found, o.explain(err)
}

func (o *Operator) lookUp(ctx context.Context, id string) (found Lookup, err error) {
	found = Lookup{ID: id, Processed: []Processed{}, Parked: []deadletter.Letter{}}
	if id == "" {
		return found, nil
	}
	if found.Processed, err = o.findMarkers(ctx, id); err != nil {
		return found, err
	}
	if found.More = len(found.Processed) > maxFound; found.More {
		found.Processed = found.Processed[1:]
	}
	if found.Parked, err = deadletter.Find(ctx, o.DB, id, maxFound); err != nil {
		return found, err
	}
	if found.Discarded, err = deadletter.FindDiscarded(ctx, o.DB, id, maxFound); err != nil {
		return found, err
	}
	if found.Waiting, err = waiting.Find(ctx, o.DB, id); err != nil {
		return found, err
	}
	if found.Timers, err = timers.Find(ctx, o.DB, id, maxFound); err != nil {
		return found, err
	}
	found.Notes, err = o.findNotes(ctx, id)
	found.Decoded = o.decodeAll(ctx, found.Parked)
	return found, err
}

func (o *Operator) findMarkers(ctx context.Context, id string) ([]Processed, error) {
	prefixes, err := o.Runtime.Ledger.KeyPrefixes(ctx)
	if err != nil {
		return nil, err
	}
	ids := pq.StringArray{idempotency.StoredID(id)}
	for _, prefix := range prefixes {
		ids = append(ids, idempotency.StoredID(prefix+id))
	}
	const latest = ` ORDER BY processed_at DESC LIMIT $3`
	found, err := postgres.Select(ctx, o.DB, func(p *Processed) []any {
		return []any{&p.Consumer, &p.ProcessedAt, &p.EventID, &p.Key, &p.CorrelationID}
	}, `
		SELECT consumer, processed_at, coalesce(alias, message_id), coalesce(key, ''), coalesce(correlation, '') FROM (
			(SELECT * FROM processed_messages WHERE message_id = ANY($1))
			UNION (SELECT * FROM processed_messages WHERE alias = $2 LIMIT $3)
			UNION (SELECT * FROM processed_messages WHERE key = $2`+latest+`)
			UNION (SELECT * FROM processed_messages WHERE correlation = $2 AND correlation <> coalesce(alias, message_id)`+latest+`)
		) markers`+latest, ids, ids[0], maxFound+1)
	slices.Reverse(found)
	return found, err
}

func (o *Operator) findNotes(ctx context.Context, id string) ([]Note, error) {
	return postgres.Select(ctx, o.DB, func(n *Note) []any { return []any{&n.Consumer, &n.Outcome, &n.Detail, &n.At} }, `
		SELECT DISTINCT ON (consumer, outcome = 'ignored') consumer, outcome, detail, at FROM recent_notes
		WHERE names ? $1 ORDER BY consumer, outcome = 'ignored', id DESC`, idempotency.StoredID(id))
}

// decodeAll decodes as many letters as it can in a second, since a schema registry may be away.
func (o *Operator) decodeAll(ctx context.Context, letters []deadletter.Letter) map[int64]*DecodedEvent {
	decoded := map[int64]*DecodedEvent{}
	decoding, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	for _, l := range letters {
		_, msg, err := deadletter.Get(ctx, o.DB, l.ID)
		if err != nil || decoding.Err() != nil { // It may have been replayed meanwhile.
			continue
		}
		if e := o.Decode(decoding, l, msg); e != nil {
			decoded[l.ID] = e
		}
	}
	return decoded
}

// Episode is one line of a lookup's story.
type Episode struct {
	At     time.Time
	State  string // applied, parked, discarded, waiting, scheduled, ignored or retried
	Where  string // a consumer, or a timer's topic
	Detail string
	Letter int64 // set if it is parked
}

// Story returns all that was found, in the order of time.
func (l Lookup) Story() (story []Episode) {
	for _, p := range l.Processed {
		story = append(story, Episode{At: p.ProcessedAt, State: "applied", Where: p.Consumer, Detail: p.detail()})
	}
	for _, p := range l.Parked {
		detail := fmt.Sprintf("dead letter %d: %s", p.ID, p.Reason)
		story = append(story, Episode{p.ParkedAt, "parked", p.Consumer, detail, p.ID})
	}
	for _, d := range l.Discarded {
		detail := fmt.Sprintf("it was dead letter %d: %s", d.ID, d.Reason)
		story = append(story, Episode{d.DiscardedAt, "discarded", d.Consumer, detail, 0})
	}
	for _, k := range l.Waiting {
		detail := fmt.Sprintf("under the key %s, %s: %s", k.Key, k.State(), k.Cause)
		story = append(story, Episode{k.Since, "waiting", k.Consumer, detail, 0})
	}
	for _, t := range l.Timers {
		story = append(story, Episode{t.DueAt, "scheduled", t.Topic, "the timer " + t.Name, 0})
	}
	for _, n := range l.Notes {
		if n.Outcome == string(consume.Ignored) {
			story = append(story, Episode{n.At, "ignored", n.Consumer, "it does not handle the type " + n.Detail, 0})
		} else if !l.hasEnded(n.Consumer) {
			story = append(story, Episode{n.At, "retried", n.Consumer, "its latest try failed: " + n.Detail, 0})
		}
	}
	slices.SortStableFunc(story, func(a, b Episode) int { return a.At.Compare(b.At) })
	return story
}

// hasEnded reports whether the consumer has a row for it, which says more than a failed try does.
func (l Lookup) hasEnded(consumer string) bool {
	return slices.ContainsFunc(l.Processed, func(p Processed) bool { return p.Consumer == consumer }) ||
		slices.ContainsFunc(l.Parked, func(p deadletter.Letter) bool { return p.Consumer == consumer }) ||
		slices.ContainsFunc(l.Discarded, func(d deadletter.Discarded) bool { return d.Consumer == consumer }) ||
		slices.ContainsFunc(l.Waiting, func(k waiting.Key) bool { return k.Consumer == consumer })
}
