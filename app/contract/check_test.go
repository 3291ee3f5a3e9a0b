package contract_test

import (
	"bytes"
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/contract"
	"example.com/millrace/handlers"
)

type valid struct{}

func (valid) Validate() error { return nil }

// Placed is the event as it was. Each of the others is an edit of it, under the same name.
type Placed struct {
	valid
	ID     string    `json:"id"`
	Amount int64     `json:"amount"`
	Rate   float64   `json:"rate"`
	At     time.Time `json:"at"`
	Lines  []line    `json:"lines"`
}

type line struct {
	SKU string `json:"sku"`
}

// edited is Placed with other types for some of its fields.
type edited[Amount, Rate, At, Lines any] struct {
	placed
	ID     string `json:"id"`
	Amount Amount `json:"amount"`
	Rate   Rate   `json:"rate"`
	At     At     `json:"at"`
	Lines  Lines  `json:"lines"`
}

type (
	same            = edited[int64, float64, time.Time, []line]
	amountAs[T any] = edited[T, float64, time.Time, []line]
	linesAs[T any]  = edited[int64, float64, time.Time, T]
)

type placed struct{ valid }

func (edited[A, R, T, L]) EventType() string { return "Placed" }

type withNote struct {
	Placed
	Note string `json:"note"`
}

type withOptionalNote struct {
	Placed
	Note string `json:"note,omitempty"`
}

type withTotal struct {
	valid
	ID    string    `json:"id"`
	Total int64     `json:"total"`
	Rate  float64   `json:"rate"`
	At    time.Time `json:"at"`
	Lines []line    `json:"lines"`
}

type amountMayBeLeftOut struct {
	Placed
	Amount int64 `json:"amount,omitempty"`
}

type onlyTheID struct {
	valid
	Id string //nolint:revive // Its spelling is the point.
}

func (withNote) EventType() string           { return "Placed" }
func (withOptionalNote) EventType() string   { return "Placed" }
func (withTotal) EventType() string          { return "Placed" }
func (amountMayBeLeftOut) EventType() string { return "Placed" }
func (onlyTheID) EventType() string          { return "Placed" }

type Created struct{ Placed }

type Cancelled struct{ valid }

func sends(emissions ...handlers.Emission) handlers.Module {
	return handlers.Module{Name: "m", Emits: emissions}
}

func sender[E handlers.Event]() handlers.Module { return sends(handlers.Emits[E]("orders")) }

func consumer[E handlers.Event](name string, options ...handlers.Option[E]) handlers.Consumer {
	return handlers.Plain(name, "orders", func(context.Context, *handlers.Tx, E) error { return nil }, options...)
}

func reads(consumers ...handlers.Consumer) handlers.Module {
	return handlers.Module{Name: "m", Consumers: consumers}
}

func reader[E handlers.Event]() handlers.Module { return reads(consumer[E]("take")) }

func inFormat(format string, m handlers.Module) handlers.Module {
	m.TopicFormats = map[string]string{"orders": format}
	return m
}

func service(name string, m handlers.Module) contract.Service {
	return contract.Service{Name: name, Modules: []handlers.Module{m}, Formats: m.TopicFormats}
}

func document(t *testing.T, describe func() ([]byte, error)) contract.Document {
	text, err := describe()
	require.NoError(t, err)
	d, err := contract.Read(bytes.NewReader(text))
	require.NoError(t, err)
	return d
}

func breaks(t *testing.T, s contract.Service, documents ...contract.Document) string {
	verdicts, err := s.Check(documents...)
	require.NoError(t, err)
	return strings.Join(verdicts[0].Breaks, "\n")
}

const (
	about          = "topic orders, type Placed"
	newAndRequired = "it is new, and required; give it omitempty, or make it a pointer"
)

