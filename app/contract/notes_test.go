package contract_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/contract"
	"example.com/millrace/handlers"
)

func notes(t *testing.T, s contract.Service, d contract.Document) string {
	verdicts, err := s.Check(d)
	require.NoError(t, err)
	assert.Empty(t, verdicts[0].Breaks)
	return strings.Join(verdicts[0].Notes, "\n")
}

func TestWhatWasNotCheckedAndCannotBreakIsNamed(t *testing.T) {
	read := notes(t, service("billing", sender[holding[string]]()), shopWith(t, "receive", withValue("{type: string, format: uuid, javaType: UUID}")))
	assert.Contains(t, read, "field value: not checked: whether it has the format uuid")
	assert.Contains(t, read, "value/javaType is not one of JSON Schema's")

	billing := service("billing", reads(consumer[holding[string]]("take"), consumer[Cancelled]("undo")))
	sent := notes(t, billing, shopWith(t, "send",
		"{payload: {required: [value], properties: {value: {type: string}, unread: {$ref: 'http://127.0.0.1:1/unread.json'}}}}"))
	assert.Contains(t, sent, "not checked: http://127.0.0.1:1/unread.json, which is not a local file")
	assert.Contains(t, sent, "not checked: that it has an id and a type")
	assert.Contains(t, sent, "what billing reads, and no given document sends: topic orders, type Cancelled")
}

func TestAnotherToolsAddressMayHaveThePrefix(t *testing.T) {
	shop := written(t, "asyncapi: 2.0.0\ninfo: {title: shop}\nchannels: {prod-orders: {subscribe: {message: "+withValue("{type: string}")+"}}}")
	billing := service("billing", reader[holding[string]]())
	assert.Contains(t, breaks(t, billing, shop), "nothing was compared, since no type passes between the two: shop sends to prod-orders and reads no topic")
	billing.TopicPrefix = "prod-"
	assert.Empty(t, breaks(t, billing, shop))
}

type weekday uint8

func (weekday) MarshalText() ([]byte, error) { return []byte("monday"), nil }
func (*weekday) UnmarshalText([]byte) error  { return nil }

// Detailed has each kind of field that a document without x-revision describes otherwise.
type Detailed struct {
	valid
	Days    []weekday      `json:"days"`
	Bytes   []byte         `json:"bytes"`
	Ratio   float32        `json:"ratio"`
	Count   int            `json:"count,string"`
	ByYear  map[int]string `json:"byYear"`
	Address netip.Addr     `json:"address"`
	Note    *string        `json:"note,omitempty"`
	Total   int            `json:"total,omitempty"`
}

type wantsTheTotal struct {
	valid
	Total int `json:"total"`
}

func (wantsTheTotal) EventType() string { return "Detailed" }

func TestADocumentFromBeforeRevisionsBreaksNoUnchangedCode(t *testing.T) {
	committed, err := contract.ReadFile("testdata/no-revision.json")
	require.NoError(t, err)
	m := reader[Detailed]()
	m.Emits = []handlers.Emission{handlers.Emits[Detailed]("orders")}

	for _, s := range []contract.Service{service("shop", m), service("billing", m), service("billing", reader[wantsTheTotal]())} {
		notes(t, s, committed)
	}
	assert.Contains(t, notes(t, service("shop", m), committed), "print it again")
	m.Consumers = reader[wantsTheTotal]().Consumers
	assert.Contains(t, breaks(t, service("shop", m), committed), "field total: it is now required")

	plain := service("shop", reader[Placed]())
	text, err := plain.AsyncAPI()
	require.NoError(t, err)
	current, err := plain.Prints(written(t, strings.Replace(string(text), ",\n    \"x-revision\": 2", "", 1)))
	require.NoError(t, err)
	assert.True(t, current, "a document that lacks nothing but its revision is up to date")
}
