package engine

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base32"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"example.com/millrace/pubsub/event"
)

// Emitter collects what a handler emits for one event or request. Its ids are
// derived from a seed, so that work which is repeated produces the same ones.
// Others have stored those ids: the way they are derived must never change.
type Emitter struct {
	rt            *Runtime // nil in a Tx that a test has made itself
	seed          string
	span          trace.SpanContext
	correlationID string

	minted  int
	emitted []*message.Message
	err     error
}

// Emitter returns a new emitter for this message.
func (d *Delivery) Emitter() Emitter {
	return Emitter{rt: d.rt, seed: d.seed, span: d.span, correlationID: d.correlationID()}
}

// MintAtRandom gives a decoded message's handler random ids, as it would have without this
// package. It is for showing what duplicates do to a service that has no protection.
func MintAtRandom(msg *message.Message) { deliveryOf(msg).seed = rand.Text() }

// ProviderKey returns the key under which a provider is called for this message.
func (d *Delivery) ProviderKey() string {
	sum := sha256.Sum256([]byte(d.seed))
	return fmt.Sprintf("%x", sum[:16])
}

var idAlphabet = base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567").WithPadding(base32.NoPadding)

// NewID returns the next of this work's ids.
func (em *Emitter) NewID(prefix string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "id %d %s", em.minted, em.seed))
	em.minted++
	return prefix + idAlphabet.EncodeToString(sum[:16])
}

// EmitOptions adjust one emitted event.
type EmitOptions struct {
	// Headers are sent with the event. They may replace the correlation_id that it would inherit.
	Headers map[string]string

	// RoutingKey is for an exchange of someone else's on RabbitMQ. Other brokers ignore it. Default: the ordering key.
	RoutingKey string
}

// Emit adds an event. An error is also kept for [Emitter.Result], in case the handler ignores it.
func (em *Emitter) Emit(topic, orderingKey string, e Event, o EmitOptions) error {
	return em.emit(topic, orderingKey, e, o, time.Now())
}

func (em *Emitter) emit(topic, orderingKey string, e Event, o EmitOptions, date time.Time) error {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %s", len(em.emitted), em.seed))
	msg := message.NewMessage(fmt.Sprintf("evt_%x", sum[:16]), nil)
	if em.correlationID != "" && len(em.correlationID) <= event.MaxKey {
		middleware.SetCorrelationID(em.correlationID, msg)
	}
	if em.span.IsValid() {
		ctx := trace.ContextWithSpanContext(context.Background(), em.span)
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
		em.err = Outage(unprepared{err, topic})
	case err != nil:
		em.err = Permanent(fmt.Errorf("emit %T: %w", e, err))
	default:
		em.emitted = append(em.emitted, msg)
		return nil
	}
	return em.err
}

// write puts e into msg, in its topic's format.
func (em *Emitter) write(topic string, e Event, date time.Time, msg *message.Message) error {
	rt := cmp.Or(em.rt, &noRuntime)
	format, named := rt.Formats[topic]
	data, t, err := marshal(e, !named || format.Name == event.Flat.Name)
	if err != nil {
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
		Service:  rt.Service,
		Topic:    topic,
	}, msg)
	return cmp.Or(err, event.CheckLimits(msg))
}

var noRuntime Runtime

// Result returns what was emitted, and the handler's error or else an emit's.
func (em *Emitter) Result(handlerErr error) ([]*message.Message, error) {
	if em.err != nil && errors.As(em.err, new(unprepared)) { // The handler may have put this in other words.
		return nil, em.err
	}
	return em.emitted, cmp.Or(handlerErr, em.err)
}
