package debezium_test

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/pubsub/format/debezium"
	"example.com/millrace/pubsub/format/internal/formattest"
)

type raw = handlertest.Raw

var headers = formattest.Headers

const data = `{"shelfId":"s1","count":3}`

func withSchema(payload string) string {
	return `{"schema":{"type":"string"},"payload":` + payload + `}`
}

func TestEveryWrappingIsOneEvent(t *testing.T) {
	t.Parallel()
	s := formattest.Reading(t, "debezium")
	for n, c := range []struct{ body, typeHeader string }{
		{data, "Counted"},
		{data, `"Counted"`},
		{strconv.Quote(data), "org.example.Counted"},
		{withSchema(data), withSchema(`"Counted"`)},
		{withSchema(strconv.Quote(data)), "Counted"},
		{`{"type":"Counted","eventId":"not this","shelfId":"s1","count":3}`, ""},
		{`{"type":"bonus","payload":{"note":"own"},"shelfId":"s1","count":3}`, "Counted"},
		{`{"payload":` + strconv.Quote(data) + `,"eventType":"Counted"}`, ""},
		{withSchema(`{"payload":` + data + `,"type":"Counted"}`), ""},
	} {
		id := strconv.Itoa(n)
		assert.Equal(t, id+" s1 3", s.Twice(
			raw{Body: c.body, Headers: headers("id", id, "eventType", c.typeHeader)},
			raw{Body: data, Headers: headers("id", withSchema(strconv.Quote(id)), "type", "Counted")},
		), c.body)
	}
}

func TestTombstonesAreCountedAndMistakesAreNamed(t *testing.T) {
	t.Parallel()
	s := formattest.Reading(t, "debezium")
	for _, body := range []string{"", "null", `{"schema":null,"payload":null}`} {
		s.Ignores("count", raw{Key: "s1", Body: body})
	}
	assert.Contains(t, s.Parks("count", raw{Body: data, Headers: headers("id", "1")}), "additional.placement")
	assert.Contains(t, s.Parks("count", raw{Body: `{"op":"c","source":{},"after":{}}`}), "EventRouter")
	assert.Contains(t, s.Parks("count", raw{Body: "\"{\\\"shelfId\\\":\\\"\xe9\\\"}\"", Headers: headers("id", "1", "type", "Counted")}), "not UTF-8")

	writing := formattest.New(t, handlers.Module{TopicFormats: map[string]string{"out": "debezium"}})
	assert.Contains(t, writing.Parks("count", formattest.Counted{ShelfID: "s1"}), "can only be read")
}

func FuzzRead(f *testing.F) {
	formattest.Fuzz(f, debezium.Format, "eventType", data, withSchema(strconv.Quote(data)), `{"payload":{},"type":"T"}`)
}
