package contract_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/contract"
	"example.com/millrace/handlers"
)

func written(t *testing.T, text string) contract.Document {
	return document(t, func() ([]byte, error) { return []byte(text), nil })
}

// shopWith is another tool's document of a service that sends, or receives, one message on the topic orders.
func shopWith(t *testing.T, action, message string) contract.Document {
	return written(t, fmt.Sprintf(`
asyncapi: 3.0.0
info: {title: shop}
channels: {orders: {address: orders, messages: {Placed: %s}}}
operations: {it: {action: %s, channel: {$ref: '#/channels/orders'}}}
components:
  schemas:
    text: {type: string}
    endless: {properties: {a: {$ref: '#/components/schemas/endless'}, b: {$ref: '#/components/schemas/endless'}}}
    loop: {$ref: '#/components/schemas/loop'}
`, message, action))
}

func withValue(schema string) string {
	return "{payload: {type: object, required: [value], properties: {value: " + schema + "}}}"
}

func assertBreak(t *testing.T, want, got string) {
	t.Helper()
	assert.Contains(t, got, want)
	assert.Equal(t, want == "", got == "", got)
}

func TestAsyncAPI2And3AreComparedInBothDirections(t *testing.T) {
	t.Chdir("testdata")
	billing := func(takes handlers.Module, returns handlers.Emission) contract.Service {
		takes.Emits = []handlers.Emission{returns}
		return service("billing", takes)
	}
	small, large := handlers.Emits[holding[int16]]("returns"), handlers.Emits[holding[int64]]("returns")
	for _, path := range []string{"version2.yaml", "version3.yaml"} {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		shop := written(t, "\ufeff"+strings.ReplaceAll(string(text), "\n", "\r\n"))

		verdicts, err := billing(reader[holding[int32]](), small).Check(shop)
		require.NoError(t, err)
		assert.Empty(t, verdicts[0].Breaks, path)
		assert.Equal(t, "types sent to shop: 1, and read from it: 1; fields compared: 2", verdicts[0].Compared)

		assert.Equal(t, about+", field value: shop sends integer from -2147483648 to 2147483647, and billing reads string",
			breaks(t, billing(reader[holding[string]](), small), shop))
		assert.Equal(t, "topic returns, type Placed, field value: billing sends integer, and shop reads integer from -2147483648 to 2147483647",
			breaks(t, billing(reader[holding[int32]](), large), shop))
	}
}

func TestWhatAnotherToolsSchemaAllowsMustFitTheStruct(t *testing.T) {
	text, number := reader[holding[string]](), reader[holding[int]]()
	for _, c := range []struct {
		sent   string
		reader handlers.Module
		want   string
	}{
		{"{$ref: '#/components/schemas/text'}", text, ""},
		{"{$ref: '#/components/schemas/text'}", number, "shop sends string, and billing reads integer"},
		{"{type: integer}", number, ""},
		{"{type: integer, minimum: 0, exclusiveMaximum: 256}", reader[holding[uint8]](), ""},
		{"{type: integer, minimum: 0, maximum: 256}", reader[holding[uint8]](), "shop sends integer from 0 to 256"},
		{"{type: integer, format: uint64}", number, "shop sends integer from 0"},
		{"{enum: [1, 2]}", reader[holding[int8]](), ""},
		{"{enum: [1, two]}", number, `shop sends 1 or "two"`},
		{"{oneOf: [{type: integer}, {type: string}]}", number, "shop sends integer or string"},
		{"{allOf: [{type: [integer, string]}, {type: string}]}", text, ""},
		{"{type: string, nullable: true}", text, "shop may send null"},
		{"{type: [string, null]}", reader[holding[*string]](), ""},
		{"{type: string, format: date}", reader[holding[time.Time]](), "billing reads date-time"},
		{"{type: string, format: byte}", reader[holding[[]byte]](), ""},
		{"{type: array, items: [{type: integer}], additionalItems: false}", reader[holding[[]int]](), ""},
		{"{type: array, items: [{type: integer}]}", reader[holding[[]int]](), "field value[]: shop sends any value"},
		{"{properties: {n: {type: integer}}}", reader[holding[required[int]]](), "billing requires it, but shop may leave it out"},
		{"{properties: {other: {}}}", reader[holding[optional[int]]](), "field value: not checked: none of the fields"},
		{"{type: object}", reader[holding[optional[int]]](), "field value.n: shop sends any value"},
		{"{additionalProperties: false, patternProperties: {'^n': {type: string}}}", reader[holding[map[string]int]](), "field value.*: shop sends string"},
		{"{definitions: {n: {type: integer}}, $ref: '#/definitions/n'}", number, ""},
		{"{$ref: '#/components/schemas/endless'}", reader[holding[any]](), ""},
		{"{$ref: '#/components/schemas/loop'}", text, "not checked: the reference at #/components/schemas/loop leads back to itself"},
		{"{$ref: '#/nowhere'}", text, `field value: not checked: the reference "#/nowhere" at #/channels/orders/messages/Placed/payload/properties/value`},
		{"{$ref: 'missing.yaml'}", text, "missing.yaml: no such file"},
		{"{$ref: 'http://127.0.0.1:1/value.json'}", text, "it is not a local file, and is never fetched"},
		{"{type: text}", text, "not checked: the value at #/channels/orders/messages/Placed/payload/properties/value/type is not one that type takes"},
	} {
		t.Run(c.sent, func(t *testing.T) {
			assertBreak(t, c.want, breaks(t, service("billing", c.reader), shopWith(t, "send", withValue(c.sent))))
		})
	}
}

