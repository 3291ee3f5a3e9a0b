package engine

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"time"
)

// Event is a struct that travels as flat JSON.
type Event interface {
	Validate() error
}

// named is an event that chooses its name on the wire.
type named interface {
	EventType() string
}

var wireNames sync.Map // reflect.Type to string

// WireName returns the "type" of an event: what its EventType method says, or else its Go name.
func WireName(t reflect.Type) string {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if cached, ok := wireNames.Load(t); ok {
		return cached.(string)
	}
	name := chosenName(t)
	// A struct that embeds another event gets its EventType too, but it is not that event.
	for i := 0; t.Kind() == reflect.Struct && i < t.NumField(); i++ {
		if field := t.Field(i); field.Anonymous && chosenName(field.Type) == name {
			name = ""
		}
	}
	if name == "" {
		name = t.Name()
	}
	wireNames.Store(t, name)
	return name
}

func chosenName(t reflect.Type) (name string) {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	defer func() { _ = recover() }() // The method of an embedded pointer cannot be called on a zero value.
	if e, ok := reflect.New(t).Interface().(named); ok {
		return e.EventType()
	}
	return ""
}

// encode puts the envelope in front of e's own fields.
func encode(id string, e Event) ([]byte, error) {
	if err := e.Validate(); err != nil {
		return nil, err
	}
	t := reflect.Indirect(reflect.ValueOf(e)).Type()
	body, err := json.Marshal(e)
	if err != nil {
		return nil, err
	}
	if t.Kind() != reflect.Struct || body[0] != '{' {
		return nil, errors.New("an event must be a struct that encodes as a JSON object")
	}
	for _, f := range fieldsOf(t) {
		if f.envelope {
			return nil, errors.New("eventId, type and occurredAt are filled in for you: leave them out of an emitted struct")
		}
	}

	now := time.Now().UTC().Format("2006-01-02T15:04:05.000000Z")
	payload := make([]byte, 0, len(body)+128)
	payload = fmt.Appendf(payload, `{"eventId":"%s","type":%s,"occurredAt":"%s"`, id, appendJSON(nil, WireName(t)), now)
	if len(body) > len("{}") {
		payload = append(payload, ',')
	}
	return append(payload, body[1:]...), nil
}
