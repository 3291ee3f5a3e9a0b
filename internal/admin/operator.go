// Package admin is for whoever operates the service: status, lookups and dead
// letters, for the terminal and as a console, and the metrics.
package admin

import (
	"bytes"
	"context"
	"database/sql"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/health"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/pubsub"
)

//go:embed migrations
var migrations embed.FS

// Schema creates the table of recent outcomes.
var Schema = postgres.Schema{Name: "admin", Files: migrations}

// Operator answers an operator's questions. It reads the database and the
// brokers, so it speaks for all replicas and works when none is running.
type Operator struct {
	Runtime   *consume.Runtime
	Modules   []handlers.Module
	Consumers []handlers.Consumer
	Brokers   []*pubsub.Broker
	Group     func(handlers.Consumer) string

	// DB is a pool of the operator's own, so that questions and handlers do not
	// hold each other up.
	DB *sql.DB

	// DatabaseName is what errors call the database. Optional.
	DatabaseName string

	// Health holds this replica's problems. Optional.
	Health *health.Board
}

// patience is how long an operator waits for a server, before being told that it does not answer.
const patience = 4 * time.Second

// promptly gives up on ask after [patience], even if a frozen server keeps it from returning.
func promptly[T any](ctx context.Context, ask func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return contain.Call(ctx, func() (T, error) { return ask(ctx) })
}

// explain names the database in an error that means it is away, and says what to try.
func (o *Operator) explain(err error) error {
	name := strings.TrimSpace("the database " + o.DatabaseName)
	switch {
	case errors.Is(err, context.DeadlineExceeded), postgres.HasCode(err, "57014"): // query_canceled
		return fmt.Errorf("%s did not answer in time; check that PostgreSQL is running, and not overloaded", name)
	case postgres.IsRefused(err), errors.Is(err, postgres.ErrReadOnly):
		return fmt.Errorf("%s cannot be used: %w", name, postgres.Explain(err))
	case postgres.IsTransient(err):
		return fmt.Errorf("%s is away or busy; check the address, and that PostgreSQL is running (%w)", name, err)
	}
	return err
}

// Ping returns within a few seconds, and names the database if it does not answer.
func (o *Operator) Ping(ctx context.Context) error {
	_, err := promptly(ctx, func(ctx context.Context) (struct{}, error) { return struct{}{}, o.DB.PingContext(ctx) })
	return o.explain(err)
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
	d, err := o.Runtime.Decode(ctx, c, msg)
	var data bytes.Buffer
	if err != nil || json.Compact(&data, d.Data) != nil || d.Flat && bytes.Equal(d.Data, msg.Payload) {
		return nil
	}
	return &DecodedEvent{d.ID, d.Type, data.Bytes()}
}

func (o *Operator) consumer(name string) (c handlers.Consumer, registered bool) {
	i := slices.IndexFunc(o.Consumers, func(c handlers.Consumer) bool { return c.Name == name || c.PresentName == name })
	if i < 0 {
		return c, false
	}
	return o.Consumers[i], true
}

func noConsumer(name string) error {
	return fmt.Errorf("there is no consumer %q; status lists them", name)
}
