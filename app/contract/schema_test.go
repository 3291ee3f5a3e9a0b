package contract

import (
	"encoding/json"
	"math/big"
	"net/netip"
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type tree struct {
	Name     string
	Children []tree
	Parent   *tree
}

type Inner struct{ Depth int }

type Outer struct{ Width int }

// unusual has what package json writes otherwise than its Go type suggests.
type unusual struct {
	Inner `json:"inner"`
	*Outer
	Bytes   []byte
	Count   int64 `json:"count,string"`
	ByDay   map[int]bool
	Address netip.Addr
	Big     *big.Int
	Number  json.Number
	Raw     json.RawMessage
	At      *time.Time
	Tree    tree
	Pair    [2]uint8
	Any     any
	Skipped chan int `json:"-"`
}

func TestASchemaFitsWhatJSONWrites(t *testing.T) {
	s, err := Service{}.schemaOf(reflect.TypeFor[unusual](), send, byValue)
	require.NoError(t, err)
	resolved, err := s.Resolve(nil)
	require.NoError(t, err)
	validate := func(value unusual, edit func(map[string]any)) error {
		text, err := json.Marshal(value)
		require.NoError(t, err)
		var members map[string]any
		require.NoError(t, json.Unmarshal(text, &members))
		edit(members)
		return resolved.Validate(members)
	}
	full := unusual{
		Outer: &Outer{1}, Bytes: []byte("x"), Count: 7, ByDay: map[int]bool{1: true}, Address: netip.IPv6Loopback(),
		Big: big.NewInt(9), Number: "1.5", Raw: []byte(`[1]`), At: new(time.Now()), Any: "x",
		Tree: tree{Children: []tree{{Name: "leaf"}}, Parent: &tree{}},
	}
	require.NoError(t, validate(unusual{}, func(map[string]any) {}))
	require.NoError(t, validate(full, func(m map[string]any) { m["added"] = 1 }))
	for _, name := range []string{"inner", "Width", "Bytes", "count", "ByDay", "Address", "Number", "At", "Tree", "Pair"} {
		assert.Error(t, validate(full, func(m map[string]any) { m[name] = true }), name)
	}
}

func TestATypeWithNoJSONIsNamed(t *testing.T) {
	type broken struct{ Done chan bool }
	_, err := Service{}.schemaOf(reflect.TypeFor[broken](), send, byValue)
	assert.ErrorContains(t, err, "contract.broken has no form in JSON")
}
