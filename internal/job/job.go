// Package job is the owner's handlers and routes with their types erased, and the work that they are given.
// Package handlers makes the one, and packages consume and api the other.
package job

import (
	"context"
	"reflect"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/ticks/cron"
	"example.com/millrace/pubsub/event"
)

// Handler is the owner's code for one Go type of event.
type Handler struct {
	GoType reflect.Type
	Types  []string // the names on the wire
	Decode func(eventType string, body []byte) (emit.Event, error)

	OrderingKey func(emit.Event) string // nil to go by the broker's key
	BusinessKey func(emit.Event) string // nil to go by the event id
	KeyPrefix   string                  // keeps the business keys of a group's handlers apart

	// OrderingField is the name in JSON of the field that OrderingKey returns, if that is declared.
	OrderingField string

	// Err says why an option does not fit the event.
	Err error

	// Call, if set, runs before the transaction and outside it. What it returns becomes the job's Answer.
	Call func(context.Context, *Job) (any, error)

	// Apply runs in the transaction. It gets one job, unless Batch is set.
	Apply func(context.Context, []*Job) error
	Batch bool

	// OnlyIf, if set, is asked before Call. GiveUp, if set, has the Apply that runs once this handler has failed for good.
	OnlyIf func(context.Context, postgres.SQL, emit.Event) (bool, error)
	GiveUp *Handler
}

// Schedule is a cron line, or why it is none.
type Schedule struct {
	Line *cron.Line
	Err  error
}

// Job is one run of a handler for one event. Nothing else writes to it, so a handler that is abandoned sees no later run.
type Job struct {
	Event    emit.Event
	Message  *message.Message
	Envelope event.Envelope
	Key      string // the ordering key, or empty
	Attempt  int
	Answer   any
	Cause    error // why it is given up
	Emitter  emit.Emitter
	Repeated bool // A rebuild runs it again, so what it emits is dropped.
}

type key struct{}

// With returns a context that belongs to j. A batch's context belongs to nil.
func With(ctx context.Context, j *Job) context.Context { return context.WithValue(ctx, key{}, j) }

// Of returns the job that a context belongs to, or nil.
func Of(ctx context.Context) *Job {
	j, _ := ctx.Value(key{}).(*Job)
	return j
}