func TestEachEditGetsItsVerdict(t *testing.T) {
	byID := sends(handlers.EmitsBy("orders", func(e Placed) string { return e.ID }))
	byAmount := sends(handlers.EmitsBy("orders", func(e Placed) string { return e.Lines[0].SKU }))
	sent, read := sender[Placed](), reader[Placed]()
	for name, c := range map[string]struct {
		before, after handlers.Module
		want          string
	}{
		"rename a struct and keep its name": {sent, sender[same](), ""},
		"send another field":                {sent, sender[withNote](), ""},
		"send another type":                 {sent, sends(handlers.Emits[Placed]("orders"), handlers.Emits[Cancelled]("orders")), ""},
		"send a smaller integer":            {sent, sender[amountAs[int32]](), ""},
		"send an integer for a number":      {sent, sender[edited[int64, int, time.Time, []line]](), ""},
		"declare the ordering key":          {sent, byID, ""},
		"name the flat format":              {sent, inFormat("flat", sent), ""},
		"read an optional field":            {read, reader[withOptionalNote](), ""},
		"read a number for an integer":      {read, reader[amountAs[float64]](), ""},
		"read a date as a string":           {read, reader[edited[int64, float64, string, []line]](), ""},
		"rename a consumer":                 {read, reads(consumer[Placed]("receive")), ""},
		"read a second name":                {read, reads(consumer("take", handlers.Types[Created]("Created", "Placed"))), ""},

		"rename a sent struct":         {sent, sender[Created](), about + ": it is no longer sent"},
		"send to another topic":        {sent, sends(handlers.Emits[Placed]("purchases")), about + ": it is no longer sent"},
		"rename a sent field":          {sent, sender[withTotal](), about + ", field amount: it is gone, or renamed"},
		"stop sending a field":         {sender[withNote](), sent, about + ", field note: it is gone, or renamed"},
		"send a string for an integer": {sent, sender[amountAs[string]](), about + ", field amount: it was integer, and is now string"},
		"send a number for an integer": {sent, sender[amountAs[float64]](), about + ", field amount: it was integer, and is now number"},
		"send a pointer":               {sent, sender[amountAs[*int64]](), about + ", field amount: it may now be null"},
		"leave an empty field out":     {sent, sender[amountMayBeLeftOut](), about + ", field amount: it may now be left out"},
		"send one for a list":          {sent, sender[linesAs[line]](), about + ", field lines: it was array, and is now object"},
		"rename a field in a list":     {sent, sender[linesAs[[]struct{ Code string }]](), about + ", field lines[].sku: it is gone, or renamed"},
		"send a string for a date":     {sent, sender[edited[int64, float64, string, []line]](), about + ", field at: it was date-time, and is now string"},
		"change the ordering key":      {byID, byAmount, about + ": its ordering key was {id}, and is now {lines.0.sku}"},
		"send another format":          {sent, inFormat("cloudevents", sent), about + ": its format was default, and is now cloudevents"},
		"rename a read struct":         {read, reader[Created](), about + ": it is no longer read"},
		"rename a read field":          {read, reader[withTotal](), about + ", field amount: it is gone, or renamed\n" + about + ", field total: " + newAndRequired},
		"read another field":           {read, reader[withNote](), about + ", field note: " + newAndRequired},
		"read an integer for a number": {read, reader[edited[int64, int, time.Time, []line]](), about + ", field rate: it was number, and is now integer"},
		"read another format":          {read, inFormat("masstransit", read), about + ": its format was default, and is now masstransit"},
		"change one of two readers": {
			reads(consumer[Placed]("a"), consumer[Placed]("b")), reads(consumer[Placed]("a"), consumer[amountAs[bool]]("b")),
			about + ", field amount: it was integer, and is now boolean",
		},
		"rename a field in an envelope": {
			inFormat("cloudevents", sent), inFormat("cloudevents", sender[withTotal]()), about + ", field amount: it is gone, or renamed",
		},
	} {
		t.Run(name, func(t *testing.T) {
			assert.Equal(t, c.want, breaks(t, service("shop", c.after), document(t, service("shop", c.before).AsyncAPI)))
		})
	}
}

