// Package emit collects the events and timers that a handler or a route sends, and makes their ids.
//
// Ids are derived from a seed, so that work which is repeated produces the same ones.
// Others have stored those ids: the way they are derived must never change.
package emit

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base32"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/internal/failure"
	"example.com/millrace/pubsub/event"
)

// Emitter serves one event or request. Set its fields before the first use.
type Emitter struct {
	Service       string
	Formats       map[string]event.Format // of the topics that do not have the default one
	Declared      []Declaration           // all that may be emitted, unless it is empty
	Seed          string                  // the same whenever this work is repeated
	Span          trace.SpanContext
	CorrelationID string
	ClockAhead    time.Duration // is how far the test kit has moved the clock

	minted  int
	emitted []*message.Message
	err     error
}

// Declaration is a type that may be emitted to a topic.
type Declaration = struct {
	Topic, Type string
	GoType      reflect.Type
	OrderingKey func(Event) string // nil if any key will do
}

// Declare converts the owner's form of declarations.
func Declare[D ~Declaration](all []D) (declared []Declaration) {
	for _, d := range all {
		declared = append(declared, Declaration(d))
	}
	return declared
}

// errUndeclared is no fault of the message, so it is not permanent.
var errUndeclared = errors.New("the module's Emits does not declare it")

// Now returns the time, without a monotonic reading.
func (em *Emitter) Now() time.Time { return time.Now().Add(em.ClockAhead).Round(0) }

// ProviderKey returns the key under which a provider is called for the work with this seed.
func ProviderKey(seed string) string {
	sum := sha256.Sum256([]byte(seed))
	return fmt.Sprintf("%x", sum[:16])
}

var idAlphabet = base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567").WithPadding(base32.NoPadding)

// NewID returns the next of this work's ids.
func (em *Emitter) NewID(prefix string) string {
	sum := em.hash("id ", em.minted)
	em.minted++
	return prefix + idAlphabet.EncodeToString(sum[:16])
}

// hash is that of the nth of something that this work makes.
func (em *Emitter) hash(kind string, n int) [sha256.Size]byte {
	text := strconv.AppendInt(append(make([]byte, 0, 128), kind...), int64(n), 10)
	return sha256.Sum256(append(append(text, ' '), em.Seed...))
}

// Options adjust one event.
type Options struct {
	Headers    map[string]string
	RoutingKey string
}

// Emit adds an event. An error is also kept for [Emitter.Result], in case the handler ignores it.
func (em *Emitter) Emit(topic, orderingKey string, e Event, o Options) error {
	return em.emit(topic, orderingKey, e, o, em.Now())
}

func (em *Emitter) emit(topic, orderingKey string, e Event, o Options, date time.Time) error {
	sum := em.hash("", len(em.emitted))
	msg := &message.Message{UUID: "evt_" + hex.EncodeToString(sum[:16]), Metadata: message.Metadata{}} // Nobody acks it.
	if em.CorrelationID != "" {
		msg.Metadata[event.CorrelationID] = em.CorrelationID
	}
	if em.Span.IsValid() {
		ctx := trace.ContextWithSpanContext(context.Background(), em.Span)
		propagation.TraceContext{}.Inject(ctx, propagation.MapCarrier(msg.Metadata))
	}
	maps.Copy(msg.Metadata, o.Headers)
	msg.Metadata[event.Topic] = topic
	msg.Metadata[event.Key] = orderingKey
	if o.RoutingKey != "" {
		msg.Metadata[event.RoutingKey] = o.RoutingKey
	}

	err := cmp.Or(event.CheckHeaders(o.Headers), em.write(topic, e, date, msg))
	switch {
	case errors.Is(err, event.ErrUnprepared):
		em.err = failure.Outage(Unprepared{err, topic, em.Formats[topic]})
	case errors.Is(err, errUndeclared):
		em.err = failure.Ordinary(err)
	case err != nil:
		em.err = failure.Permanent(fmt.Errorf("emit %T: %w", e, err))
	default:
		em.emitted = append(em.emitted, msg)
		return nil
	}
	return em.err
}

// write puts e into msg, in its topic's format.
func (em *Emitter) write(topic string, e Event, date time.Time, msg *message.Message) error {
	format, named := em.Formats[topic]
	data, t, err := marshal(e, !named || format.Name == event.Flat.Name)
	if err != nil {
		return err
	}
	if err := em.checkDeclared(topic, msg.Metadata[event.Key], e, t); err != nil {
		return err
	}
	// A name that suits only some brokers must be meant, which giving its topic a format shows.
	if err := event.CheckName(topic); err != nil && !named {
		return fmt.Errorf("%w, or name the topic's format", err)
	}
	err = format.Encode(event.Outgoing{
		Envelope: event.Envelope{ID: msg.UUID, Type: WireName(t), OccurredAt: date},
		Data:     data,
		GoType:   t,
		Service:  em.Service,
		Topic:    topic,
	}, msg)
	return cmp.Or(err, event.CheckLimits(msg))
}

// checkDeclared goes by the struct and not by its name alone, since the contract describes the struct.
func (em *Emitter) checkDeclared(topic, orderingKey string, e Event, t reflect.Type) error {
	i := slices.IndexFunc(em.Declared, func(d Declaration) bool {
		return d.Topic == topic && (d.GoType == t || d.GoType == reflect.PointerTo(t))
	})
	switch {
	case len(em.Declared) == 0:
		return nil
	case i < 0:
		return fmt.Errorf("emit %s to %.120q: %w; mend the topic, or add handlers.Emits[%s](%.120[2]q)", WireName(t), topic, errUndeclared, t.Name())
	}
	if d := em.Declared[i]; d.OrderingKey != nil && d.OrderingKey(as(d.GoType, e)) != orderingKey {
		return fmt.Errorf("emit %s to %.120q under this ordering key: %w; use the key that EmitsBy names", WireName(t), topic, errUndeclared)
	}
	return nil
}

// Fail returns err, and makes it the handler's result even if the handler ignores it.
func (em *Emitter) Fail(err error) error {
	em.err = cmp.Or(em.err, err)
	return err
}

// Result returns what was emitted, and the handler's error or else an emit's.
func (em *Emitter) Result(handlerErr error) ([]*message.Message, error) {
	if em.err != nil && errors.As(em.err, new(Unprepared)) { // The handler may have put this in other words.
		return nil, em.err
	}
	return em.emitted, cmp.Or(handlerErr, em.err)
}

// Unprepared is an emit's error when the topic's format has yet to fetch something, such as a schema.
type Unprepared struct {
	error
	Topic  string
	format event.Format
}

// Prepare does that fetching. Call it outside any transaction, and then run the handler again.
func (u Unprepared) Prepare(ctx context.Context) error {
	if err := u.format.Prepare(ctx, u.Topic); err != nil {
		return failure.OfFormat(fmt.Errorf("emit to %s: %w", u.Topic, err))
	}
	return nil
}
