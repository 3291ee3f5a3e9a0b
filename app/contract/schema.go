package contract

import (
	"encoding"
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"slices"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"example.com/millrace/internal/jsonfield"
)

// schema is a JSON Schema that is to be printed. One that has been read back is a [shape].
type schema = jsonschema.Schema

// direction says whether the service reads a value or writes it. The words are AsyncAPI's.
type direction string

const (
	receive direction = "receive"
	send    direction = "send"
)

func (d direction) opposite() direction {
	if d == send {
		return receive
	}
	return send
}

// addressing says whether package json can take a value's address. Only then does it call a method of the pointer.
type addressing int

const (
	byValue addressing = iota
	byAddress
	eitherWay // An event may be emitted as a struct or as a pointer to it.
)

// readByKeyword names the Go type whose own method reads a value. What that method refuses cannot be described.
const readByKeyword = "x-read-by"

// describer makes the schema of a Go type's JSON. Other fields are always allowed, so that a later version may add some.
type describer struct {
	direction direction

	// coarse asks for a schema as a document without x-revision has it. Such a document is compared with its like,
	// since all that it does not tell would otherwise look like an edit.
	coarse bool

	within []reflect.Type // the types that the present one is a part of
}

func (d describer) describe(t reflect.Type, a addressing) (*schema, error) {
	switch {
	case t == reflect.TypeFor[time.Time]():
		return date(), nil
	case t == reflect.TypeFor[json.Number]():
		return &schema{Type: "number"}, nil
	case t == reflect.TypeFor[json.RawMessage](), t.Kind() == reflect.Interface, slices.Contains(d.within, t):
		return anyValue(), nil
	}
	d.within = append(slices.Clip(d.within), t)

	ofPointer := d.byMethod(reflect.PointerTo(t))
	switch {
	case ofPointer == nil:
		return d.byKind(t, a)
	case d.direction == receive || d.coarse || a == byAddress:
		return ofPointer, nil
	}
	ofValue := d.byMethod(t)
	if ofValue == nil {
		var err error
		if ofValue, err = d.byKind(t, a); err != nil {
			return nil, err
		}
	}
	switch {
	case a == byValue || reflect.DeepEqual(ofValue, ofPointer):
		return ofValue, nil
	case isAnyValue(ofPointer):
		return ofPointer, nil
	}
	return &schema{AnyOf: []*schema{ofPointer, ofValue}}, nil
}

// byMethod describes a type that writes or reads itself. It returns nil for any other.
func (d describer) byMethod(t reflect.Type) (s *schema) {
	asJSON, asText := reflect.TypeFor[json.Marshaler](), reflect.TypeFor[encoding.TextMarshaler]()
	if d.direction == receive {
		asJSON, asText = reflect.TypeFor[json.Unmarshaler](), reflect.TypeFor[encoding.TextUnmarshaler]()
	}
	switch {
	case t.Implements(asJSON):
		s = anyValue()
	case t.Implements(asText):
		s = text()
	default:
		return nil
	}
	if d.direction == receive && !d.coarse {
		s.Extra = map[string]any{readByKeyword: t.Elem().String()}
	}
	return s
}

func (d describer) byKind(t reflect.Type, a addressing) (*schema, error) {
	switch t.Kind() {
	case reflect.Pointer:
		s, err := d.describe(t.Elem(), byAddress)
		return orNull(s), err
	case reflect.Slice:
		if t.Elem().Kind() == reflect.Uint8 && d.coarse {
			return orNull(text()), nil
		}
		if t.Elem().Kind() == reflect.Uint8 && d.byMethod(reflect.PointerTo(t.Elem())) == nil {
			return orNull(&schema{Type: "string", ContentEncoding: "base64"}), nil
		}
		items, err := d.describe(t.Elem(), byAddress)
		return orNull(&schema{Type: "array", Items: items}), err
	case reflect.Array:
		items, err := d.describe(t.Elem(), a)
		return &schema{Type: "array", Items: items, MinItems: new(t.Len()), MaxItems: new(t.Len())}, err
	case reflect.Map:
		values, err := d.describe(t.Elem(), byValue)
		return orNull(&schema{Type: "object", AdditionalProperties: values, PropertyNames: d.keys(t.Key())}), err
	case reflect.Struct:
		return d.structure(t, a)
	}
	if s := d.scalar(t); s != nil {
		return s, nil
	}
	return nil, fmt.Errorf("it holds a %s", t)
}