func TestWhatOneServiceSendsMustFitWhatTheOtherReads(t *testing.T) {
	sent, read := sender[Placed](), reader[Placed]()
	for name, c := range map[string]struct {
		shop, billing handlers.Module
		want          string
	}{
		"the same struct":             {sent, read, ""},
		"fewer fields in other case":  {sent, reader[onlyTheID](), ""},
		"an optional field not sent":  {sent, reader[withOptionalNote](), ""},
		"a type that is not read":     {sends(handlers.Emits[Placed]("orders"), handlers.Emits[Cancelled]("orders")), read, ""},
		"a former name is still read": {sender[Created](), reads(consumer("take", handlers.Types[Placed]("Created", "Placed"))), ""},
		"an ignored type":             {sender[Cancelled](), reads(consumer[Placed]("take").With(handlers.Options{Ignore: []string{"Cancelled"}})), ""},
		"CloudEvents by default":      {inFormat("cloudevents", sent), read, ""},

		"a field not sent":     {sent, reader[withNote](), about + ", field note: billing reads it, but shop does not send it"},
		"another kind":         {sender[amountAs[string]](), read, about + ", field amount: shop sends string, and billing reads integer"},
		"deep in a list":       {sender[linesAs[[]struct{ SKU int }]](), read, about + ", field lines[].sku: shop sends integer, and billing reads string"},
		"a renamed type":       {sender[Created](), read, about + ": billing reads it, but shop does not send it, and sends Created"},
		"a format that is off": {inFormat("masstransit", sent), read, about + ": shop sends the format masstransit, and billing reads default"},
	} {
		t.Run(name, func(t *testing.T) {
			shop, billing := service("shop", c.shop), service("billing", c.billing)
			assert.Equal(t, c.want, breaks(t, shop, document(t, billing.AsyncAPI)))
			assert.Equal(t, c.want, breaks(t, billing, document(t, shop.AsyncAPI)))
		})
	}
}

func TestASecondProducersDocumentAccountsForItsTypes(t *testing.T) {
	billing := service("billing", reader[Placed]())
	returns, shop := document(t, service("returns", sender[Cancelled]()).AsyncAPI), document(t, service("shop", sender[Placed]()).AsyncAPI)
	assert.NotEmpty(t, breaks(t, billing, returns))
	assert.Empty(t, breaks(t, billing, returns, shop))
}

func post[In handlers.Event, Out any](path string) contract.Service {
	handle := func(context.Context, *handlers.Tx, *http.Request, In) (out Out, _ error) { return out, nil }
	return service("shop", handlers.Module{Name: "m", Routes: []handlers.Route{handlers.Post(path, handle)}})
}

func TestEachEditOfARouteGetsItsVerdict(t *testing.T) {
	before := document(t, post[Placed, Placed]("/shops/{id}/orders").OpenAPI)
	const route = "route POST /shops/{}/orders, "
	assert.Empty(t, breaks(t, post[withOptionalNote, handlers.Reply[withNote]]("/shops/{shop}/orders"), before))
	assert.Equal(t, route+"request, field amount: it is gone, or renamed\n"+route+"request, field total: "+newAndRequired,
		breaks(t, post[withTotal, Placed]("/shops/{id}/orders"), before))
	assert.Equal(t, route+"answer: it is gone, or renamed\n"+route+"answer: its status was 201, and is now 204",
		breaks(t, post[Placed, handlers.NoBody]("/shops/{id}/orders"), before))
	assert.Contains(t, breaks(t, post[Placed, Placed]("/orders"), before), route+"request: it is no longer read")
}

func TestAFileThatIsNoContractIsRefused(t *testing.T) {
	const head = "asyncapi: 3.0.0\ninfo: {title: shop}\n"
	for text, cause := range map[string]string{
		"":                           "it is empty",
		"[1]":                        `it has no field "asyncapi"`,
		`{"asyncapi":"3.0.0"}`:       "it has no #/info/title",
		"asyncapi: 1.2.0":            "it is AsyncAPI 1.2.0, and only versions 2 and 3 are read",
		"openapi: 3.1.0":             "give its AsyncAPI document",
		"{\n\"a\": 1,\n\"b\": [1,\n": "it is neither JSON nor YAML: line 3",
		head + "info: {}":            `line 3: mapping key "info" already defined at line 2`,
		head + "---\n" + head:        "line 3: a second document begins",
		head + "x: .inf":             "JSON cannot hold",
		head + "operations: [1]":     "the value at #/operations must be an object",

		head + "operations: {a: {action: take}}":                               "the value at #/operations/a/action must be send or receive",
		head + "operations: {a: {action: send}}":                               "there is no channel at #/operations/a/channel",
		head + "operations: {a: {$ref: '#/operations/a'}}":                     "the reference at #/operations/a leads back to itself",
		head + "operations: {a: {action: send, channel: {$ref: '#/nowhere'}}}": `"#/nowhere" at #/operations/a/channel was not followed: there is nothing`,
	} {
		_, err := contract.Read(strings.NewReader(text))
		assert.ErrorContains(t, err, cause)
	}
}
