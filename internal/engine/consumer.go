package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// Consumer is one or more handlers, with a name and a topic.
//
// The name scopes its markers, and names its group or queue. Under a new name
// it would apply again everything that the broker still holds.
type Consumer struct {
	Name, Topic string

	handlers   []Handler
	options    Options
	cron       *cronLine // set in place of a topic
	neighbours []string  // the types that the service's other consumers of this topic take
}

// Options adjust one consumer. A zero value means the default.
type Options struct {
	// Timeout limits one call of the handler. Default: HANDLER_TIMEOUT.
	Timeout time.Duration

	// MaxAttempts is how often a failing handler runs before its message is parked.
	// Default: MAX_ATTEMPTS, or no limit if Retry has a MaxAge.
	MaxAttempts int

	// Retry is how long a failing message waits between its attempts, and for how long in all.
	Retry Retry

	// HoldKey makes the later messages of a parked one's key wait until it is replayed or discarded. Default: they go on.
	HoldKey bool

	// MaxWaiting is how many messages may wait in the database. Past it, or past 1 GiB of them,
	// they wait on the broker, where they can hold up other keys. Default: 1,000,000.
	MaxWaiting int

	// Concurrency is how many handlers run at once. Default: a third of DATABASE_POOL.
	// Whatever it says, the consumer's transactions take at most two thirds of the pool.
	Concurrency int

	// SharedTx lets the messages that are already waiting share one transaction, which is several times faster.
	// Plain handlers run in it one after another, so they share now(), SET LOCAL and their locks. A batch handler
	// may then get several events of one ordering key, in order. Default: a transaction for each message or batch.
	SharedTx bool

	// Middleware wraps each try, outermost first. It runs after the event has been
	// decoded, and outside the transaction, so it sees duplicates too.
	Middleware []message.HandlerMiddleware

	// ParkUnhandled parks an event whose type no handler takes. Default: it is counted and acked.
	ParkUnhandled bool

	// Binding says how the consumer is fed on RabbitMQ, from someone else's exchange or queue.
	// Other brokers ignore it. Default: a queue of its own, which gets all of the topic.
	Binding *backend.Binding
}

// With returns the consumer with the options that o sets. Middleware is added to what it has.
func (c Consumer) With(o Options) Consumer {
	c.options = Options{
		Timeout:     cmp.Or(o.Timeout, c.options.Timeout),
		MaxAttempts: cmp.Or(o.MaxAttempts, c.options.MaxAttempts),
		Concurrency: cmp.Or(o.Concurrency, c.options.Concurrency),
		Middleware:  slices.Concat(c.options.Middleware, o.Middleware),

		Retry:         cmp.Or(o.Retry, c.options.Retry),
		HoldKey:       o.HoldKey || c.options.HoldKey,
		SharedTx:      o.SharedTx || c.options.SharedTx,
		MaxWaiting:    cmp.Or(o.MaxWaiting, c.options.MaxWaiting),
		ParkUnhandled: o.ParkUnhandled || c.options.ParkUnhandled,
		Binding:       cmp.Or(o.Binding, c.options.Binding),
	}
	return c
}

// Kind is how a handler relates to its transaction.
type Kind int

// Package handlers has a constructor of the same name for each kind.
const (
	Plain Kind = iota
	Batch
	External
	Call
)

// Handler is an owner's function, with its event type erased.
type Handler struct {
	Kind   Kind
	GoType reflect.Type
	Types  []string // the names on the wire
	Decode func(body []byte) (Event, error)

	OrderingKey func(Event) string // nil to go by the broker's key
	BusinessKey func(Event) string // nil to go by the event id
	KeyPrefix   string             // keeps the business keys of a group's handlers apart

	// Ask calls the provider, for the kind Call. Its answer goes in [Delivery.Answer].
	Ask func(context.Context, *Delivery) (any, error)

	// Apply does the work, and returns what it emitted. Only the kind Batch gets more than one delivery.
	Apply func(context.Context, []Delivery) ([]*message.Message, error)
}

// NewConsumer returns a consumer of the handlers' event types.
func NewConsumer(name, topic string, handlers ...Handler) Consumer {
	return Consumer{Name: name, Topic: topic, handlers: handlers}
}

// OnlyHandler returns the handler of a consumer that is not a group, for an option to change.
func OnlyHandler(c *Consumer) *Handler { return &c.handlers[0] }

// BindingOf returns the consumer's [Options.Binding].
func BindingOf(c Consumer) *backend.Binding { return c.options.Binding }

// MarkerIDs returns the ids under which c's handlers would mark an event with this business key.
func MarkerIDs(c Consumer, businessKey string) (ids []string) {
	for _, h := range c.handlers {
		ids = append(ids, h.KeyPrefix+businessKey)
	}
	return ids
}

func (c Consumer) orderedByEvent() bool {
	return slices.ContainsFunc(c.handlers, func(h Handler) bool { return h.OrderingKey != nil })
}

func (c Consumer) check() error {
	if len(c.handlers) == 0 {
		return errors.New("make it with Plain, Batch or External, with Call, or with Group and at least one On")
	}
	for i, h := range c.handlers {
		if h.Apply == nil {
			return errors.New("make each member of a group with On or OnCall")
		}
		if h.GoType.Kind() != reflect.Struct {
			return fmt.Errorf("its event must be a struct, not %s", h.GoType)
		}
		for _, name := range h.Types {
			if c.handlerOf(name) != &c.handlers[i] {
				return fmt.Errorf("two of its handlers take the type %q", name)
			}
		}
	}
	if o := c.options; o.Timeout < 0 || o.Timeout > 24*time.Hour || o.MaxAttempts < 0 || o.Concurrency < 0 {
		return errors.New("its Timeout, MaxAttempts and Concurrency must not be negative, nor its Timeout over 24 hours")
	}
	if o := c.options; min(o.Retry.First, o.Retry.Longest, o.Retry.MaxAge) < 0 || o.MaxWaiting < 0 {
		return errors.New("its Retry and MaxWaiting must not be negative")
	}
	canShare := func(h Handler) bool { return h.Kind == Plain || h.Kind == Batch }
	if c.options.SharedTx && !slices.ContainsFunc(c.handlers, canShare) {
		return errors.New("SharedTx is for plain and batch handlers, and it has none")
	}
	if c.cron != nil {
		return cmp.Or(c.cron.err, event.CheckName(c.Name))
	}
	if err := event.CheckTopic(c.Topic); err != nil {
		return fmt.Errorf("its topic %w", err)
	}
	return event.CheckName(c.Name)
}
