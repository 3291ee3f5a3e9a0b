package sqlbroker

import (
	"context"
	"database/sql"
	"errors"
	"time"

	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// executor runs watermill-sql's statements as the core runs its own, which is safe on any pool.
type executor struct{ db *postgres.DB }

func (e executor) ExecContext(ctx context.Context, query string, args ...any) (wsql.Result, error) {
	return e.db.ExecContext(ctx, query, args...)
}

// QueryContext is only asked for a page, which is at most one row.
func (e executor) QueryContext(ctx context.Context, query string, args ...any) (wsql.Rows, error) {
	return &oneRow{Row: e.db.QueryRowContext(ctx, query, args...)}, nil
}

// oneRow scans as sql.ErrNoRows if there is none, which the subscriber takes for the end.
type oneRow struct {
	postgres.Row
	read bool
}

func (r *oneRow) Next() (more bool) {
	more, r.read = !r.read, true
	return more
}

func (*oneRow) Close() error { return nil }

// schema replaces watermill-sql's default, whose reads wait for the oldest open
// transaction, so that one slow handler stalls every topic, and which orders by
// transaction id. It reads a whole page as one row, because the subscriber
// delivers one row at a time.
type schema struct {
	feed

	window          int                // the most messages in a page
	page            []*message.Message // what has been read and not yet passed on
	last            int64              // the position of the last message that was read
	lastPublishedAt time.Time
}

func (*schema) InsertQuery(p wsql.InsertQueryParams) (wsql.Query, error) {
	headers, bodies := make([]string, len(p.Msgs)), make([][]byte, len(p.Msgs))
	for i, msg := range p.Msgs {
		headers[i], bodies[i] = event.PackHeaders(msg), append([]byte{}, msg.Payload...)
	}
	return wsql.Query{Args: []any{p.Topic, len(p.Msgs), headers, bodies}, Query: `
		WITH topic AS (
			INSERT INTO millrace_broker_topics AS t VALUES ($1, $2) ON CONFLICT (topic) DO UPDATE SET head = t.head + $2 RETURNING head)
		INSERT INTO millrace_broker_messages (topic, position, headers, body)
		SELECT $1, head - $2 + n, headers, body
			FROM topic, unnest($3::text[], $4::bytea[]) WITH ORDINALITY AS m (headers, body, n)`}, nil
}

// pageAfter ends a query whose table "turn" has the position to read on from, or no row.
const pageAfter = `,
	start AS (
		SELECT position FROM millrace_broker_messages WHERE topic = $1 AND position > (SELECT position FROM turn)
			ORDER BY position LIMIT 1),
	page AS (
		SELECT position, headers, body, published_at,
		       sum(length(body) + octet_length(headers)) OVER (ORDER BY position)
		       	- length(body) - octet_length(headers) AS bytes_before
		FROM millrace_broker_messages WHERE topic = $1 AND position >= (TABLE start) AND position < (TABLE start) + $2)
	SELECT max(position), array_agg(headers ORDER BY position),
	       string_agg(body, '' ORDER BY position), array_agg(length(body) ORDER BY position), (array_agg(published_at ORDER BY position DESC))[1]
	FROM page WHERE bytes_before < $3 HAVING count(*) > 0`

// SelectQuery reads the next page. It runs once the turn is taken, and so sees the offset that the last holder committed.
func (s *schema) SelectQuery(wsql.SelectQueryParams) (wsql.Query, error) {
	return wsql.Query{
		Query: `WITH turn AS (SELECT position FROM millrace_broker_offsets WHERE topic = $1 AND consumer_group = $4)` + pageAfter,
		Args:  []any{s.topic, s.window, backend.WindowBytes, s.group},
	}, nil
}

// readOn adds up to limit messages to the page. It adds none if the topic has been deleted and made again.
func (s *schema) readOn(ctx context.Context, db *postgres.DB, limit int) error {
	row := db.QueryRowContext(ctx,
		`WITH turn AS (SELECT position FROM millrace_broker_messages WHERE topic = $1 AND position = $4 AND published_at = $5)`+pageAfter,
		s.topic, limit, backend.WindowBytes, s.last, s.lastPublishedAt)
	if _, err := s.UnmarshalMessage(wsql.UnmarshalMessageParams{Row: row}); !errors.Is(err, sql.ErrNoRows) {
		return err
	}
	return nil
}

func (s *schema) UnmarshalMessage(p wsql.UnmarshalMessageParams) (wsql.Row, error) {
	page, err := scanPage(p.Row, &s.last, &s.lastPublishedAt)
	if err != nil {
		return wsql.Row{}, err
	}
	s.page = page
	return wsql.Row{Offset: s.last, Msg: message.NewMessage("page", nil)}, nil
}

// scanPage reads the row of [pageAfter]. The bodies come in one piece, since an array of them would be escaped byte by byte.
func scanPage(row wsql.Scanner, last *int64, lastPublishedAt *time.Time) ([]*message.Message, error) {
	var headers pq.StringArray
	var bodies []byte
	var sizes pq.Int64Array
	if err := row.Scan(last, &headers, &bodies, &sizes, lastPublishedAt); err != nil {
		return nil, err
	}
	page := make([]*message.Message, len(sizes))
	for i, size := range sizes {
		page[i] = event.Unpack(headers[i], append([]byte{}, bodies[:size]...)) // A slow message must not keep its whole page in memory.
		bodies = bodies[size:]
	}
	return page, nil
}

func (*schema) SubscribeIsolationLevel() sql.IsolationLevel { return sql.LevelReadCommitted }

func (*schema) SchemaInitializingQueries(wsql.SchemaInitializingQueriesParams) ([]wsql.Query, error) {
	return nil, nil // see Schema
}

// offsets keeps only what the default does not: the default's other queries are unused or empty.
type offsets struct {
	wsql.DefaultPostgreSQLOffsetsAdapter
	read *schema
}

// AckMessageQuery moves the offset only if the page is still in the log. Its topic may have been deleted and made again.
func (o offsets) AckMessageQuery(p wsql.AckMessageQueryParams) (wsql.Query, error) {
	return wsql.Query{Args: []any{p.Topic, p.ConsumerGroup, o.read.last, o.read.lastPublishedAt}, Query: `
		UPDATE millrace_broker_offsets SET position = greatest(position, $3)
		WHERE topic = $1 AND consumer_group = $2
		  AND EXISTS (SELECT FROM millrace_broker_messages WHERE topic = $1 AND position = $3 AND published_at = $4)`}, nil
}

func (offsets) BeforeSubscribingQueries(wsql.BeforeSubscribingQueriesParams) ([]wsql.Query, error) {
	return nil, nil // see Declare
}
