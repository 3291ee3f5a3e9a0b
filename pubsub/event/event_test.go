package event_test

import (
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/pubsub/event"
)

func read(body string, headers message.Metadata) (event.Envelope, error) {
	return event.Read(&message.Message{UUID: headers["uuid"], Payload: []byte(body), Metadata: headers})
}

func TestWhereTheIDComesFrom(t *testing.T) {
	all := message.Metadata{"ce_id": "cloud", event.MessageID: "amqp", "uuid": "watermill"}
	for _, c := range []struct {
		body    string
		headers message.Metadata
		want    string
	}{
		{`{"type":"T","eventId":"body"}`, all, "body"},
		{"\ufeff {\"Type\":\"T\",\"EventID\":\"body\"}\r\n", nil, "body"},
		{`{"type":"T","eventId":"\u0061"}`, nil, "a"},
		{`{"type":"T","eventId":12345678901234567890123}`, nil, "12345678901234567890123"},
		{`{"type":"T","eventId":null}`, all, "cloud"},
		{`{"type":"T","eventId":" "}`, all, "cloud"},
		{`{"type":"T"}`, message.Metadata{"cloudEvents:id": "1", "cloudEvents:source": "a#b"}, "a%23b#1"},
		{`{"type":"T"}`, message.Metadata{event.MessageID: "amqp", "uuid": "watermill"}, "amqp"},
		{`{"type":"T"}`, message.Metadata{"uuid": "watermill"}, "watermill"},
		{`{"type":"T","inner":{"eventId":"no"}}`, nil, ""},
	} {
		e, err := read(c.body, c.headers)
		require.NoError(t, err, c.body)
		assert.Equal(t, event.Envelope{ID: c.want, Type: "T"}, e, c.body)
	}
}

func TestAnUnreadableBodyNamesItsCause(t *testing.T) {
	for body, cause := range map[string]string{
		"":                                    "empty",
		"null":                                "not a JSON object",
		`[{"type":"T"}]`:                      "not a JSON object",
		`{"type":"T"`:                         "not valid JSON",
		`{"type":"T"}{"type":"T"}`:            "not valid JSON",
		"{\"type\":\"T\",\"a\":\"\xe9\"}":     "not UTF-8",
		`{"eventId":"a"}`:                     `no "type"`,
		`{"type":7}`:                          `"type" must be of type string`,
		`{"type":"T","eventId":1.5}`:          "string or a whole number",
		`{"type":"T","eventId":{}}`:           "string or a whole number",
		`{"type":"T","eventId":"\ud800"}`:     "not valid Unicode",
		`{"a":` + strings.Repeat("[", 20_000): "not valid JSON",
	} {
		_, err := read(body, nil)
		assert.ErrorContains(t, err, cause, "%.40q", body)
	}
}

func TestDatesAsLanguagesWriteThem(t *testing.T) {
	noon := time.Date(2026, 1, 2, 12, 0, 0, 0, time.UTC)
	broker := noon.Add(time.Hour)
	for text, want := range map[string]time.Time{
		`"2026-01-02T12:00:00Z"`: noon, `"2026-01-02T14:00:00.000+02:00"`: noon, `"2026-01-02T14:00:00+0200"`: noon,
		`"2026-01-02 12:00:00+00"`: noon, `"2026-01-02T12:00:00"`: noon, `1767355200`: noon, `1767355200000`: noon,
		`null`: broker, `"0001-01-01T00:00:00Z"`: broker, `"yesterday"`: broker, `1e300`: broker,
	} {
		e, err := read(`{"type":"T","occurredAt":`+text+`}`, message.Metadata{event.Timestamp: broker.Format(time.RFC3339)})
		require.NoError(t, err)
		assert.WithinDuration(t, want, e.OccurredAt, 0, text)
	}
}

func FuzzRead(f *testing.F) {
	f.Add(`{"eventId":"a","type":"T","occurredAt":"2026-01-02T12:00:00Z"}`, "ce_id", "b")
	f.Add("\ufeff{\"eventId\":-1,\"type\":\"T\",\"occurredAt\":1e13}", "\x00=&", "\xff%")
	f.Fuzz(func(t *testing.T, body, name, value string) {
		msg := event.ForWire(&message.Message{Payload: []byte(body), Metadata: message.Metadata{name: value}})
		first, firstErr := event.Read(msg)
		assert.True(t, firstErr != nil || first.Type != "")
		assert.LessOrEqual(t, first.OccurredAt.UTC().Year(), 9999)

		// A replay must read what the delivery did.
		replayed := event.Unpack(event.PackHeaders(msg), msg.Payload)
		second, secondErr := event.Read(replayed)
		assert.Equal(t, msg.Metadata, replayed.Metadata)
		assert.Equal(t, first, second)
		assert.Equal(t, firstErr == nil, secondErr == nil)
	})
}

func TestManyHeadersSurvivePacking(t *testing.T) {
	msg := message.NewMessage("id", nil)
	for n := range 20_000 {
		msg.Metadata[time.Duration(n).String()] = "value"
	}
	unpacked := event.Unpack(event.PackHeaders(msg), nil)
	assert.True(t, msg.Equals(unpacked))
}
