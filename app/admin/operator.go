// Package admin is for whoever operates the service: status, lookups and dead
// letters, for the terminal and as a console, and the metrics.
package admin

import (
	"bytes"
	"cmp"
	"context"
	"database/sql"
	"embed"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/engine"
	"example.com/millrace/internal/health"
	"example.com/millrace/internal/timers"
	"example.com/millrace/internal/waiting"
	"example.com/millrace/postgres"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/deadletter"
	"github.com/ThreeDotsLabs/watermill/message"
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

	// Waiting holds the keys that are the id, or under which a message with it waits. Timers holds one with that name.
	Waiting []waiting.Key  `json:"waiting"`
	Timers  []timers.Timer `json:"timers"`

	// Decoded holds the parked messages that are not flat events, by their letter's id.
	Decoded map[int64]*DecodedEvent `json:"decoded,omitempty"`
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
	if err == nil {
		found.Waiting, err = waiting.Find(ctx, o.db(), id)
	}
	if err == nil {
		found.Timers, err = timers.Find(ctx, o.db(), idempotency.StoredID(id))
	}
	found.Decoded = map[int64]*DecodedEvent{}
	for _, l := range found.Parked {
		if _, msg, err := deadletter.Get(ctx, o.db(), l.ID); err == nil { // It may have been replayed meanwhile.
			if e := o.Decode(ctx, l, msg); e != nil {
				found.Decoded[l.ID] = e
			}
		}
	}
	return found, err
}

// DecodedEvent is a parked message as its topic's format reads it.
type DecodedEvent struct {
	ID   string          `json:"id"`
	Type string          `json:"type"`
	Data json.RawMessage `json:"data"`
}

// Decode returns nil for a message that cannot be read, or whose body is the event as it is.
func (o *Operator) Decode(ctx context.Context, l deadletter.Letter, msg *message.Message) *DecodedEvent {
	c, _ := o.consumer(l.Consumer)
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	d, err := o.Runtime.Formats[c.Topic].Decode(ctx, msg, engine.HandledBy(c))
	var data bytes.Buffer
	if err != nil || json.Compact(&data, d.Data) != nil || d.Flat && bytes.Equal(d.Data, msg.Payload) {
		return nil
	}
	return &DecodedEvent{d.ID, d.Type, data.Bytes()}
}

func (o *Operator) consumer(name string) (c handlers.Consumer, registered bool) {
	i := slices.IndexFunc(o.Consumers, func(c handlers.Consumer) bool { return c.Name == name })
	if i < 0 {
		return c, false
	}
	return o.Consumers[i], true
}

// Replay runs a dead letter through the consumer that parked it, in this process.
func (o *Operator) Replay(ctx context.Context, id int64, force bool) (handlers.Outcome, error) {
	letter, msg, err := deadletter.Get(ctx, o.db(), id)
	if err != nil {
		return "", err
	}
	c, registered := o.consumer(letter.Consumer)
	if !registered {
		return handlers.Parked, fmt.Errorf("the consumer %s is not registered; run this with the service's settings", letter.Consumer)
	}
	msg.SetContext(ctx)
	return engine.ReplayLetter(o.Runtime.Pipeline(c), msg, []byte(letter.Digest), force)
}
