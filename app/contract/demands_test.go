package contract_test

import (
	"context"
	"encoding/json"
	"net/http"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/app/contract"
	"example.com/millrace/handlers"
)

// holding is an event, or a request, with one field.
type holding[T any] struct {
	valid
	Value T `json:"value"`
}

func (holding[T]) EventType() string { return "Placed" }

type (
	optional[T any] struct {
		N T `json:"n,omitempty"`
	}
	required[T any] struct {
		N T `json:"n"`
	}
	quoted[T int | int8 | int64] struct {
		N T `json:"n,string"`
	}
)

// anyCase reads itself, so nobody can tell what it takes.
type anyCase string

func (*anyCase) UnmarshalJSON([]byte) error { return nil }

// edit has the earlier documents and the present services, for a consumer and for a route, of a field that goes from one type to another.
type edit struct{ readBefore, readAfter, postBefore, postAfter contract.Service }

func from[Before, After any]() edit {
	return edit{
		service("shop", reader[holding[Before]]()), service("shop", reader[holding[After]]()),
		post[holding[Before], Placed]("/orders"), post[holding[After], Placed]("/orders"),
	}
}

func TestWhateverAsksMoreOfAClientOrAProducerIsABreak(t *testing.T) {
	for name, c := range map[string]struct {
		edit
		want string
	}{
		"a required field is added":      {from[struct{}, required[string]](), "field value.n: it is new, and required"},
		"one is added in a list":         {from[[]struct{}, []required[string]](), "field value[].n: it is new, and required"},
		"one is added in a map":          {from[map[string]struct{}, map[string]required[string]](), "field value.*.n: it is new, and required"},
		"omitempty is dropped":           {from[optional[int], required[int]](), "field value.n: it is now required"},
		"a pointer becomes a value":      {from[*int, int](), "field value: it is now required"},
		"null is dropped from a list":    {from[[]*int, []int](), "field value[]: it may no longer be null"},
		"int64 to int32":                 {from[int64, int32](), "it was integer, and is now integer from -2147483648 to 2147483647"},
		"int16 to int8":                  {from[int16, int8](), "it was integer from -32768 to 32767, and is now integer from -128 to 127"},
		"int to uint":                    {from[int, uint](), "it was integer, and is now integer from 0"},
		"uint64 to int64":                {from[uint64, int64](), "it was integer from 0, and is now integer"},
		"uint8 to int8":                  {from[uint8, int8](), "it was integer from 0 to 255, and is now integer from -128 to 127"},
		"float64 to float32":             {from[float64, float32](), "it was number, and is now float"},
		"a slice to an array":            {from[[]int, [2]int](), "and is now array of length 2"},
		"any value to a string":          {from[any, string](), "it was any value, and is now string"},
		"a map of anything to a struct":  {from[map[string]any, *optional[int]](), "field value.n: it was any value, and is now integer"},
		"a string to bytes":              {from[*string, []byte](), "it was string, and is now string in base64"},
		"a string to a quoted integer":   {from[required[string], quoted[int]](), "field value.n: it was string, and is now string that holds integer"},
		"a quoted integer gets narrower": {from[quoted[int64], quoted[int8]](), "and is now string that holds integer from -128 to 127"},
		"a map's keys become integers":   {from[map[string]int, map[int]int](), "field value.(key): it was string, and is now string that holds integer"},
		"a string to a parsed text":      {from[string, netip.Addr](), "field value: it is now read by its type's own method"},
		"a string to a type's own JSON":  {from[string, anyCase](), "field value: it is now read by its type's own method"},

		"an optional field is added":  {from[struct{}, optional[string]](), ""},
		"a pointer is added":          {from[struct{}, required[*string]](), ""},
		"a field becomes optional":    {from[required[int], optional[int]](), ""},
		"int32 to int64":              {from[int32, int64](), ""},
		"uint32 to int64":             {from[uint32, int64](), ""},
		"float32 to float64":          {from[float32, float64](), ""},
		"a quoted integer gets wider": {from[quoted[int8], quoted[int64]](), ""},
		"an array to a slice":         {from[[2]int, []int](), ""},
		"a struct to a map":           {from[required[int], map[string]int](), ""},
		"a struct to raw JSON":        {from[required[int], json.RawMessage](), ""},
		"a parsed text to a string":   {from[netip.Addr, string](), ""},
		"a parsed text stays":         {from[netip.Addr, netip.Addr](), ""},
		"a date stays":                {from[time.Time, *time.Time](), ""},
	} {
		t.Run(name, func(t *testing.T) {
			for _, got := range []string{
				breaks(t, c.readAfter, document(t, c.readBefore.AsyncAPI)),
				breaks(t, c.postAfter, document(t, c.postBefore.OpenAPI)),
			} {
				assert.Contains(t, got, c.want)
				assert.Equal(t, c.want == "", got == "", got)
			}
		})
	}
}

