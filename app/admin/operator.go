// Package admin is for whoever operates the service: status, lookups and dead
// letters, for the terminal and as a console, and the metrics.
package admin

import (
	"cmp"
	"context"
	"database/sql"
	"embed"
	"fmt"
	"slices"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/health"
	"example.com/millrace/postgres"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/deadletter"
)

//go:embed migrations
var migrations embed.FS

// Schema creates the table of recent outcomes.
var Schema = postgres.Schema{Name: "admin", Files: migrations}

// Operator answers an operator's questions. It reads the database and the
// brokers, so it speaks for all replicas and works when none is running.
type Operator struct {
	Runtime   *handlers.Runtime
	Consumers []handlers.Consumer
	Brokers   []*pubsub.Broker
	Group     func(handlers.Consumer) string

	// DB is a pool of the operator's own, so that questions and handlers do not
	// hold each other up. Default: the runtime's.
	DB *sql.DB

	// Health holds this replica's problems. Optional.
	Health *health.Board
}

func (o *Operator) db() *sql.DB { return cmp.Or(o.DB, o.Runtime.DB) }

// Lookup is what is known of one id.
type Lookup struct {
	ID        string              `json:"id"`
	Processed []Processed         `json:"processed"`
	Parked    []deadletter.Letter `json:"parked"`
}

// Processed is a marker.
type Processed struct {
	Consumer    string    `json:"consumer"`
	ProcessedAt time.Time `json:"processedAt"`
}

// Lookup finds an event id, or a business key for a consumer that has one.
func (o *Operator) Lookup(ctx context.Context, id string) (found Lookup, err error) {
	found.ID = id
	found.Processed, err = postgres.Select(ctx, o.db(), func(p *Processed) []any { return []any{&p.Consumer, &p.ProcessedAt} },
		`SELECT consumer, processed_at FROM processed_messages WHERE message_id = $1 ORDER BY processed_at`, idempotency.StoredID(id))
	found.Parked = []deadletter.Letter{}
	if err == nil && id != "" {
		found.Parked, err = deadletter.List(ctx, o.db(), deadletter.Filter{MessageID: id, Limit: 100})
	}
	return found, err
}

// Replay runs a dead letter through the consumer that parked it, in this process.
func (o *Operator) Replay(ctx context.Context, id int64, force bool) (handlers.Outcome, error) {
	letter, msg, err := deadletter.Get(ctx, o.db(), id)
	if err != nil {
		return "", err
	}
	i := slices.IndexFunc(o.Consumers, func(c handlers.Consumer) bool { return c.Name == letter.Consumer })
	if i < 0 {
		return handlers.Parked, fmt.Errorf("the consumer %s is not registered; run this with the service's settings", letter.Consumer)
	}
	msg.SetContext(ctx)
	return o.Runtime.Pipeline(o.Consumers[i]).Replay(msg, force)
}