// scalar returns nil for a type that is none. An integer's limits are left out where they are those of 64 bits.
func (d describer) scalar(t reflect.Type) *schema {
	switch zero := reflect.Zero(t); {
	case t.Kind() == reflect.Bool:
		return &schema{Type: "boolean"}
	case t.Kind() == reflect.String:
		return text()
	case t.Kind() == reflect.Float32 && !d.coarse:
		return &schema{Type: "number", Format: "float"}
	case zero.CanFloat():
		return &schema{Type: "number"}
	case zero.CanInt() && t.Bits() < 64:
		half := math.Exp2(float64(t.Bits() - 1))
		return &schema{Type: "integer", Minimum: new(-half), Maximum: new(half - 1)}
	case zero.CanInt():
		return &schema{Type: "integer"}
	case zero.CanUint() && t.Bits() < 64:
		return &schema{Type: "integer", Minimum: new(0.0), Maximum: new(math.Exp2(float64(t.Bits())) - 1)}
	case zero.CanUint():
		return &schema{Type: "integer", Minimum: new(0.0)}
	}
	return nil
}

// keys describes a map's keys. It returns nil if any text will do.
func (d describer) keys(t reflect.Type) *schema {
	pointer := reflect.PointerTo(t)
	switch zero := reflect.Zero(t); {
	case d.coarse, d.direction == send && t.Implements(reflect.TypeFor[encoding.TextMarshaler]()):
		return nil
	case d.direction == receive && pointer.Implements(reflect.TypeFor[encoding.TextUnmarshaler]()):
		return &schema{Type: "string", Extra: map[string]any{readByKeyword: t.String()}}
	case zero.CanInt() || zero.CanUint():
		return inQuotes(d.scalar(t))
	}
	return nil
}

// structure takes a pointer, in a struct that is read, for a field that need not be sent.
func (d describer) structure(t reflect.Type, a addressing) (*schema, error) {
	s := &schema{Type: "object"}
	for _, f := range jsonfield.Of(t) {
		field, err := d.field(f, a)
		if err != nil {
			return nil, err
		}
		if s.Properties == nil {
			s.Properties = map[string]*schema{}
		}
		s.Properties[f.Name] = field
		s.PropertyOrder = append(s.PropertyOrder, f.Name)
		if !f.Optional && (d.direction == send || f.GoType.Kind() != reflect.Pointer) {
			s.Required = append(s.Required, f.Name)
		}
	}
	return s, nil
}

func (d describer) field(f jsonfield.Field, a addressing) (*schema, error) {
	if f.BehindPointer {
		a = byAddress
	}
	s, err := d.describe(f.GoType, a)
	if err != nil {
		return nil, err
	}
	t, isPointer := f.GoType, f.GoType.Kind() == reflect.Pointer
	if isPointer {
		t, a = t.Elem(), byAddress
	}
	if f.Quoted {
		s = d.quoted(t, s, a)
		if isPointer {
			s = orNull(s)
		}
	}

	// A field that is left out when it is nil is never null, unless it points to something that is.
	mayBeNil := func(t reflect.Type) bool {
		return slices.Contains([]reflect.Kind{reflect.Pointer, reflect.Slice, reflect.Map}, t.Kind())
	}
	leavesOutNil := f.OmitsNil && (!isPointer || !mayBeNil(t))
	if d.direction == send && !d.coarse && leavesOutNil && s.Types != nil {
		s.Type, s.Types = s.Types[1], nil
	}
	return s, nil
}

// quoted applies the tag's option string to s, the schema of t. That option does nothing but to a scalar with no method of its own.
func (d describer) quoted(t reflect.Type, s *schema, a addressing) *schema {
	switch {
	case d.coarse:
		return text()
	case d.scalar(t) == nil || d.direction == send && d.byMethod(t) != nil:
		return s
	case d.byMethod(reflect.PointerTo(t)) == nil && t == reflect.TypeFor[json.Number]():
		return inQuotes(&schema{Type: "number"})
	case d.byMethod(reflect.PointerTo(t)) == nil || d.direction == send && a == byValue:
		return inQuotes(d.scalar(t))
	case s.AnyOf != nil: // It is a string either way.
		return text()
	}
	return s
}

func inQuotes(s *schema) *schema {
	return &schema{Type: "string", ContentMediaType: plainJSON, ContentSchema: s}
}

func anyValue() *schema { return &schema{Description: "Any value."} }

func isAnyValue(s *schema) bool { return s.Type == "" && s.Types == nil && s.AnyOf == nil }

func orNull(s *schema) *schema {
	if s != nil && s.Type != "" {
		s.Type, s.Types = "", []string{"null", s.Type}
	}
	return s
}
