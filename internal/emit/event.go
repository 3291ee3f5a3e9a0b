package emit

import (
	"encoding/json"
	"errors"
	"reflect"
	"sync"

	"example.com/millrace/internal/fingerprint"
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
	if e, ok := reflect.TypeAssert[named](reflect.New(t)); ok {
		return e.EventType()
	}
	return ""
}

// marshal returns a valid event's own fields, and its struct. flat says that the envelope will stand among them.
func marshal(e Event, flat bool) ([]byte, reflect.Type, error) {
	if err := e.Validate(); err != nil {
		return nil, nil, err
	}
	t := reflect.Indirect(reflect.ValueOf(e)).Type()
	data, err := json.Marshal(e)
	if err != nil {
		return nil, nil, err
	}
	if t.Kind() != reflect.Struct || data[0] != '{' {
		return nil, nil, errors.New("an event must be a struct that encodes as a JSON object")
	}
	if flat && fingerprint.HasEnvelopeField(t) {
		return nil, nil, errors.New("eventId, type and occurredAt are filled in for you: leave them out of an emitted struct")
	}
	return data, t, nil
}

// as returns an event as a struct or as a pointer to it, whichever t is.
func as(t reflect.Type, e Event) Event {
	switch v := reflect.ValueOf(e); {
	case v.Type() == t:
		return e
	case v.Kind() == reflect.Pointer:
		return v.Elem().Interface().(Event)
	default:
		pointer := reflect.New(v.Type())
		pointer.Elem().Set(v)
		return pointer.Interface().(Event)
	}
}
