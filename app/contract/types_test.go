package contract

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/big"
	"math/rand/v2"
	"net"
	"net/netip"
	"reflect"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"
)

type (
	weekday      uint8
	rank         uint8
	level        uint8
	plainByte    uint8
	code         string
	byPointer    struct{ N int }
	namedBytes   []byte
	textAndJSON  struct{}
	embedsAStamp struct{ time.Time }
)

func (weekday) MarshalText() ([]byte, error)     { return []byte("monday"), nil }
func (*rank) MarshalText() ([]byte, error)       { return []byte("first"), nil }
func (level) MarshalJSON() ([]byte, error)       { return []byte(`[1]`), nil }
func (*byPointer) MarshalText() ([]byte, error)  { return []byte("text"), nil }
func (textAndJSON) MarshalText() ([]byte, error) { return []byte("text"), nil }
func (*textAndJSON) MarshalJSON() ([]byte, error) {
	return []byte("1"), nil
}

var leaves = typesOf(
	false, "", code(""), 0, int8(0), uint8(0), int32(0), uint64(0), float32(0), 0.0, time.Second, time.Time{}, json.Number(""), json.RawMessage{},
	weekday(0), rank(0), level(0), plainByte(0), byPointer{}, namedBytes{}, textAndJSON{}, embedsAStamp{},
	big.Int{}, netip.Addr{}, net.IP{}, uuid.UUID{}, tree{}, struct{ Any any }{}, struct{ *Outer }{},
)

func typesOf(values ...any) (types []reflect.Type) {
	for _, value := range values {
		types = append(types, reflect.TypeOf(value))
	}
	return types
}

func pick[T any](r *rand.Rand, among ...T) T { return among[r.IntN(len(among))] }

func randomType(r *rand.Rand, leaves []reflect.Type, depth int) reflect.Type {
	if depth == 0 {
		return pick(r, leaves...)
	}
	inner := randomType(r, leaves, r.IntN(depth))
	switch r.IntN(6) {
	case 0:
		return reflect.PointerTo(inner)
	case 1:
		return reflect.SliceOf(inner)
	case 2:
		return reflect.ArrayOf(r.IntN(3), inner)
	case 3:
		return reflect.MapOf(pick(r, typesOf("", code(""), int8(0), 0, weekday(0))...), inner)
	}
	var fields []reflect.StructField
	for i := range 1 + r.IntN(3) {
		tag := pick(r, "", "", "a", "a", "-", "it's", "é") + pick(r, "", ",", ",omitempty", ",omitzero", ",string", ",string,omitempty")
		fields = append(fields, reflect.StructField{
			Name: fmt.Sprint("F", i), Type: randomType(r, leaves, r.IntN(depth)), Tag: reflect.StructTag(fmt.Sprintf("json:%q", tag)),
		})
	}
	return reflect.StructOf(fields)
}

// fill leaves a part of the value zero, since package json writes much of that otherwise.
func fill(r *rand.Rand, v reflect.Value, depth int) {
	if !v.CanSet() || depth == 0 || r.IntN(4) == 0 {
		return
	}
	switch t := v.Type(); {
	case t == reflect.TypeFor[json.RawMessage]():
		v.SetBytes([]byte(`{"a":1}`))
	case t == reflect.TypeFor[net.IP]():
		v.SetBytes(net.IPv6loopback)
	case v.CanInt():
		v.SetInt(r.Int64())
	case v.CanUint():
		v.SetUint(r.Uint64())
	case v.CanFloat():
		v.SetFloat(r.NormFloat64())
	case t.Kind() == reflect.String:
		v.SetString("1.5")
	case t.Kind() == reflect.Pointer:
		v.Set(reflect.New(t.Elem()))
		fill(r, v.Elem(), depth-1)
	case t.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(t, 2, 2))
		fallthrough
	case t.Kind() == reflect.Array:
		for i := range v.Len() {
			fill(r, v.Index(i), depth-1)
		}
	case t.Kind() == reflect.Map:
		element := reflect.New(t.Elem()).Elem()
		fill(r, element, depth-1)
		v.Set(reflect.MakeMap(t))
		v.SetMapIndex(reflect.Zero(t.Key()), element)
	case t.Kind() == reflect.Struct:
		for _, field := range v.Fields() {
			fill(r, field, depth-1)
		}
	}
}

func TestTheSchemaOfAnyTypeTakesWhatJSONWrites(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for range 3000 {
		goType := randomType(r, leaves, 4)
		s, err := Service{}.schemaOf(goType, send, byValue)
		require.NoError(t, err, goType)
		resolved, err := s.Resolve(nil)
		require.NoError(t, err)
		for range 5 {
			value := reflect.New(goType).Elem()
			fill(r, value, 6)
			text, err := json.Marshal(value.Interface())
			require.NoError(t, err)
			var sent any
			require.NoError(t, json.Unmarshal(text, &sent))
			require.NoError(t, resolved.Validate(sent), "%s is sent as %s", goType, text)
		}
	}
}

func TestASliceOfAByteEnumIsDescribedAsItIsSent(t *testing.T) {
	s, err := Service{}.schemaOf(reflect.TypeFor[[]weekday](), send, byValue)
	require.NoError(t, err)
	text, err := json.Marshal(s)
	require.NoError(t, err)
	require.JSONEq(t, `{"type":["null","array"],"items":{"type":"string"}}`, string(text))
}

// readBack returns a type's schema as the check sees it.
func readBack(t *testing.T, goType reflect.Type, d direction) *shape {
	s, err := Service{}.schemaOf(goType, d, byValue)
	require.NoError(t, err)
	text, err := json.Marshal(s)
	require.NoError(t, err)
	f, err := (&source{files: map[string]*file{}}).add("", "", bytes.NewReader(text))
	require.NoError(t, err)
	return (&shapeReader{byMillrace: true, read: map[string]*shape{}}).shapeOf(node{value: f.root, file: f})
}

// What a type's own method refuses cannot be told, so the readers have none.
func TestAStructThatIsSaidToTakeAnotherDecodesItsValues(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	plain := typesOf(false, "", 0, int8(0), uint8(0), int32(0), uint64(0), float32(0), 0.0, time.Time{}, namedBytes{}, json.RawMessage{})
	readers := map[reflect.Type]*shape{}
	for range 300 {
		goType := randomType(r, plain, r.IntN(3))
		readers[goType] = readBack(t, goType, receive)
	}
	fitting := 0
	for range 300 {
		writer := randomType(r, leaves, r.IntN(3))
		value := reflect.New(writer).Elem()
		fill(r, value, 6)
		text, err := json.Marshal(value.Interface())
		require.NoError(t, err)
		sent := readBack(t, writer, send)
		for reader, read := range readers {
			if failures((&comparison{exactWriter: true, goReader: true}).compare(sent, read)) == 0 {
				fitting++
				require.NoError(t, json.Unmarshal(text, reflect.New(reader).Interface()), "%s sends %s to %s", writer, text, reader)
			}
		}
	}
	require.Greater(t, fitting, 1000)
}
