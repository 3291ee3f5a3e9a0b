package handlers

import (
	"context"
	"fmt"
	"reflect"

	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/jsonfield"
)

// Consumer is one or more handlers, with a name and a topic. Make it with [Plain], [Batch],
// [External], [Call], [Group] or [Cron], and adjust it with [Consumer.With].
type Consumer struct {
	// Name scopes the consumer's markers, and names its group or queue.
	// To change it, use the option RenamedFrom.
	Name string

	// Topic is empty for a schedule.
	Topic string

	Options Options

	// These are what the constructor was given, in the form that the service runs.
	Handlers []job.Handler
	Schedule *job.Schedule

	// The service fills these in. It runs a consumer that was renamed under its first name, and shows the present one.
	PresentName string
	Emits       []Emission // its module's
}

// Plain handles one event in one transaction. Start with this kind.
func Plain[E Event](name, topic string, handle func(context.Context, *Tx, E) error, options ...Option[E]) Consumer {
	apply := func(ctx context.Context, one []*job.Job) error {
		return handle(ctx, newTx(ctx, &one[0].Emitter), one[0].Event.(E))
	}
	return newConsumer(name, topic, job.Handler{Apply: apply}, options)
}

// Batch handles the events that are waiting, less the duplicates, in one
// transaction. If it fails or panics, each event is tried again alone.
//
// Without the option SharedTx, no two of the events share an ordering key. Those without a key
// come in the broker's order. They may concern the same row, and so may events with different keys.
func Batch[E Event](
	name, topic string, handle func(context.Context, *BatchTx, []E) error, options ...Option[E],
) Consumer {
	apply := func(ctx context.Context, jobs []*job.Job) error {
		events := make([]E, len(jobs))
		for i, j := range jobs {
			events[i] = j.Event.(E)
		}
		return handle(ctx, newBatchTx(ctx, jobs), events)
	}
	return newConsumer(name, topic, job.Handler{Apply: apply, Batch: true}, options)
}

// External is for an effect outside the database, such as an HTTP call. It runs
// at least once. Pass idempotencyKey on to the provider: it is the same on
// every call for one event, and only the provider can make the effect single.
func External[E Event](
	name, topic string, handle func(ctx context.Context, idempotencyKey string, e E) error, options ...Option[E],
) Consumer {
	call := func(ctx context.Context, idempotencyKey string, e E) (struct{}, error) {
		return struct{}{}, handle(ctx, idempotencyKey, e)
	}
	recordNothing := func(context.Context, *Tx, E, struct{}) error { return nil }
	return Call(name, topic, call, recordNothing, options...)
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
	var h job.Handler
	h.Call = func(ctx context.Context, j *job.Job) (any, error) {
		return call(ctx, emit.ProviderKey(j.Emitter.Seed), j.Event.(E))
	}
	h.Apply = func(ctx context.Context, one []*job.Job) error {
		answer, _ := one[0].Answer.(Answer) // A nil interface is no Answer, and stays nil.
		return record(ctx, newTx(ctx, &one[0].Emitter), one[0].Event.(E), answer)
	}
	return newConsumer(name, topic, h, options)
}

// Option adjusts how a handler reads events of type E.
type Option[E Event] func(*job.Handler)

// KeyedBy deduplicates on a business key in place of the event id, which also
// catches a producer that retries under new ids. These markers are kept for good, or for Options.KeyRetention.
func KeyedBy[E Event](key func(E) string) Option[E] {
	return func(h *job.Handler) {
		h.BusinessKey = func(e emit.Event) string { return key(e.(E)) }
	}
}

// OrderedBy takes the ordering key from the event, for a producer that sends no key, or the same one
// for all. Events of one key are then handled one at a time, as the broker delivers them. That is
// their order within a queue or a partition. Between Kafka's partitions there is none to keep.
func OrderedBy[E Event](key func(E) string) Option[E] {
	return func(h *job.Handler) {
		h.OrderingKey = func(e emit.Event) string { return key(e.(E)) }
		h.OrderingField = ""
	}
}

// OrderedByField is [OrderedBy] for a key that is one string of the event as it stands, by that field's name in JSON.
// A build that lacks the handler can find such a key too. So in a rollout or a rollback only that key waits, and not the consumer.
func OrderedByField[E Event](name string) Option[E] {
	return func(h *job.Handler) {
		index := indexOfString(h.GoType, name)
		if index == nil || jsonfield.Named(h.GoType, name).GoType != reflect.TypeFor[string]() {
			h.Err = fmt.Errorf("OrderedByField names %q, but %s has no field of the type string with that name in JSON", name, h.GoType)
			return
		}
		h.OrderingField = name
		h.OrderingKey = func(e emit.Event) string {
			field, err := reflect.ValueOf(e).FieldByIndexErr(index)
			if err != nil { // It is in an embedded pointer, which is nil.
				return ""
			}
			return field.String()
		}
	}
}

// Types lists the names on the wire to decode into E, in place of E's own, such as a former and a
// present name. [MetaOf] says which one arrived. For events that mean different things, use a [Group].
func Types[E Event](types ...string) Option[E] {
	return func(h *job.Handler) { h.Types = types }
}

func newConsumer[E Event](name, topic string, h job.Handler, options []Option[E]) Consumer {
	h.GoType = reflect.TypeFor[E]()
	h.Types = []string{emit.WireName(h.GoType)}
	for _, option := range options {
		option(&h)
	}
	h.Decode = decoder[E](len(h.Types) > 1)
	return Consumer{Name: name, Topic: topic, Handlers: []job.Handler{h}}
}
