package engine

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"maps"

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
	seed          string
	span          trace.SpanContext
	correlationID string

	minted  int
	emitted []*message.Message
	err     error
}

// Emitter returns a new emitter for this message.
func (d *Delivery) Emitter() Emitter {
	return Emitter{seed: d.seed, span: d.span, correlationID: middleware.MessageCorrelationID(d.msg)}
}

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

// Emit adds an event. An error is also kept for [Emitter.Result], in case the handler ignores it.
func (em *Emitter) Emit(topic, orderingKey string, e Event, headers map[string]string) error {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %s", len(em.emitted), em.seed))
	msg := message.NewMessage(fmt.Sprintf("evt_%x", sum[:16]), nil)
	if em.correlationID != "" && len(em.correlationID) <= event.MaxKey {
		middleware.SetCorrelationID(em.correlationID, msg)
	}
	if em.span.IsValid() {
		ctx := trace.ContextWithSpanContext(context.Background(), em.span)
		propagation.TraceContext{}.Inject(ctx, propagation.MapCarrier(msg.Metadata))
	}
	maps.Copy(msg.Metadata, headers)
	msg.Metadata[event.Topic] = topic
	msg.Metadata[event.Key] = orderingKey

	var err error
	msg.Payload, err = encode(msg.UUID, e)
	err = cmp.Or(err, event.CheckLimits(msg), event.CheckName(topic), event.CheckHeaders(headers))
	if err != nil {
		em.err = Permanent(fmt.Errorf("emit %T: %w", e, err))
		return em.err
	}
	em.emitted = append(em.emitted, msg)
	return nil
}

// Result returns what was emitted, and the handler's error or else an emit's.
func (em *Emitter) Result(handlerErr error) ([]*message.Message, error) {
	return em.emitted, cmp.Or(handlerErr, em.err)
}
