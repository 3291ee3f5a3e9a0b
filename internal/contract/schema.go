package contract

import (
	"encoding"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"example.com/millrace/internal/jsonfield"
)

type schema = jsonschema.Schema

// direction says whether the service reads a value or writes it. The words are AsyncAPI's.
type direction string

const (
	receive direction = "receive"
	send    direction = "send"
)

var anyValue = reflect.TypeFor[any]()

// schemaOf describes a type's JSON. Other fields are always allowed, so that a later version may add some.
func schemaOf(t reflect.Type, d direction) (*schema, error) {
	s, err := jsonschema.ForType(plain(t, d, nil), &jsonschema.ForOptions{TypeSchemas: map[reflect.Type]*schema{
		anyValue:                     {Description: "Any value."},
		reflect.TypeFor[time.Time](): {Type: "string", Format: "date-time"},
	}})
	if err != nil {
		return nil, fmt.Errorf("the type %s has no form in JSON: %w", t, err)
	}
	allowOtherFields(s)
	return s, nil
}

func allowOtherFields(s *schema) {
	if s == nil {
		return
	}
	if s.AdditionalProperties != nil && s.AdditionalProperties.Not != nil {
		s.AdditionalProperties = nil
	}
	allowOtherFields(s.AdditionalProperties)
	allowOtherFields(s.Items)
	for _, property := range s.Properties {
		allowOtherFields(property)
	}
}

// plain returns a type that has the same JSON as t, and none of what the library reads otherwise than package json does:
// methods, bytes, embedded structs, the option string and cycles. within holds the types that t is a part of.
func plain(t reflect.Type, d direction, within []reflect.Type) reflect.Type {
	has := reflect.PointerTo(t).Implements
	inner := func(part reflect.Type) reflect.Type { return plain(part, d, append(within, t)) }
	switch kind := t.Kind(); {
	case t == reflect.TypeFor[time.Time]():
		return t
	case t == reflect.TypeFor[json.Number]():
		return reflect.TypeFor[float64]()
	case slices.Contains(within, t), kind == reflect.Interface:
		return anyValue
	case d == send && has(reflect.TypeFor[json.Marshaler]()), d == receive && has(reflect.TypeFor[json.Unmarshaler]()):
		return anyValue
	case d == send && has(reflect.TypeFor[encoding.TextMarshaler]()), d == receive && has(reflect.TypeFor[encoding.TextUnmarshaler]()):
		return reflect.TypeFor[string]()
	case kind == reflect.Pointer:
		return orNull(inner(t.Elem()))
	case kind == reflect.Slice && t.Elem().Kind() == reflect.Uint8:
		return orNull(reflect.TypeFor[string]())
	case kind == reflect.Slice:
		return reflect.SliceOf(inner(t.Elem()))
	case kind == reflect.Array:
		return reflect.ArrayOf(t.Len(), inner(t.Elem()))
	case kind == reflect.Map:
		return orNull(reflect.MapOf(reflect.TypeFor[string](), inner(t.Elem())))
	case kind == reflect.Struct:
		return plainStruct(t, d, inner)
	}
	return t
}

// plainStruct takes a pointer, in a struct that is read, for a field that need not be sent.
func plainStruct(t reflect.Type, d direction, inner func(reflect.Type) reflect.Type) reflect.Type {
	var fields []reflect.StructField
	for i, f := range jsonfield.Of(t) {
		isPointer := f.GoType.Kind() == reflect.Pointer
		tag := f.Name + ","
		if f.Optional || d == receive && isPointer {
			tag += "omitempty"
		}
		field := reflect.StructField{Name: fmt.Sprint("F", i), Type: inner(f.GoType), Tag: reflect.StructTag(fmt.Sprintf("json:%q", tag))}
		if f.Quoted && isPointer {
			field.Type = reflect.TypeFor[*string]()
		} else if f.Quoted {
			field.Type = reflect.TypeFor[string]()
		}
		fields = append(fields, field)
	}
	return reflect.StructOf(fields)
}

func orNull(t reflect.Type) reflect.Type {
	if t == anyValue {
		return t
	}
	return reflect.PointerTo(t)
}
