package handlers

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"reflect"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/event"
)

// Consumer is a handler with its name and topic.
//
// The name scopes its markers, and names its group or queue. Under a new name
// it would apply again everything that the broker still holds.
type Consumer struct {
	Name, Topic string

	kind      kind
	eventType reflect.Type
	types     []string
	key       func(Event) string // nil for the event id
	decode    func(body []byte) (Event, error)
	call      func(context.Context, []*delivery) ([]*message.Message, error)
}

type kind int

const (
	plain kind = iota
	batch
	external
)

// Plain handles one event in one transaction. Start with this kind.
func Plain[E Event](name, topic string, handle func(context.Context, *Tx, E) error, options ...Option[E]) Consumer {
	c := newConsumer(plain, name, topic, options)
	c.call = func(ctx context.Context, ds []*delivery) ([]*message.Message, error) {
		tx := newTx(ctx, ds[0].origin)
		err := handle(ctx, tx, ds[0].event.(E))
		return tx.emitted, cmp.Or(err, tx.emitErr)
	}
	return c
}

// Batch handles the events that are waiting, less the duplicates, in one
// transaction. If it fails or panics, each event is tried again alone.
//
// No two of the events share an ordering key, but nothing else is promised:
// events without a key, or with different ones, may concern the same row.
func Batch[E Event](name, topic string, handle func(context.Context, *BatchTx, []E) error, options ...Option[E]) Consumer {
	c := newConsumer(batch, name, topic, options)
	c.call = func(ctx context.Context, ds []*delivery) ([]*message.Message, error) {
		tx := &BatchTx{SQL: sqlOf(ctx), each: make([]emitter, len(ds))}
		events := make([]E, len(ds))
		for i, d := range ds {
			events[i], tx.each[i].origin = d.event.(E), d.origin
		}
		err := handle(ctx, tx, events)
		var emitted []*message.Message
		for _, e := range tx.each {
			emitted, err = append(emitted, e.emitted...), cmp.Or(err, e.emitErr)
		}
		return emitted, err
	}
	return c
}

// External is for an effect outside the database, such as an HTTP call. It runs
// at least once. Pass idempotencyKey on to the provider: it is the same on
// every call for one event, and only the provider can make the effect single.
func External[E Event](name, topic string, handle func(ctx context.Context, idempotencyKey string, e E) error, options ...Option[E]) Consumer {
	c := newConsumer(external, name, topic, options)
	c.call = func(ctx context.Context, ds []*delivery) ([]*message.Message, error) {
		sum := sha256.Sum256([]byte(ds[0].origin.seed))
		return nil, handle(ctx, fmt.Sprintf("%x", sum[:16]), ds[0].event.(E))
	}
	return c
}

// Option adjusts a consumer of E.
type Option[E Event] func(*Consumer)

// KeyedBy deduplicates on a business key in place of the event id, which also
// catches a producer that retries under new ids. These markers are never pruned.
func KeyedBy[E Event](key func(E) string) Option[E] {
	return func(c *Consumer) { c.key = func(e Event) string { return key(e.(E)) } }
}

// Types names the event types to decode into E, in place of E's own name. A
// field tagged `json:"type"` tells them apart.
func Types[E Event](types ...string) Option[E] {
	return func(c *Consumer) { c.types = types }
}

func newConsumer[E Event](k kind, name, topic string, options []Option[E]) Consumer {
	t := reflect.TypeFor[E]()
	c := Consumer{Name: name, Topic: topic, kind: k, eventType: t, types: []string{t.Name()}}
	c.decode = func(body []byte) (Event, error) {
		var e E
		if err := event.Decode(body, &e); err != nil {
			return nil, err
		}
		return e, e.Validate()
	}
	for _, option := range options {
		option(&c)
	}
	return c
}

func (c Consumer) check() error {
	if c.call == nil {
		return errors.New("make it with Plain, Batch or External")
	}
	if c.eventType.Kind() != reflect.Struct {
		return fmt.Errorf("its event must be a struct, not %s", c.eventType)
	}
	if err := event.CheckName(c.Topic); err != nil {
		return fmt.Errorf("its topic %w", err)
	}
	return event.CheckName(c.Name)
}