func TestARouteThatAsksMoreIsABreak(t *testing.T) {
	serving := func(r handlers.Route) contract.Service {
		return service("shop", handlers.Module{Name: "m", Routes: []handlers.Route{r}})
	}
	handle := func(context.Context, *handlers.Tx, *http.Request, Placed) (none handlers.NoBody, _ error) {
		return none, nil
	}
	private := serving(handlers.Post("/orders", handle))
	public := serving(handlers.Post("/orders", handle).With(handlers.RouteOptions{NoAPIToken: true}))
	webhook := serving(handlers.Webhook("/orders",
		func(*http.Request, []byte) (string, error) { return "", nil },
		func(context.Context, *handlers.Tx, *http.Request, Placed) error { return nil }))

	for want, c := range map[string]struct{ before, after contract.Service }{
		"request: it now needs a token":                    {public, private},
		"request: it now needs the header Idempotency-Key": {webhook, public},
		"request: it now needs a signature":                {public, webhook},
		"request: it now needs the host shop.test":         {private, serving(handlers.Post("shop.test/orders", handle))},
		"request: it now needs a body":                     {post[handlers.NoBody, handlers.NoBody]("/orders"), private},
		"answer: its status was 204, and is now 201":       {private, post[Placed, Placed]("/orders")},
	} {
		assert.Contains(t, breaks(t, c.after, document(t, c.before.OpenAPI)), "route POST /orders, "+want)
	}
	files := document(t, post[Placed, Placed]("/files/{path...}").OpenAPI)
	assert.Contains(t, breaks(t, post[Placed, Placed]("/files/{name}"), files), "it no longer serves the paths below its own")
	assert.Empty(t, breaks(t, public, document(t, private.OpenAPI)))
}

func TestSendingMoreThanAReaderTakesIsABreak(t *testing.T) {
	narrow, wide := service("shop", sender[holding[int32]]()), service("shop", sender[holding[int64]]())
	assert.Contains(t, breaks(t, wide, document(t, narrow.AsyncAPI)), "it was integer from -2147483648 to 2147483647, and is now integer")

	for want, c := range map[string]struct{ shop, billing handlers.Module }{
		"shop sends integer, and billing reads integer from 0 to 255": {sender[holding[int]](), reader[holding[uint8]]()},
		"shop sends any value, and billing reads integer":             {sender[holding[any]](), reader[holding[int]]()},
		"billing requires it, but shop may leave it out":              {sender[holding[optional[int]]](), reader[holding[required[int]]]()},
		"shop may send null, and billing does not take that":          {sender[holding[*int]](), reader[holding[int]]()},
	} {
		assert.Contains(t, breaks(t, service("shop", c.shop), document(t, service("billing", c.billing).AsyncAPI)), want)
	}
	nullForOptional := service("billing", reader[holding[optional[int]]]())
	assert.Empty(t, breaks(t, service("shop", sender[holding[required[*int]]]()), document(t, nullForOptional.AsyncAPI)))
}

func TestATopicThatWasRenamedIsNotOK(t *testing.T) {
	billing := service("billing", reads(consumer[Placed]("take"),
		handlers.Plain("undo", "returns", func(context.Context, *handlers.Tx, Cancelled) error { return nil })))
	const moved = about + ": billing reads it, but shop sends it to the topic purchases"

	alone := service("shop", sends(handlers.Emits[Placed]("purchases")))
	besideAnother := service("shop", sends(handlers.Emits[Placed]("purchases"), handlers.Emits[Cancelled]("returns")))
	for _, shop := range []contract.Service{alone, besideAnother} {
		assert.Contains(t, breaks(t, billing, document(t, shop.AsyncAPI)), moved)
		assert.Contains(t, breaks(t, shop, document(t, billing.AsyncAPI)), moved)
	}

	stranger := service("shop", sends(handlers.Emits[Created]("purchases")))
	assert.Contains(t, breaks(t, billing, document(t, stranger.AsyncAPI)), "nothing was compared")
}
