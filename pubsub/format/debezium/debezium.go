// Package debezium reads what Debezium's outbox event router writes, through Kafka Connect's JSON, string or registry converters.
//
// Importing it makes the format known by name:
//
//	import _ "example.com/millrace/pubsub/format/debezium"
package debezium

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/jsonfield"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format"
	"example.com/millrace/pubsub/format/internal/connect"
	"example.com/millrace/pubsub/internal/wire"
)

// Format takes the id from the router's id header. The router sends no type
// unless it is told to, as with table.fields.additional.placement=type:header:eventType.
var Format = WithRegistry(event.Format{Read: withoutRegistry})

func init() { format.Register(Format.Name, forTopic) }

// forTopic asks for Confluent's format by name, so that only a service with a schema registry has to link it.
func forTopic(topic string, s format.Settings) (event.Format, error) {
	if s.SchemaRegistryURL == "" {
		return Format, nil
	}
	confluent, err := format.ForTopics(map[string]string{topic: "confluent"}, nil, s)
	if err != nil {
		return event.Format{}, fmt.Errorf("debezium with a schema registry: %w", err)
	}
	return WithRegistry(confluent[topic]), nil
}

// WithRegistry returns [Format] with a way to read values in Confluent's framing, such as Avro.
func WithRegistry(confluent event.Format) event.Format {
	read := func(ctx context.Context, msg *message.Message, handled event.Handled) (d event.Decoded, err error) {
		if bytes.HasPrefix(msg.Payload, []byte{0}) || bytes.HasPrefix(msg.Payload, []byte{1}) || msg.Metadata["__value_schema_id"] != "" {
			d, err = readFramed(ctx, confluent, msg, handled)
		} else {
			d, err = readJSON(msg, msg.Payload, handled)
		}
		d.Key = string(connect.Unwrap([]byte(msg.Metadata[event.Key])))
		return d, err
	}
	return event.Format{Name: "debezium", Read: read, Check: confluent.Check}
}

func withoutRegistry(context.Context, *message.Message, event.Handled) (event.Decoded, error) {
	return event.Decoded{}, errors.New("the message is in Confluent's framing: set SCHEMA_REGISTRY_URL, and replay it")
}

func readFramed(ctx context.Context, confluent event.Format, msg *message.Message, handled event.Handled) (event.Decoded, error) {
	// The record may be the router's envelope, or a row's change, and not the event itself.
	var members map[string]json.RawMessage
	whole, err := confluent.Read(ctx, msg, event.Everything)
	if err == nil && event.Decode(whole.Data, &members) == nil && (members["payload"] != nil && isEnvelope(members) || isChange(members)) {
		return readJSON(msg, whole.Data, handled)
	}

	router := connect.Envelope(msg, handled)
	if router.Type != "" { // The header decides, whatever the record is named.
		goType := handled(router.Type)
		handled = func(string) reflect.Type { return goType }
	}
	d, err := confluent.Read(ctx, msg, handled)
	if errors.Is(err, event.ErrTombstone) || errors.Is(err, event.ErrUnavailable) {
		return d, err
	}
	d.ID = router.ID
	d.Type = cmp.Or(router.Type, d.Type)
	return d, err
}

func readJSON(msg *message.Message, value []byte, handled event.Handled) (event.Decoded, error) {
	value = connect.Unwrap(value)
	if len(value) == 0 || string(value) == "null" {
		return connect.WithoutPayload(msg, handled)
	}
	d := event.Decoded{Envelope: connect.Envelope(msg, handled), Data: value}

	var members map[string]json.RawMessage
	if err := event.Decode(value, &members); err != nil {
		return d, err
	}
	if isChange(members) {
		return event.Decoded{}, errors.New("the message is a row's change: " +
			"give the connector the transform io.debezium.transforms.outbox.EventRouter")
	}
	// A column that is placed in the envelope stands beside the payload.
	if inner := connect.Unwrap(members["payload"]); bytes.HasPrefix(inner, []byte("{")) && isEnvelope(members) {
		d.Data = inner
	}
	if d.Type == "" {
		d.Type = handled.Class(typeIn(value), typeIn(d.Data))
	}
	if d.Type == "" {
		return d, errors.New("the event has no type: " +
			"set the router's table.fields.additional.placement to type:header:eventType")
	}
	if ownsPayload(handled(d.Type), d.Data) {
		d.Data = value
	}
	return d, nil
}

// ownsPayload reports whether what looked like the router's envelope is the
// event itself: its struct has a field named payload, which inner cannot fill.
func ownsPayload(goType reflect.Type, inner []byte) bool {
	if goType == nil || jsonfield.Named(goType, "payload").GoType == nil {
		return false
	}
	var members struct{ Payload json.RawMessage }
	return event.Decode(inner, &members) == nil && members.Payload == nil
}

func isChange(members map[string]json.RawMessage) bool {
	return members["op"] != nil && members["source"] != nil && (members["after"] != nil || members["before"] != nil)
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
	_ = event.Decode(object, &body) // What is no object has no type.
	return cmp.Or(wire.String(body.EventType), wire.String(body.Column), wire.String(body.Type))
}
