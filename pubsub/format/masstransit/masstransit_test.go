package masstransit_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format/internal/formattest"
	"example.com/millrace/pubsub/format/masstransit"
)

type raw = handlertest.Raw

var headers = formattest.Headers

const data = `{"shelfId":"s1","count":3}`

func envelope(id, types string) string {
	return `{"messageId":"` + id + `","correlationId":"c","messageType":[` + types + `],"message":` + data + `}`
}

func TestAnyOfItsTypesMayBeHandled(t *testing.T) {
	t.Parallel()
	s := formattest.Reading(t, "masstransit")
	assert.Equal(t, "a s1 3, b s1 3", s.Twice(
		raw{Body: envelope("a", `"urn:message:Shop.Contracts:Counted"`)},
		raw{Body: envelope("A", `"urn:message:Shop.Contracts:Counted"`)},
		raw{Body: envelope("b", `"urn:message:Shop:Recounted","urn:message:Shop:Events+Counted"`)},
	))
	emitted := s.Deliver("count", raw{Body: envelope("c", `"urn:message:Shop:Counted"`)})
	assert.Equal(t, headers("correlation_id", "c"), s.HeadersOf(emitted[0]))

	s.Ignores("count", raw{Body: envelope("d", `"urn:message:MassTransit:Fault[[Shop:Counted]]"`)})
	assert.Contains(t, s.Parks("count", raw{Body: `{"eventId":"1","type":"Counted"}`}), "no MassTransit envelope")
}

func TestTheEnvelopeIsWritten(t *testing.T) {
	for _, c := range []struct{ topic, eventType, want string }{
		{"out", "Counted", "shop:Counted"},
		{"Shop.Contracts:Counted", "Counted", "Shop.Contracts:Counted"},
		{"out", "Other:Counted", "Other:Counted"},
	} {
		msg, err := formattest.Write(t, masstransit.Format, c.topic, c.eventType, data)
		require.NoError(t, err)
		assert.Equal(t, "application/vnd.masstransit+json", msg.Metadata["content-type"])
		assert.JSONEq(t, `{"messageId":"65169efb-a3a2-5837-ad5b-d1954a92eccd","messageType":["urn:message:`+c.want+`"],
			"message":`+data+`,"sentTime":"2026-01-02T12:00:00.000000Z"}`, string(msg.Payload))
	}
}

func FuzzRead(f *testing.F) {
	formattest.Fuzz(f, masstransit.Format, event.MessageID, envelope("a", `"urn:message:A:B"`))
}
