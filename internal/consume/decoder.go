package consume

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/store/ledger"
	"example.com/millrace/pubsub/event"
)

// decoder knows one consumer's format, and which handler takes which type.
type decoder struct {
	format         event.Format
	handlers       []job.Handler
	inherited      []ledger.Handler // what the ledger has made of each, if there is one
	neighbours     []string         // the types that the service's consumers of this topic take
	orderedByEvent bool
	seedPrefix     string
}

func (rt *Runtime) decoderOf(c handlers.Consumer) *decoder {
	dec := &decoder{format: rt.Formats[c.Topic], handlers: c.Handlers, seedPrefix: rt.Service + " " + c.Name + " "}
	dec.inherited = rt.Ledger.Handlers(c.Name)
	if c.Schedule != nil {
		dec.format = event.Flat
	}
	dec.orderedByEvent = slices.ContainsFunc(c.Handlers, func(h job.Handler) bool { return h.OrderingKey != nil })
	for _, other := range rt.Consumers {
		for _, h := range other.Handlers {
			if other.Topic == c.Topic {
				dec.neighbours = append(dec.neighbours, h.Types...)
			}
		}
	}
	return dec
}

// Decode returns a message as the format of a consumer's topic reads it.
func (rt *Runtime) Decode(ctx context.Context, c handlers.Consumer, msg *message.Message) (event.Decoded, error) {
	dec := rt.decoderOf(c)
	return dec.format.Decode(ctx, msg, dec.structOf)
}

// Shares reports whether msg goes to a handler that the option SharedTx applies to.
func (rt *Runtime) Shares(ctx context.Context, c handlers.Consumer, msg *message.Message) bool {
	r := rt.decoderOf(c).read(ctx, msg)
	return r.err == nil && c.Options.SharedTx && r.handler.Call == nil
}

func (dec *decoder) indexOf(h *job.Handler) (i int) {
	for &dec.handlers[i] != h {
		i++
	}
	return i
}

// inheritance returns what a handler has from its earlier versions.
func (dec *decoder) inheritance(h *job.Handler) ledger.Handler {
	if i := dec.indexOf(h); i < len(dec.inherited) {
		return dec.inherited[i]
	}
	return ledger.Handler{KeyPrefix: h.KeyPrefix}
}

// handlerOf returns the handler that takes exactly this type, or nil.
func (dec *decoder) handlerOf(eventType string) *job.Handler {
	for i := range dec.handlers {
		if slices.Contains(dec.handlers[i].Types, eventType) {
			return &dec.handlers[i]
		}
	}
	return nil
}

// match returns the handler for a type, and that handler's spelling of it. Letter case and surrounding
// spaces count only where they tell two types apart. If two handlers match, it returns one and an error.
func (dec *decoder) match(eventType string) (handler *job.Handler, name string, err error) {
	trimmed := strings.TrimSpace(eventType)
	for _, spelling := range []string{eventType, trimmed} {
		if handler = dec.handlerOf(spelling); handler != nil {
			return handler, spelling, nil
		}
		if slices.Contains(dec.neighbours, spelling) {
			return nil, "", errUnhandled
		}
	}
	for i, h := range dec.handlers {
		found := slices.IndexFunc(h.Types, func(t string) bool { return strings.EqualFold(t, trimmed) })
		if found < 0 {
			continue
		}
		if handler != nil {
			return handler, name, fmt.Errorf("the type %q is ambiguous: it may be %s or %s", eventType, name, h.Types[found])
		}
		handler = &dec.handlers[i]
		name = h.Types[found]
	}
	if handler == nil {
		return nil, "", errUnhandled
	}
	return handler, name, nil
}

// typeOf returns a message's type, in its handler's spelling if it has one.
func (dec *decoder) typeOf(ctx context.Context, msg *message.Message) string {
	decoded, _ := dec.format.Decode(ctx, msg, dec.structOf)
	if _, name, err := dec.match(decoded.Type); err == nil {
		return name
	}
	return decoded.Type
}

// structOf is an [event.Handled].
func (dec *decoder) structOf(eventType string) reflect.Type {
	if handler, _, _ := dec.match(eventType); handler != nil {
		return handler.GoType
	}
	return nil
}
