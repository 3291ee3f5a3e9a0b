package fingerprint

import (
	"bytes"
	"encoding"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"time"
)

// A fingerprint changes when a deploy changes the struct. So a marker also has a small
// hash of each field, by which two versions can compare the fields that both of them read.
const (
	pathSize  = 2
	entrySize = pathSize + 4 // The rest is for the values under that path.
	maxDepth  = 5
)

// hashFields returns an entry for an event's type and one for each of its fields. They are stored, so the way
// in which each is derived must never change. With valuesOnly, it leaves out those that data format 3 did not have.
func hashFields(eventType string, e any, valuesOnly bool) []byte {
	h := hasher{entries: make([]byte, 0, 8*entrySize), valuesOnly: valuesOnly}
	h.add(0, 0, []byte(eventType))
	h.walk(reflect.ValueOf(e), 0, 0, 0)
	return h.entries
}

// agree reports whether two results of [hashFields] are alike in every field that both have.
func agree(a, b []byte) bool {
	if bytes.Equal(a, b) {
		return true
	}
	for ours := range slices.Chunk(a, entrySize) {
		for theirs := range slices.Chunk(b, entrySize) {
			if bytes.HasPrefix(theirs, ours[:pathSize]) && !bytes.Equal(ours, theirs) {
				return false
			}
		}
	}
	return true
}

func pathsOf(entries []byte) (paths []byte) {
	for entry := range slices.Chunk(entries, entrySize) {
		paths = append(paths, entry[:pathSize]...)
	}
	return paths
}

type hasher struct {
	entries, text []byte
	valuesOnly    bool
}

// add counts a value towards its path's entry. place tells apart the values of one path in a list or a map.
func (h *hasher) add(path, place uint32, value []byte) {
	var sum uint32
	if len(value) > 0 {
		sum = mix(place+1, value) * 0x9e3779b1
		sum ^= sum >> 15 // A checksum alone would not notice two values that changed places.
	}
	for entry := range slices.Chunk(h.entries, entrySize) {
		if binary.BigEndian.Uint16(entry) == uint16(path) {
			binary.BigEndian.PutUint32(entry[pathSize:], binary.BigEndian.Uint32(entry[pathSize:])+sum)
			return
		}
	}
	h.entries = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint16(h.entries, uint16(path)), sum)
}

func mix(seed uint32, text []byte) uint32 { return crc32.Update(seed, crc32.IEEETable, text) }

// walk takes a missing value for the zero one, and a number for the same as its text, so that a field may change its Go type.
// A field that can tell null from zero gets a second entry, which counts when both versions can.
func (h *hasher) walk(v reflect.Value, path, place uint32, depth int) {
	if !h.valuesOnly && (v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface) {
		h.add(mix(path+1, []byte("?")), place, strconv.AppendBool(h.text[:0], v.IsNil()))
	}
	if v.Kind() == reflect.Pointer && v.IsNil() {
		v = reflect.Zero(v.Type().Elem())
	}
	v = reflect.Indirect(v)
	switch {
	case depth == maxDepth || depth > 0 && isLeaf(v.Type()):
		h.text = h.text[:0]
		if !v.IsZero() {
			h.text = appendValue(h.text, v)
		}
		h.add(path, place, bytes.Trim(h.text, `"`))
	case v.Kind() == reflect.Struct:
		h.walkStruct(v, path, place, depth)
	default:
		h.add(path, place, strconv.AppendInt(h.text[:0], int64(v.Len()), 10))
		for key, item := range v.Seq2() {
			h.walk(item, mix(path+1, []byte("[]")), mix(place+1, appendValue(h.text[:0], key)), depth+1)
		}
	}
}

func (h *hasher) walkStruct(v reflect.Value, path, place uint32, depth int) {
	fields := fieldsOf(v.Type())
	if len(fields) == 0 && !h.valuesOnly {
		h.add(mix(path+1, []byte("!")), place, appendPrivate(nil, v, 0))
	}
	for _, f := range fields {
		value, err := v.FieldByIndexErr(f.index)
		if err != nil { // It is in an embedded pointer, which is nil.
			value = reflect.Zero(v.Type().FieldByIndex(f.index).Type)
		}
		if (depth > 0 || !f.envelope) && (err == nil || !h.valuesOnly) {
			h.walk(value, mix(path+1, []byte(f.name)), place, depth+1)
		}
	}
}

// appendPrivate writes a struct that has only private fields, such as an amount of money that its own UnmarshalJSON fills.
// The fingerprint sees nothing of those. A time's zone is left out, since it holds a cache.
func appendPrivate(text []byte, v reflect.Value, depth int) []byte {
	if depth > 2*maxDepth || v.IsZero() || v.Type() == reflect.TypeFor[*time.Location]() {
		return text
	}
	var parts []string
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		return appendPrivate(append(text, '&'), v.Elem(), depth+1)
	case reflect.Struct:
		for _, value := range v.Fields() {
			parts = append(parts, string(appendPrivate(nil, value, depth+1)))
		}
	case reflect.Slice, reflect.Array, reflect.Map:
		for key, value := range v.Seq2() {
			parts = append(parts, string(appendPrivate(append(appendPrivate(nil, key, depth+1), ':'), value, depth+1)))
		}
		slices.Sort(parts)
	case reflect.Func, reflect.Chan, reflect.UnsafePointer:
	default:
		return strconv.AppendQuote(text, fmt.Sprint(v))
	}
	return fmt.Appendf(text, "%v", parts)
}

var shapeCache sync.Map // reflect.Type to uint32

// shapeOf hashes the names and kinds of a struct's fields. Two shapes that hash alike are only compared more strictly.
func shapeOf(t reflect.Type) uint32 {
	cached, ok := shapeCache.Load(t)
	if !ok {
		cached, _ = shapeCache.LoadOrStore(t, mix(0, appendShape(nil, t, nil)))
	}
	return cached.(uint32)
}

// appendShape takes the types that t is within, so that it ends at a type inside itself.
func appendShape(text []byte, t reflect.Type, within []reflect.Type) []byte {
	text = append(text, t.Kind().String()...)
	if slices.Contains(within, t) {
		return text
	}
	within = append(within, t)
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		text = appendShape(text, t.Elem(), within)
	case reflect.Struct:
		for _, f := range fieldsOf(t) {
			text = appendShape(strconv.AppendQuote(text, f.name), t.FieldByIndex(f.index).Type, within)
		}
	}
	return append(text, ';')
}

// isLeaf is false for a struct, a list or a map that JSON writes part by part.
func isLeaf(t reflect.Type) bool {
	if !slices.Contains([]reflect.Kind{reflect.Struct, reflect.Slice, reflect.Array, reflect.Map}, t.Kind()) {
		return true
	}
	pointer := reflect.PointerTo(t)
	return t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Uint8 ||
		pointer.Implements(reflect.TypeFor[json.Marshaler]()) || pointer.Implements(reflect.TypeFor[encoding.TextMarshaler]())
}

// FieldNames lists a struct's own fields, as [Past] takes them.
func FieldNames(t reflect.Type) []string {
	names := []string{}
	for _, f := range fieldsOf(t) {
		names = append(names, f.name)
	}
	return names
}

// ofFields is [Of] for a struct that had only the named fields.
func ofFields(eventType string, e any, names []string) int64 {
	v := reflect.ValueOf(e)
	fields := slices.DeleteFunc(slices.Clone(fieldsOf(v.Type())), func(f field) bool { return !slices.Contains(names, f.name) })
	return hash(eventType, v, fields)
}
