package operator

import (
	"context"
	"fmt"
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

// traceQuery selects the traces in one place.
type traceQuery struct {
	place, query string
	args         []any
}

const (
	flowOfAnswer = `(headers->'X-Correlation-Id'->>0)`
	answers      = `
		SELECT 'answered', 'the API', created_at, 'with ' || status::text || coalesce(', correlation id ' || ` + flowOfAnswer + `, ''),
		       coalesce(` + flowOfAnswer + `, '')
		FROM millrace_idempotency_keys WHERE `
)

// asHeader returns an id as it stands among packed headers, as the value of any.
func asHeader(id string) string { return "=" + url.QueryEscape(id) + "&" }

// asString returns an id as it stands in a JSON body.
func asString(id string) []byte { return []byte(`"` + id + `"`) }

func cheapTraces(id string) []traceQuery {
	return []traceQuery{
		{"HTTP keys", answers + `key = $1`, []any{idempotency.StoredID(id)}},
		{"the outbox", `
			SELECT 'unsent', topic, created_at, concat('it is in the outbox', ': ' || last_error), '' FROM millrace_outbox
			WHERE strpos(headers || '&', $1) > 0 OR position($2 IN payload) > 0`, []any{asHeader(id), asString(id)}},
		{"the log of actions", `
			SELECT 'cancelled', 'the log of actions', at, subject, '' FROM millrace_operator_actions
			WHERE part_of IS NULL AND action = 'cancel' AND subject = 'the timer ' || $1 AND result NOT LIKE 'failed%'`,
			[]any{idempotency.StoredID(id)}},
	}
}

// costlyTraces read whole tables that grow with the traffic. A key that has a caller is stored after that and a line break.
func (o *Operator) costlyTraces(ctx context.Context, id string) ([]traceQuery, error) {
	queries := []traceQuery{
		{"HTTP answers", answers + `split_part(key, E'\n', 2) = $1 OR ` + flowOfAnswer + ` = $1 OR position($2 IN body) > 0`,
			[]any{idempotency.StoredID(id), asString(id)}},
	}
	hasLog, err := o.svc.HasTable(ctx, "millrace_broker_messages")
	if hasLog {
		queries = append(queries, traceQuery{"messages on sql://", `
			SELECT 'sent', topic, published_at, 'it is on sql://, at position ' || position, '' FROM millrace_broker_messages
			WHERE strpos(headers || '&', $1) > 0 OR position($2 IN body) > 0`, []any{asHeader(id), asString(id)}})
	}
	return queries, err
}

// tracePatience is how long each query may take. After that, its place counts as not searched.
const tracePatience = time.Second

func (o *Operator) findTraces(ctx context.Context, found *Lookup, queries []traceQuery) error {
	for _, q := range queries {
		limited, cancel := context.WithTimeout(ctx, tracePatience)
		traces, err := postgres.Select(limited, o.svc.DB, func(t *Trace) []any { return []any{&t.State, &t.Where, &t.At, &t.Detail, &t.CorrelationID} },
			fmt.Sprint(q.query, " LIMIT ", maxFound), q.args...)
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
