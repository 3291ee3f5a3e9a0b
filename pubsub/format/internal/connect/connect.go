// Package connect reads what Kafka Connect's converters, and Debezium's outbox router, put around an event.
package connect

import (
	"encoding/json"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/internal/wire"
)

// Envelope returns the id and the type that the router has put in a message's headers.
func Envelope(msg *message.Message, handled event.Handled) event.Envelope {
	return event.Envelope{ID: header(msg, "id"), Type: handled.Class(header(msg, "eventType", "event_type", "type"))}
}

// WithoutPayload reads a message that has no value. It is an event with no fields if the router
// has given it an id and a type, and otherwise a tombstone.
func WithoutPayload(msg *message.Message, handled event.Handled) (event.Decoded, error) {
	e := Envelope(msg, handled)
	if e.ID == "" || e.Type == "" {
		return event.Decoded{}, event.ErrTombstone
	}
	return event.Decoded{Envelope: e, Data: []byte("{}")}, nil
}

func header(msg *message.Message, names ...string) string {
	value := string(Unwrap([]byte(wire.Header(msg, names...))))
	if value == "null" {
		return ""
	}
	return value
}

// Unwrap takes off what the JSON converter puts around a value: its schema, and then its quotes.
func Unwrap(value []byte) []byte {
	value = wire.Trim(value)
	if !utf8.Valid(value) { // Decoding would replace the bad bytes, and so hide them.
		return value
	}
	var members map[string]json.RawMessage
	if json.Unmarshal(value, &members) == nil && len(members) == 2 && members["schema"] != nil && members["payload"] != nil {
		value = members["payload"]
	}
	if text := wire.String(value); text != "" {
		return wire.Trim([]byte(text))
	}
	return value
}
