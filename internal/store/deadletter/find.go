package deadletter

import (
	"context"
	"database/sql"
	"net/url"
	"strings"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
)

// Filter selects dead letters. An empty field matches all.
type Filter struct {
	Consumer  string
	MessageID string
	After     int64 // the last id of the page before
	Limit     int   // required for List

	Cause string // a part of the reason, or the whole of a [Group]'s cause, in any letter case
	UpTo  int64  // the highest id
}

const matching = `
	FROM millrace_dead_letters
	WHERE $1 IN ('', consumer) AND $2 IN ('', message_id) AND id > $3 AND ($4 = 0::bigint OR id <= $4)
	  AND ($5 = '' OR lower(trim(cause)) = lower($5) OR strpos(lower(reason), lower($5)) > 0)`

func (f Filter) arguments() []any {
	return []any{text(f.Consumer), text(f.MessageID), f.After, f.UpTo, text(strings.TrimSpace(f.Cause))}
}

// List returns the matching letters, oldest first.
func List(ctx context.Context, db *sql.DB, f Filter) ([]Letter, error) {
	return postgres.Select(ctx, db, (*Letter).columns,
		`SELECT `+columns+matching+` ORDER BY id LIMIT $6`, append(f.arguments(), f.Limit)...)
}

// Count returns how many letters match, and the highest id among them.
func Count(ctx context.Context, db *sql.DB, f Filter) (letters, last int64, err error) {
	err = db.QueryRowContext(ctx, `SELECT count(*), coalesce(max(id), 0)`+matching, f.arguments()...).Scan(&letters, &last)
	return letters, last, err
}

// Group is the letters of one consumer that have one cause.
type Group struct {
	Consumer string    `json:"consumer"`
	Cause    string    `json:"cause"` // with … in place of ids and dates
	Letters  int64     `json:"letters"`
	Since    time.Time `json:"since"`
}

// Groups returns the largest groups among the matching letters, up to the filter's limit.
func Groups(ctx context.Context, db *sql.DB, f Filter) ([]Group, error) {
	return postgres.Select(ctx, db, func(g *Group) []any { return []any{&g.Consumer, &g.Cause, &g.Letters, &g.Since} },
		`SELECT consumer, coalesce(cause, reason), count(*), min(parked_at)`+matching+`
		GROUP BY 1, 2 ORDER BY 3 DESC, 4 LIMIT $6`, append(f.arguments(), f.Limit)...)
}

// Find returns the letters that have one of the names as an id or a key, or the first as a JSON string in a body of up to 2 kB.
func Find(ctx context.Context, db *sql.DB, names []string, limit int) ([]Letter, error) {
	return postgres.Select(ctx, db, (*Letter).columns, `
		SELECT `+columns+` FROM millrace_dead_letters
		WHERE message_id = ANY($1) OR names && $1 OR strpos(headers || '&', $2) > 0
		   OR CASE WHEN octet_length(body) <= 2000 THEN position($3 IN body) > 0 END
		ORDER BY id LIMIT $4`, spellings(names), "_key="+url.QueryEscape(names[0])+"&", []byte(`"`+names[0]+`"`), limit)
}

// spellings adds each name as it stands in packed headers, which is where a letter whose wait was cancelled has its correlation id from.
func spellings(names []string) pq.StringArray {
	all := texts(names)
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

// FindDiscarded returns the discarded letters that had one of the names as an id or a key.
func FindDiscarded(ctx context.Context, db *sql.DB, names []string, limit int) ([]Discarded, error) {
	return postgres.Select(ctx, db, func(d *Discarded) []any {
		return []any{&d.ID, &d.Consumer, &d.MessageID, &d.Reason, &d.DiscardedAt}
	}, `
		SELECT letter, consumer, message_id, reason, discarded_at FROM millrace_discarded_letters
		WHERE message_id = ANY($1) OR names && $1 ORDER BY discarded_at DESC LIMIT $2`, spellings(names), limit)
}
