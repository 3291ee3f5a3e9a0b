package engine

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"example.com/millrace/pubsub/event"
)

// handlerOf returns the handler that takes exactly this type, or nil.
func (c Consumer) handlerOf(eventType string) *Handler {
	for i := range c.handlers {
		if slices.Contains(c.handlers[i].Types, eventType) {
			return &c.handlers[i]
		}
	}
	return nil
}

// match returns the handler for a type, and that handler's spelling of it. Letter case and surrounding
// spaces count only where they tell two types apart. If two handlers match, it returns one and an error.
func (c Consumer) match(eventType string) (handler *Handler, name string, err error) {
	for _, name = range []string{eventType, strings.TrimSpace(eventType)} {
		if handler = c.handlerOf(name); handler != nil {
			return handler, name, nil
		}
		if slices.Contains(c.neighbours, name) {
			return nil, "", errUnhandled
		}
	}
	trimmed := name
	for i := range c.handlers {
		types := c.handlers[i].Types
		found := slices.IndexFunc(types, func(t string) bool { return strings.EqualFold(t, trimmed) })
		if found < 0 {
			continue
		}
		if handler != nil {
			return handler, name, fmt.Errorf("the type %q is ambiguous: it may be %s or %s", eventType, name, types[found])
		}
		handler = &c.handlers[i]
		name = types[found]
	}
	if handler == nil {
		return nil, "", errUnhandled
	}
	return handler, name, nil
}

// HandledBy tells a format which types a consumer handles.
func HandledBy(c Consumer) event.Handled { return c.structOf }

func (c Consumer) structOf(eventType string) reflect.Type {
	if handler, _, _ := c.match(eventType); handler != nil {
		return handler.GoType
	}
	return nil
}

// introduce tells each consumer which types the others on its topic take.
func introduce(consumers []Consumer) {
	typesOn := map[string][]string{}
	for _, c := range consumers {
		for _, h := range c.handlers {
			typesOn[c.Topic] = append(typesOn[c.Topic], h.Types...)
		}
	}
	for i, c := range consumers {
		consumers[i].neighbours = typesOn[c.Topic]
	}
}
