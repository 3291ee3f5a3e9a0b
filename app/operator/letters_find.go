package operator

import (
	"context"
	"database/sql"
	"errors"
	"net/url"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/pubsub/event"
)

// ErrNoLetter is the error for an id that is not parked.
var ErrNoLetter = errors.New("no such dead letter; it may have been replayed or discarded")

// Letter describes a parked message.
type Letter struct {
	ID        int64     `json:"id"`
	Consumer  string    `json:"consumer"`
	MessageID string    `json:"messageId"`
	Reason    string    `json:"reason"`
	Attempts  int       `json:"attempts"`
	Times     int       `json:"times"`
	ParkedAt  time.Time `json:"parkedAt"`

	digest []byte
	key    string // is empty if it has no ordering key
}

const letterColumns = `id, consumer, message_id, reason, attempts, times, parked_at, digest, coalesce(key, '')`

func (l *Letter) columns() []any {
	return []any{&l.ID, &l.Consumer, &l.MessageID, &l.Reason, &l.Attempts, &l.Times, &l.ParkedAt, &l.digest, &l.key}
}

// getLetter returns a letter, and its message as it arrived.
func (o *Operator) getLetter(ctx context.Context, id int64) (Letter, *message.Message, error) {
	var (
		l       Letter
		headers string
		body    []byte
	)
	err := o.svc.DB.QueryRowContext(ctx, `SELECT `+letterColumns+`, headers, body FROM millrace_dead_letters WHERE id = $1`, id).
		Scan(append(l.columns(), &headers, &body)...)
	if errors.Is(err, sql.ErrNoRows) {
		err = ErrNoLetter
	}
	return l, event.Unpack(headers, body), err
}

// Filter selects dead letters. An empty field matches all.
type Filter struct {
	Consumer string // in any letter case
	After    int64  // the last id of the page before
	Limit    int    // the most to list; default: all

	Cause string // a part of the reason, or the whole of a [Cause], in any letter case
	UpTo  int64  // the highest id
}

const matching = `
	FROM millrace_dead_letters
	WHERE $1 IN ('', consumer) AND id > $2 AND ($3 = 0::bigint OR id <= $3)
	  AND ($4 = '' OR lower(trim(cause)) = lower($4) OR strpos(lower(reason), lower($4)) > 0)`

func (o *Operator) arguments(f Filter) []any {
	return []any{deadletter.Text(o.svc.Meant(f.Consumer)), f.After, f.UpTo, deadletter.Text(strings.TrimSpace(f.Cause))}
}

// DeadLetters returns the matching letters, oldest first.
func (o *Operator) DeadLetters(ctx context.Context, f Filter) ([]Letter, error) {
	found, err := postgres.Select(ctx, o.svc.DB, (*Letter).columns,
		`SELECT `+letterColumns+matching+` ORDER BY id LIMIT nullif($5::bigint, 0)`, append(o.arguments(f), f.Limit)...)
	return found, o.svc.Explain(err)
}

// CountDeadLetters returns how many letters match, and the highest id among them.
func (o *Operator) CountDeadLetters(ctx context.Context, f Filter) (letters, last int64, err error) {
	err = o.svc.DB.QueryRowContext(ctx, `SELECT count(*), coalesce(max(id), 0)`+matching, o.arguments(f)...).Scan(&letters, &last)
	return letters, last, o.svc.Explain(err)
}

// Cause is the letters of one consumer that have one cause.
type Cause struct {
	Consumer string    `json:"consumer"`
	Cause    string    `json:"cause"` // with … in place of ids and dates
	Letters  int64     `json:"letters"`
	Since    time.Time `json:"since"`
}

// Causes returns the largest groups among the matching letters, up to the filter's limit.
func (o *Operator) Causes(ctx context.Context, f Filter) ([]Cause, error) {
	found, err := postgres.Select(ctx, o.svc.DB, func(g *Cause) []any { return []any{&g.Consumer, &g.Cause, &g.Letters, &g.Since} },
		`SELECT consumer, coalesce(cause, reason), count(*), min(parked_at)`+matching+`
		GROUP BY 1, 2 ORDER BY 3 DESC, 4 LIMIT nullif($5::bigint, 0)`, append(o.arguments(f), f.Limit)...)
	return found, o.svc.Explain(err)
}

// findLetters returns the letters that have one of the names as an id or a key, or the first as a JSON string in a body of up to 2 kB.
func (o *Operator) findLetters(ctx context.Context, names []string, limit int) ([]Letter, error) {
	return postgres.Select(ctx, o.svc.DB, (*Letter).columns, `
		SELECT `+letterColumns+` FROM millrace_dead_letters
		WHERE message_id = ANY($1) OR names && $1 OR strpos(headers || '&', $2) > 0
		   OR CASE WHEN octet_length(body) <= 2000 THEN position($3 IN body) > 0 END
		ORDER BY id LIMIT $4`, spellings(names), "_key="+url.QueryEscape(names[0])+"&", []byte(`"`+names[0]+`"`), limit)
}

// spellings adds each name as it stands in packed headers, which is where a letter whose wait was cancelled has its correlation id from.
func spellings(names []string) pq.StringArray {
	all := deadletter.Texts(names)
	for _, name := range names {
		all = append(all, url.QueryEscape(name))
	}
	return all
}

// Discarded is what is remembered of a discarded letter.
type Discarded struct {
	ID          int64     `json:"id"`
	Consumer    string    `json:"consumer"`
	MessageID   string    `json:"messageId"`
	Reason      string    `json:"reason"`
	DiscardedAt time.Time `json:"discardedAt"`
}

// findDiscarded returns the discarded letters that had one of the names as an id or a key.
func (o *Operator) findDiscarded(ctx context.Context, names []string, limit int) ([]Discarded, error) {
	return postgres.Select(ctx, o.svc.DB, func(d *Discarded) []any {
		return []any{&d.ID, &d.Consumer, &d.MessageID, &d.Reason, &d.DiscardedAt}
	}, `
		SELECT letter, consumer, message_id, reason, discarded_at FROM millrace_discarded_letters
		WHERE message_id = ANY($1) OR names && $1 ORDER BY discarded_at DESC LIMIT $2`, spellings(names), limit)
}