func TestWhatTheStructSendsMustFitAnotherToolsSchema(t *testing.T) {
	text, number := sender[holding[string]](), sender[holding[uint8]]()
	for _, c := range []struct {
		read   string
		sender handlers.Module
		want   string
	}{
		{"{type: string, description: Any., x-note: 1}", text, ""},
		{"{type: string, maxLength: 5}", text, "billing sends string, and shop reads string of length to 5"},
		{"{type: string, pattern: '^a'}", text, "shop reads string that matches ^a"},
		{"{enum: [a, b]}", text, `shop reads "a" or "b"`},
		{"{type: number, minimum: 0}", number, ""},
		{"{type: number, exclusiveMinimum: 0}", number, "shop reads number above 0"},
		{"{type: number, minimum: 0, exclusiveMinimum: true}", number, "above 0"},
		{"{multipleOf: 0.01}", number, ""},
		{"{type: integer, multipleOf: 2}", number, "in steps of 2"},
		{"{oneOf: [{type: integer}, {type: string}]}", number, ""},
		{"{oneOf: [{type: integer}, {type: number}]}", number, "not checked: what is sent may fit more than one"},
		{"{not: {type: string}}", number, ""},
		{"{not: {const: a}}", text, "not checked"},
		{"{if: {minimum: 1}, then: {maximum: 9}}", number, "not checked: the keyword at #/channels/orders/messages/Placed/payload/properties/value/if"},
		{"{type: array}", sender[holding[[]int]](), "billing may send null"},
		{"{type: array, uniqueItems: true}", sender[holding[[2]int]](), "with no item twice"},
		{"{properties: {n: {type: array}}}", sender[holding[optional[[]int]]](), ""},
		{"{properties: {N: {}}, required: [N]}", sender[holding[required[int]]](), "field value.N: shop reads it, but billing does not send it"},
		{"{additionalProperties: false}", sender[holding[required[int]]](), "field value.n: billing may send it, but shop does not allow it"},
		{"{$ref: '#/components/schemas/endless'}", sender[holding[any]](), "not checked: the comparison does not come to an end"},
	} {
		t.Run(c.read, func(t *testing.T) {
			assertBreak(t, c.want, breaks(t, service("billing", c.sender), shopWith(t, "receive", withValue(c.read))))
		})
	}
}

type withItsID struct {
	valid
	EventID string `json:"eventId"`
}

func (withItsID) EventType() string { return "Placed" }

