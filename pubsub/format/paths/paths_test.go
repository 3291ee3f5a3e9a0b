package paths_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format/internal/formattest"
	"example.com/millrace/pubsub/format/paths"
)

type raw = handlertest.Raw

var headers = formattest.Headers

const data = `{"shelfId":"s1","count":3}`

var stripe = paths.Format("stripe", paths.Paths{ID: "id", Type: "type", Date: "created", Data: "data.object"})

func ExampleFormat() {
	body := `{"id":"evt_1","type":"invoice.paid","created":1767355200,"data":{"object":{"total":500}}}`
	e, err := stripe.Decode(context.Background(), message.NewMessage("", []byte(body)), event.Everything)
	fmt.Println(e.ID, e.Type, e.OccurredAt.UTC(), string(e.Data), err)
	// Output: evt_1 invoice.paid 2026-01-02 12:00:00 +0000 UTC {"total":500} <nil>
}

func reading(t *testing.T, f event.Format) formattest.Service {
	return formattest.New(t, handlers.Module{Formats: []event.Format{f}, TopicFormats: map[string]string{"in": f.Name}})
}

func TestPathsIntoTheBody(t *testing.T) {
	t.Parallel()
	s := reading(t, stripe)
	assert.Equal(t, "9007199254740993 s1 3", s.Twice(raw{Body: `{"id":9007199254740993,"type":"Counted","data":{"object":` + data + `}}`}))
	for body, cause := range map[string]string{
		`{"id":"1"}`:                  `no type at "type"`,
		`{"id":"1","type":"Counted"}`: `no data at "data.object"`,
		`{"id":{},"type":"Counted","data":{"object":{}}}`: "string or a whole number",
		`{"a":` + strings.Repeat("[", 100_000):            "not valid JSON",
	} {
		assert.Contains(t, s.Parks("count", raw{Body: body}), cause)
	}
}

func TestPathsIntoTheHeaders(t *testing.T) {
	t.Parallel()
	s := reading(t, paths.Format("cap", paths.Paths{ID: "header:cap-msg-id", Type: "header:cap-msg-name"}))
	assert.Equal(t, "7 s1 3", s.Twice(raw{Body: data, Headers: headers("cap-msg-id", "7", "cap-msg-name", "Counted")}))
}

func FuzzRead(f *testing.F) {
	formattest.Fuzz(f, stripe, "id", `{"id":"1","type":"T","created":1,"data":{"object":{}}}`)
}
