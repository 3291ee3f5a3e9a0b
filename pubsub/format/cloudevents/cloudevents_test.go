package cloudevents_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/pubsub/format/cloudevents"
	"example.com/millrace/pubsub/format/internal/formattest"
)

type raw = handlertest.Raw

var headers = formattest.Headers

const data = `{"shelfId":"s1","count":3}`

func TestOnlyCloudEventsAreRead(t *testing.T) {
	t.Parallel()
	s := formattest.Reading(t, "cloudevents")
	flat := `{"eventId":"own","type":"Counted","shelfId":"s1","count":3}`
	assert.Equal(t, "/a#1 s1 3", s.Twice(raw{Body: flat, Headers: headers("ce_id", "1", "ce_source", "/a", "ce_type", "Counted")}))
	assert.Contains(t, s.Parks("count", raw{Body: flat}), "no CloudEvent")
}

func TestBothModesAreWritten(t *testing.T) {
	msg, err := formattest.Write(t, cloudevents.Structured, "out", "Counted", data)
	require.NoError(t, err)
	assert.Equal(t, "application/cloudevents+json", msg.Metadata["content-type"])
	assert.JSONEq(t, `{"specversion":"1.0","id":"evt_1","source":"/shop","type":"Counted","time":"2026-01-02T12:00:00.000000Z",
		"partitionkey":"s1","datacontenttype":"application/json","data":`+data+`}`, string(msg.Payload))

	msg, err = formattest.Write(t, cloudevents.Binary, "out", "Counted", data)
	require.NoError(t, err)
	assert.Equal(t, data, string(msg.Payload))
	assert.Subset(t, msg.Metadata, headers("ce_specversion", "1.0", "ce_id", "evt_1", "ce_source", "/shop", "ce_type", "Counted"))
}

func TestTheKitTakesAndReturnsStructsWhateverTheFormat(t *testing.T) {
	t.Parallel()
	s := formattest.New(t, handlers.Module{TopicFormats: map[string]string{"in": "cloudevents", "out": "cloudevents"}})
	assert.Equal(t, []handlertest.Emitted{{Topic: "out", Key: "s1", Type: "Counted", JSON: `{"count":3,"shelfId":"s1"}`}},
		s.CheckRepeatable("count", formattest.Counted{ShelfID: "s1", Count: 3}))
}
