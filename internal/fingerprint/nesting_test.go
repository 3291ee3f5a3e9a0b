package fingerprint

import (
	"bytes"
	"encoding"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// node has every kind of map. Two of its times, or of its ill-formed strings, may be written as the same key.
type node struct {
	Type     string
	Any      any
	Raw      json.RawMessage
	Next     *node
	List     []node
	ByName   map[string]*node
	ByNumber map[int]node
	ByTime   map[time.Time]any
}

var texts = []string{"", "a", "a:", `a":`, "ab", "a b", "A", "<", "é", "\xfe", "\xff", "\ufffd", "1", "10"}

func pick[T any](r *rand.Rand, values ...T) T { return values[r.IntN(len(values))] }

func randomValue(r *rand.Rand, depth int) any {
	if depth == 0 || r.IntN(4) == 0 {
		return pick[any](r, nil, true, 1.5, 1e21, math.Copysign(0, -1), json.Number("7"), pick(r, texts...), []byte("x"), map[string]any(nil))
	}
	object, list := map[string]any{}, []any{}
	for range r.IntN(5) {
		object[pick(r, texts...)] = randomValue(r, depth-1)
		list = append(list, randomValue(r, depth-1))
	}
	return pick[any](r, object, object, list)
}

func randomNode(r *rand.Rand, depth int) node {
	n := node{Type: pick(r, texts...), Any: randomValue(r, 2), Raw: appendJSON(nil, randomValue(r, 1))}
	if depth == 0 {
		return n
	}
	n.Next, n.List = new(randomNode(r, depth-1)), []node{randomNode(r, 0)}
	n.ByName, n.ByNumber, n.ByTime = map[string]*node{}, map[int]node{}, map[time.Time]any{}
	for range r.IntN(5) {
		n.ByName[pick(r, texts...)] = pick(r, nil, new(randomNode(r, depth-1)))
		n.ByNumber[pick(r, -1, 1, 2, 10, 12, 100)] = randomNode(r, 0)
		n.ByTime[time.Unix(r.Int64N(2), 0).In(time.FixedZone("", 3600*r.IntN(3)))] = randomValue(r, 2)
	}
	return n
}

func TestTheTextIsThatOfThePlainAlgorithm(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		v := reflect.ValueOf(randomNode(r, 2))
		require.Equal(t, string(plainFields(nil, v, true)), string(appendFields(nil, v, fieldsOf(v.Type()), true)))
	}
}

func TestWorkFollowsSizeWhateverTheNesting(t *testing.T) {
	const depth = 9000
	inner := strconv.Quote(strings.Repeat("x", 450_000))
	for name, body := range map[string]string{
		"maps":       `{"any":` + strings.Repeat(`{"a":`, depth) + inner + strings.Repeat("}", depth+1),
		"lists":      `{"any":` + strings.Repeat(`[{"b":1,"a":`, depth/2) + inner + strings.Repeat("}]", depth/2) + "}",
		"raw":        `{"raw":` + strings.Repeat(`{"a":`, depth) + inner + strings.Repeat("}", depth+1),
		"own struct": strings.Repeat(`{"byName":{"a":`, depth/2) + `{"any":` + inner + strings.Repeat("}", depth+1),
	} {
		var n node
		require.NoError(t, json.Unmarshal([]byte(body), &n))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		Of("Deep", n)
		runtime.ReadMemStats(&after)
		assert.Less(t, int(after.TotalAlloc-before.TotalAlloc), 50*len(body), name)
	}
}

// plainFields and plainValue define the text that stored fingerprints were made from. They copy it at each level of maps.
func plainFields(text []byte, v reflect.Value, top bool) []byte {
	for _, f := range fieldsOf(v.Type()) {
		if value, err := v.FieldByIndexErr(f.index); err == nil && !value.IsZero() && (!top || !f.envelope) {
			text = append(plainValue(strconv.AppendQuote(text, f.name), value), ',')
		}
	}
	return text
}

func plainValue(text []byte, v reflect.Value) []byte {
	if k := v.Kind(); (k == reflect.Pointer || k == reflect.Interface) && !v.IsNil() {
		return plainValue(text, v.Elem())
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
		return append(plainFields(append(text, '{'), v, false), '}')
	case reflect.Slice, reflect.Array:
		text = append(text, '[')
		for i := range v.Len() {
			text = append(plainValue(text, v.Index(i)), ',')
		}
		return append(text, ']')
	case reflect.Map:
		var entries []string
		for key, value := range v.Seq2() {
			entries = append(entries, string(plainValue(append(plainValue(nil, key), ':'), value)))
		}
		slices.Sort(entries)
		return fmt.Append(text, entries)
	default:
		return appendJSON(text, addressable.Interface())
	}
}
