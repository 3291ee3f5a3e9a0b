// Package debezium reads what Debezium's outbox event router writes, through Kafka Connect's JSON or string converter.
package debezium

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/internal/wire"
)

// Format takes the id from the router's id header. The router sends no type
// unless it is told to, as with table.fields.additional.placement=type:header:eventType.
var Format = event.Format{Name: "debezium", Read: read}

func read(_ context.Context, msg *message.Message, handled event.Handled) (event.Decoded, error) {
	value := unwrap(msg.Payload)
	if len(value) == 0 || string(value) == "null" {
		return event.Decoded{}, event.ErrTombstone
	}
	d := event.Decoded{Data: value, Key: string(unwrap([]byte(msg.Metadata[event.Key])))}
	d.ID = header(msg, "id")
	d.Type = handled.Class(header(msg, "eventType", "event_type", "type"))

	var members map[string]json.RawMessage
	if err := event.Decode(value, &members); err != nil {
		return d, err
	}
	if members["op"] != nil && members["source"] != nil && (members["after"] != nil || members["before"] != nil) {
		return event.Decoded{}, errors.New("the message is a row's change: " +
			"give the connector the transform io.debezium.transforms.outbox.EventRouter")
	}
	// A column that is placed in the envelope stands beside the payload.
	if inner := unwrap(members["payload"]); bytes.HasPrefix(inner, []byte("{")) && isEnvelope(members) {
		d.Data = inner
	}
	if d.Type == "" {
		d.Type = handled.Class(typeIn(value), typeIn(d.Data))
	}
	if d.Type == "" {
		return d, errors.New("the event has no type: " +
			"set the router's table.fields.additional.placement to type:header:eventType")
	}
	return d, nil
}

// isEnvelope tells the router's envelope from an event that has a field named payload among its own.
func isEnvelope(members map[string]json.RawMessage) bool {
	return len(members) == 1 || members["eventType"] != nil || members["event_type"] != nil ||
		len(members) == 2 && members["type"] != nil
}

func typeIn(object []byte) string {
	var body struct {
		Type, EventType json.RawMessage

		Column json.RawMessage `json:"event_type"`
	}
	_ = json.Unmarshal(object, &body) // What is no object has no type.
	return cmp.Or(wire.String(body.EventType), wire.String(body.Column), wire.String(body.Type))
}

func header(msg *message.Message, names ...string) string {
	value := string(unwrap([]byte(wire.Header(msg, names...))))
	if value == "null" {
		return ""
	}
	return value
}

// unwrap takes off what the JSON converter puts around a value: its schema, and then its quotes.
func unwrap(value []byte) []byte {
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