func TestAnotherToolsMessageIsKnownByWhatTravels(t *testing.T) {
	const (
		value      = "value: {type: string}"
		placed     = "{required: [type, value], properties: {type: {const: Placed}, " + value + "}}"
		cancelled  = "{required: [type, why], properties: {type: {const: Cancelled}, why: {type: string}}}"
		cloudEvent = "{payload: {required: [specversion, time], properties: {specversion: {const: '1.0'}, time: {}, type: {const: Placed}, " +
			"data: {required: [value], properties: {" + value + "}}}}}"
	)
	takes, emits := reader[holding[string]](), sender[holding[string]]()
	own := handlers.Module{Name: "m", Consumers: []handlers.Consumer{
		handlers.Plain("take", "orders", func(context.Context, *handlers.Tx, holding[string]) error { return nil }),
	}, TopicFormats: map[string]string{"orders": "stripe"}}
	for name, c := range map[string]struct {
		action, message string
		billing         handlers.Module
		want            string
	}{
		"one of two is sent":    {"send", "{name: Any, payload: {oneOf: [" + placed + ", " + cancelled + "]}}", takes, ""},
		"one of two is read":    {"receive", "{payload: {oneOf: [" + placed + ", " + cancelled + "]}}", emits, ""},
		"a label that misleads": {"send", "{payload: " + cancelled + "}", takes, "billing reads it, but shop does not send it, and sends Cancelled"},
		"a class in a header": {
			"send", "{name: Any, headers: {properties: {__TypeId__: {const: com.shop.Placed}}}, payload: {required: [value], properties: {" + value + "}}}", takes, "",
		},
		"a class in the payload":   {"send", "{payload: " + strings.Replace(placed, "Placed", "com.shop.Placed", 1) + "}", takes, "and sends com.shop.Placed"},
		"a CloudEvent is sent":     {"send", cloudEvent, takes, ""},
		"its data does not fit":    {"send", cloudEvent, reader[holding[int]](), "field value: shop sends string"},
		"a CloudEvent is read":     {"receive", cloudEvent, inFormat("cloudevents", emits), ""},
		"and a flat event is sent": {"receive", cloudEvent, emits, "billing sends the format default, and shop reads cloudevents"},
		"the envelope is refused":  {"receive", "{payload: {additionalProperties: false, properties: {" + value + "}}}", emits, "field eventId: billing may send it"},
		"a header is required":     {"receive", "{headers: {required: [tenant]}, payload: " + placed + "}", emits, "field (headers).tenant: not checked"},
		"XML":                      {"send", "{contentType: text/xml, payload: " + placed + "}", takes, "shop sends text/xml, and billing reads application/json"},
		"Avro": {
			"send", "{payload: {schemaFormat: 'application/vnd.apache.avro;version=1.9.0', schema: {type: record}}}", takes,
			"not checked: the schema at #/channels/orders/messages/Placed/payload/schema is in the format application/vnd.apache.avro",
		},
		"an id that is a number": {"send", "{payload: {required: [eventId], properties: {eventId: {type: integer}}}}", reader[withItsID](), "field eventId: shop sends integer"},
		"no payload is sent":     {"send", "{}", takes, "has no payload"},
		"no payload is read":     {"receive", "{}", emits, "has no payload"},
		"a format of our own":    {"send", withValue("{type: string}"), own, "not checked: the format stripe"},
		"both only send":         {"send", withValue("{type: string}"), emits, "nothing was compared"},
	} {
		t.Run(name, func(t *testing.T) {
			assertBreak(t, c.want, breaks(t, service("billing", c.billing), shopWith(t, c.action, c.message)))
		})
	}
}

func TestAPrintedSchemaThatIsMovedBehindAReferenceIsStillCompared(t *testing.T) {
	text, err := service("shop", sender[holding[string]]()).AsyncAPI()
	require.NoError(t, err)
	moved := strings.Replace(string(text), `"value": {`, `"value": {"$ref": "#/x-text"}, "other": {`, 1)
	shop := written(t, strings.Replace(moved, "{", `{"x-text": {"type": "string"},`, 1))
	assert.Contains(t, breaks(t, service("billing", reader[holding[int]]()), shop), "field value: shop sends string, and billing reads integer")
}
