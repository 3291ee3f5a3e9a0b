package admin

import (
	"context"
	"net/url"
	"time"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
)

// Trace is what a lookup finds outside the consumers: a request, an event on its way, or a timer that an operator cancelled.
type Trace struct {
	State         string    `json:"state"` // answered, unsent, sent or cancelled
	Where         string    `json:"where"`
	At            time.Time `json:"at"`
	Detail        string    `json:"detail"`
	CorrelationID string    `json:"correlationId,omitempty"`
}

// traceQuery selects traces, from a table "wanted" that has the id as it is, as a header's value, and as a string in a JSON body.
type traceQuery struct{ place, query string }

const (
	answers = `
		SELECT 'answered', 'the API', created_at, concat('with ', status, ', correlation id ' || flow), coalesce(flow, '')
		FROM idempotency_keys, wanted, LATERAL (SELECT headers->'X-Correlation-Id'->>0 AS flow) answer WHERE `
	answerHolds = `(right(key, length(plain) + 1) = E'\n' || plain OR flow = plain OR position(quoted IN body) > 0)`
)

var cheapTraces = []traceQuery{
	{"HTTP keys", answers + `key = plain`},
	{"the outbox", `
		SELECT 'unsent', topic, created_at, concat('it is in the outbox', ': ' || last_error), '' FROM outbox, wanted
		WHERE strpos(headers || '&', header) > 0 OR position(quoted IN payload) > 0`},
	{"the log of actions", `
		SELECT 'cancelled', 'the log of actions', at, subject, '' FROM operator_actions, wanted
		WHERE part_of IS NULL AND action = 'cancel' AND subject = 'the timer ' || plain AND result NOT LIKE 'failed%'`},
}

// costlyTraces read whole tables that grow with the traffic.
var costlyTraces = []traceQuery{
	{"HTTP answers", answers + answerHolds},
	{"messages on sql://", `
		SELECT 'sent', topic, published_at, 'it is on sql://, at position ' || position, '' FROM broker_messages, wanted
		WHERE strpos(headers || '&', header) > 0 OR position(quoted IN body) > 0`},
}

// tracePatience is how long each query may take. After that, its place counts as not searched.
const tracePatience = time.Second

func (o *Operator) findTraces(ctx context.Context, found *Lookup, queries []traceQuery) error {
	const wanted = `WITH wanted AS NOT MATERIALIZED (SELECT $1::text AS plain, $2::text AS header, $3::bytea AS quoted)`
	for _, q := range queries {
		limited, cancel := context.WithTimeout(ctx, tracePatience)
		traces, err := postgres.Select(limited, o.DB, func(t *Trace) []any { return []any{&t.State, &t.Where, &t.At, &t.Detail, &t.CorrelationID} },
			wanted+q.query+` LIMIT $4`, idempotency.StoredID(found.ID), "="+url.QueryEscape(found.ID)+"&", []byte(`"`+found.ID+`"`), maxFound)
		timedOut := limited.Err() != nil && ctx.Err() == nil
		cancel()
		switch {
		case err == nil:
			found.Traces = append(found.Traces, traces...)
		case timedOut:
			found.NotSearched = append(found.NotSearched, q.place+", which took too long")
		default:
			return err
		}
	}
	return nil
}
