package handlers

import (
	"cmp"
	"context"
	"reflect"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/engine"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// Consumer is a handler with its Name and Topic. Its method With takes [Options].
//
// The name scopes its markers, and names its group or queue. Under a new name
// it would apply again everything that the broker still holds.
type Consumer = engine.Consumer

// Options adjust one consumer: such as its Timeout, MaxAttempts, SharedTx and Middleware.
// A zero value means the service's default.
type Options = engine.Options

// Retry is an option: pauses that double from First up to Longest, and the MaxAge at which a failing message is parked.
type Retry = engine.Retry

// Binding is an option for RabbitMQ: the Keys or Headers to bind with on someone else's exchange, or their Queue.
type Binding = backend.Binding

// Plain handles one event in one transaction. Start with this kind.
func Plain[E Event](name, topic string, handle func(context.Context, *Tx, E) error, options ...Option[E]) Consumer {
	h := engine.Handler{Kind: engine.Plain}
	h.Apply = func(ctx context.Context, one []engine.Delivery) ([]*message.Message, error) {
		tx := newTx(ctx, one[0].Emitter())
		return tx.emitter.Result(handle(ctx, tx, one[0].Event.(E)))
	}
	return newConsumer(name, topic, h, options)
}

// Batch handles the events that are waiting, less the duplicates, in one
// transaction. If it fails or panics, each event is tried again alone.
//
// Without the option SharedTx, no two of the events share an ordering key. Nothing else
// is promised: events without a key, or with different ones, may concern the same row.
func Batch[E Event](
	name, topic string, handle func(context.Context, *BatchTx, []E) error, options ...Option[E],
) Consumer {
	h := engine.Handler{Kind: engine.Batch}
	h.Apply = func(ctx context.Context, deliveries []engine.Delivery) (all []*message.Message, err error) {
		events := make([]E, len(deliveries))
		for i := range deliveries {
			events[i] = deliveries[i].Event.(E)
		}
		tx := newBatchTx(ctx, deliveries)
		err = handle(ctx, tx, events)
		for i := range tx.emitters {
			emitted, emitErr := tx.emitters[i].Result(nil)
			all = append(all, emitted...)
			err = cmp.Or(err, emitErr)
		}
		return all, err
	}
	return newConsumer(name, topic, h, options)
}

// External is for an effect outside the database, such as an HTTP call. It runs
// at least once. Pass idempotencyKey on to the provider: it is the same on
// every call for one event, and only the provider can make the effect single.
func External[E Event](
	name, topic string, handle func(ctx context.Context, idempotencyKey string, e E) error, options ...Option[E],
) Consumer {
	h := engine.Handler{Kind: engine.External}
	h.Apply = func(ctx context.Context, one []engine.Delivery) ([]*message.Message, error) {
		return nil, handle(ctx, one[0].ProviderKey(), one[0].Event.(E))
	}
	return newConsumer(name, topic, h, options)
}

// Call is [External] with a result. call runs outside any transaction, at least once and
// always under the same key. record then gets its answer in the transaction that writes the
// marker. If record fails, the next try calls the provider again.
func Call[E Event, Answer any](
	name, topic string,
	call func(ctx context.Context, idempotencyKey string, e E) (Answer, error),
	record func(context.Context, *Tx, E, Answer) error,
	options ...Option[E],
) Consumer {
	h := engine.Handler{Kind: engine.Call}
	h.Ask = func(ctx context.Context, d *engine.Delivery) (any, error) {
		return call(ctx, d.ProviderKey(), d.Event.(E))
	}
	h.Apply = func(ctx context.Context, one []engine.Delivery) ([]*message.Message, error) {
		answer, _ := one[0].Answer.(Answer) // A nil interface is no Answer, and stays nil.
		tx := newTx(ctx, one[0].Emitter())
		return tx.emitter.Result(record(ctx, tx, one[0].Event.(E), answer))
	}
	return newConsumer(name, topic, h, options)
}

// Option adjusts how a handler reads events of type E.
type Option[E Event] func(*Consumer)

// KeyedBy deduplicates on a business key in place of the event id, which also
// catches a producer that retries under new ids. These markers are never pruned.
func KeyedBy[E Event](key func(E) string) Option[E] {
	return func(c *Consumer) {
		engine.OnlyHandler(c).BusinessKey = func(e Event) string { return key(e.(E)) }
	}
}

// OrderedBy takes the ordering key from the event, for a producer that sends no key, or the same one
// for all. Events of one key are then handled one at a time, as the broker delivers them. That is
// their order within a queue or a partition. Between Kafka's partitions there is none to keep.
func OrderedBy[E Event](key func(E) string) Option[E] {
	return func(c *Consumer) {
		engine.OnlyHandler(c).OrderingKey = func(e Event) string { return key(e.(E)) }
	}
}

// Types lists the names on the wire to decode into E, in place of E's own. They may be
// a former and a present name, or several events. [MetaOf] tells them apart.
func Types[E Event](types ...string) Option[E] {
	return func(c *Consumer) { engine.OnlyHandler(c).Types = types }
}

func newConsumer[E Event](name, topic string, h engine.Handler, options []Option[E]) Consumer {
	h.GoType = reflect.TypeFor[E]()
	h.Types = []string{engine.WireName(h.GoType)}
	h.Decode = func(body []byte) (Event, error) { return decode[E](body) }
	c := engine.NewConsumer(name, topic, h)
	for _, option := range options {
		option(&c)
	}
	return c
}

func decode[E Event](body []byte) (e E, err error) {
	if err := event.Decode(body, &e); err != nil {
		return e, err
	}
	return e, e.Validate()
}
