// Package fingerprint tells a repeat of an event from other content under the same id.
package fingerprint

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding"
	"encoding/binary"
	"encoding/json"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// Of hashes what a handler can read of an event. It works on the
// decoded struct, so spacing, key order and unknown fields do not count. It
// leaves out fields at their zero value, so neither does a field that a deploy
// adds and the event lacks.
//
// Fingerprints are stored: a change to the result turns duplicates into conflicts.
func Of(eventType string, e any) int64 {
	v := reflect.ValueOf(e)
	return hash(eventType, v, fieldsOf(v.Type()))
}

func hash(eventType string, v reflect.Value, fields []field) int64 {
	text := appendFields(strconv.AppendQuote(make([]byte, 0, 256), eventType), v, fields, true)
	sum := sha256.Sum256(text)
	return int64(binary.BigEndian.Uint64(sum[:])) | 1 // zero would mean none
}

// HasEnvelopeField reports whether a struct has a field that JSON names eventId, type or occurredAt, in any letter case.
func HasEnvelopeField(t reflect.Type) bool {
	return slices.ContainsFunc(fieldsOf(t), func(f field) bool { return f.envelope })
}

func appendFields(text []byte, v reflect.Value, fields []field, top bool) []byte {
	for _, f := range fields {
		if value, err := v.FieldByIndexErr(f.index); err == nil && !value.IsZero() && (!top || !f.envelope) {
			text = append(appendValue(strconv.AppendQuote(text, f.name), value), ',')
		}
	}
	return text
}

func appendValue(text []byte, v reflect.Value) []byte {
	if k := v.Kind(); (k == reflect.Pointer || k == reflect.Interface) && !v.IsNil() {
		return appendValue(text, v.Elem())
	}
	switch v.Type() { // Most fields are one of these, which have no methods to look for.
	case reflect.TypeFor[string]():
		if s := v.String(); !needsEscape(s) {
			return append(append(append(text, '"'), s...), '"')
		}
	case reflect.TypeFor[int](), reflect.TypeFor[int64]():
		return strconv.AppendInt(text, v.Int(), 10)
	}
	addressable := reflect.New(v.Type()) // some types have their methods on the pointer
	addressable.Elem().Set(v)
	switch value := addressable.Interface().(type) {
	case *time.Time:
		return value.UTC().AppendFormat(text, time.RFC3339Nano)
	case *json.RawMessage:
		var tree any
		decoder := json.NewDecoder(bytes.NewReader(*value))
		decoder.UseNumber()
		_ = decoder.Decode(&tree) // it was decoded once already
		return appendJSON(text, tree)
	case json.Marshaler, encoding.TextMarshaler, *[]byte:
		return appendJSON(text, value)
	}
	switch v.Kind() {
	case reflect.Struct:
		return append(appendFields(append(text, '{'), v, fieldsOf(v.Type()), false), '}')
	case reflect.Slice, reflect.Array:
		text = append(text, '[')
		for i := range v.Len() {
			text = append(appendValue(text, v.Index(i)), ',')
		}
		return append(text, ']')
	case reflect.Map:
		return appendMap(text, v)
	default:
		return appendJSON(text, addressable.Interface())
	}
}

// appendMap writes the entries in the order of their text. Their keys decide that order,
// so each value is written once, in its place, and is not copied again by the maps around it.
func appendMap(text []byte, v reflect.Value) []byte {
	values := make(map[string][]reflect.Value, v.Len())
	for key, value := range v.Seq2() {
		name := string(appendValue(nil, key)) + ":"
		values[name] = append(values[name], value)
	}
	text = append(text, '[')
	for i, name := range slices.Sorted(maps.Keys(values)) {
		if i > 0 {
			text = append(text, ' ')
		}
		if len(values[name]) == 1 {
			text = appendValue(append(text, name...), values[name][0])
			continue
		}
		var alike []string // Keys may be written alike, as one time in two zones is.
		for _, value := range values[name] {
			alike = append(alike, name+string(appendValue(nil, value)))
		}
		slices.Sort(alike)
		text = append(text, strings.Join(alike, " ")...)
	}
	return append(text, ']')
}

// needsEscape is true of at least the texts that package json escapes.
func needsEscape(text string) bool {
	for i := range len(text) {
		if c := text[i]; c < ' ' || c > '~' || c == '"' || c == '\\' || c == '<' || c == '>' || c == '&' {
			return true
		}
	}
	return false
}

func appendJSON(text []byte, value any) []byte {
	encoded, _ := json.Marshal(value) // it came from JSON
	return append(text, encoded...)
}

type field struct {
	name     string // in JSON, lower case
	index    []int
	envelope bool
}

var fieldCache sync.Map // reflect.Type to []field

// fieldsOf lists a struct's JSON fields by name, so their order in Go does not count.
func fieldsOf(t reflect.Type) []field {
	if cached, ok := fieldCache.Load(t); ok {
		return cached.([]field)
	}
	var fields []field
	for _, f := range reflect.VisibleFields(t) {
		tag, _, _ := strings.Cut(f.Tag.Get("json"), ",")
		flattened := f.Anonymous && tag == "" && (f.Type.Kind() == reflect.Struct || f.Type.Kind() == reflect.Pointer)
		if f.IsExported() && !flattened && tag != "-" {
			name := strings.ToLower(cmp.Or(tag, f.Name))
			fields = append(fields, field{name, f.Index, name == "eventid" || name == "type" || name == "occurredat"})
		}
	}
	slices.SortStableFunc(fields, func(a, b field) int { return cmp.Compare(a.name, b.name) })
	fieldCache.Store(t, fields)
	return fields
}
