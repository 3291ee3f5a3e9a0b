package sqlbroker

import (
	"database/sql"

	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/lib/pq"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// schema replaces watermill-sql's default, whose reads wait for the oldest open
// transaction, so that one slow handler stalls every topic, and which orders by
// transaction id. It reads a whole page as one row, because the subscriber
// delivers one row at a time.
type schema struct {
	page []*message.Message // of the row last read
}

func (*schema) InsertQuery(p wsql.InsertQueryParams) (wsql.Query, error) {
	headers, bodies := make(pq.StringArray, len(p.Msgs)), make(pq.ByteaArray, len(p.Msgs))
	for i, msg := range p.Msgs {
		headers[i], bodies[i] = event.PackHeaders(msg), append([]byte{}, msg.Payload...)
	}
	return wsql.Query{Args: []any{p.Topic, len(p.Msgs), headers, bodies}, Query: `
		WITH topic AS (
			INSERT INTO broker_topics AS t VALUES ($1, $2) ON CONFLICT (topic) DO UPDATE SET head = t.head + $2 RETURNING head)
		INSERT INTO broker_messages (topic, position, headers, body)
		SELECT $1, head - $2 + n, headers, body FROM topic, unnest($3::text[], $4::bytea[]) WITH ORDINALITY AS m (headers, body, n)`}, nil
}

// SelectQuery locks the group's row only if there is something to read: a lock is a write.
func (*schema) SelectQuery(p wsql.SelectQueryParams) (wsql.Query, error) {
	return wsql.Query{Args: []any{p.Topic, p.ConsumerGroup, backend.WindowMessages, backend.WindowBytes}, Query: `
		WITH turn AS (
			SELECT position FROM broker_offsets
			WHERE topic = $1 AND consumer_group = $2 AND position < (SELECT head FROM broker_topics WHERE topic = $1)
			FOR UPDATE SKIP LOCKED),
		start AS (
			SELECT position FROM broker_messages WHERE topic = $1 AND position > (SELECT position FROM turn) ORDER BY position LIMIT 1),
		page AS (
			SELECT position, headers, body, sum(length(body)) OVER (ORDER BY position) - length(body) AS bytes_before
			FROM broker_messages WHERE topic = $1 AND position >= (TABLE start) AND position < (TABLE start) + $3)
		SELECT max(position), array_agg(headers ORDER BY position), array_agg(body ORDER BY position)
		FROM page WHERE bytes_before < $4 HAVING count(*) > 0`}, nil
}

func (s *schema) UnmarshalMessage(p wsql.UnmarshalMessageParams) (wsql.Row, error) {
	row := wsql.Row{Msg: message.NewMessage("page", nil)}
	var headers pq.StringArray
	var bodies pq.ByteaArray
	if err := p.Row.Scan(&row.Offset, &headers, &bodies); err != nil {
		return row, err
	}
	s.page = make([]*message.Message, len(bodies))
	for i, body := range bodies {
		s.page[i] = event.Unpack(headers[i], body)
	}
	return row, nil
}

func (*schema) SubscribeIsolationLevel() sql.IsolationLevel { return sql.LevelReadCommitted }

func (*schema) SchemaInitializingQueries(wsql.SchemaInitializingQueriesParams) ([]wsql.Query, error) {
	return nil, nil // see Schema
}

// offsets keeps only what the default does not: the default's other queries are unused or empty.
type offsets struct {
	wsql.DefaultPostgreSQLOffsetsAdapter
}

func (offsets) AckMessageQuery(p wsql.AckMessageQueryParams) (wsql.Query, error) {
	return wsql.Query{
		Query: `UPDATE broker_offsets SET position = $3 WHERE topic = $1 AND consumer_group = $2`,
		Args:  []any{p.Topic, p.ConsumerGroup, p.LastRow.Offset},
	}, nil
}

func (offsets) BeforeSubscribingQueries(wsql.BeforeSubscribingQueriesParams) ([]wsql.Query, error) {
	return nil, nil // see Declare
}
