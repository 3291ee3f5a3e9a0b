package handlers

import (
	"cmp"
	"fmt"
	"reflect"
	"strings"
	"unicode/utf8"

	"example.com/millrace/internal/emit"
	"example.com/millrace/pubsub/event"
)

// Event is a struct that travels as flat JSON.
//
// Its "type" on the wire is its Go name. To be free to rename it, or to use a name
// such as "order.placed.v2", also give it the method EventType() string.
type Event interface {
	// Validate runs when the event arrives, and when it is emitted. One that is not valid is parked, or refused.
	Validate() error
}

// CheckID is for Validate methods. It refuses a value that could not serve as
// both a text primary key and an ordering key.
func CheckID(field, value string) error {
	switch {
	case strings.TrimSpace(value) == "":
		return fmt.Errorf("%q is missing", field)
	case len(value) > event.MaxKey:
		return fmt.Errorf("%q is longer than %d bytes", field, event.MaxKey)
	case strings.ContainsRune(value, 0) || strings.ContainsRune(value, utf8.RuneError):
		return fmt.Errorf("%q holds a NUL or is not valid Unicode", field)
	}
	return nil
}

// decoder returns a function that fills an E and validates it.
//
// A struct for several types may tell them apart by a field named "type". Most formats carry
// the type outside the data, so that field is filled here, with the handler's own spelling.
func decoder[E Event](severalTypes bool) func(eventType string, body []byte) (emit.Event, error) {
	var typeField []int
	if severalTypes {
		typeField = indexOfString(reflect.TypeFor[E](), "type")
	}
	return func(eventType string, body []byte) (emit.Event, error) {
		var e E
		if err := event.Decode(body, &e); err != nil {
			return nil, err
		}
		if typeField != nil {
			fillType(reflect.ValueOf(&e).Elem(), typeField, eventType)
		}
		return e, e.Validate()
	}
}

// indexOfString finds a field that holds text by its name in JSON. It returns nil if there is none.
func indexOfString(t reflect.Type, name string) []int {
	if t.Kind() != reflect.Struct {
		return nil
	}
	for _, field := range reflect.VisibleFields(t) {
		tag, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if field.IsExported() && field.Type.Kind() == reflect.String && strings.EqualFold(cmp.Or(tag, field.Name), name) {
			return field.Index
		}
	}
	return nil
}

// fillType leaves any other value alone, since it is then a field of the producer's own.
func fillType(e reflect.Value, index []int, eventType string) {
	field, err := e.FieldByIndexErr(index)
	if err != nil {
		return
	}
	if found := strings.TrimSpace(field.String()); found == "" || strings.EqualFold(found, eventType) {
		field.SetString(eventType)
	}
}
