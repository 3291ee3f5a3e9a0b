// Package cloudevents reads CloudEvents 1.0 in both modes and nothing else, and writes one mode or the other.
//
// Importing it makes the format known by name:
//
//	import _ "example.com/millrace/pubsub/format/cloudevents"
package cloudevents

import (
	"context"
	"encoding/json"
	"maps"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format"
	"example.com/millrace/pubsub/internal/wire"
)

// Structured writes the whole CloudEvent as the body, which suits every broker.
var Structured = event.Format{Name: "cloudevents", Read: read, Write: writeStructured}

// Binary writes the data as the body, and the attributes as the ce_ headers of the Kafka binding.
var Binary = event.Format{Name: "cloudevents-binary", Read: read, Write: writeBinary}

func init() {
	format.Register(Structured.Name, format.Always(Structured))
	format.Register(Binary.Name, format.Always(Binary))
}

func read(_ context.Context, msg *message.Message, handled event.Handled) (event.Decoded, error) {
	return event.ReadCloudEvent(msg, handled)
}

func attributes(e event.Outgoing, msg *message.Message) map[string]string {
	all := map[string]string{
		"specversion":   "1.0",
		"id":            e.ID,
		"source":        "/" + e.Service,
		"type":          e.Type,
		"time":          wire.Timestamp(e.OccurredAt),
		"partitionkey":  msg.Metadata[event.Key],
		"correlationid": msg.Metadata[event.CorrelationID],
		"traceparent":   msg.Metadata["traceparent"],
	}
	maps.DeleteFunc(all, func(_, value string) bool { return value == "" })
	return all
}

func writeStructured(e event.Outgoing, msg *message.Message) (err error) {
	body := map[string]json.RawMessage{"datacontenttype": []byte(`"application/json"`), "data": e.Data}
	for name, value := range attributes(e, msg) {
		body[name], _ = json.Marshal(value) // A string always has a JSON form.
	}
	msg.Metadata["content-type"] = "application/cloudevents+json"
	msg.Payload, err = json.Marshal(body)
	return err
}

func writeBinary(e event.Outgoing, msg *message.Message) error {
	for name, value := range attributes(e, msg) {
		msg.Metadata["ce_"+name] = value
	}
	msg.Metadata["content-type"] = "application/json"
	msg.Payload = e.Data
	return nil
}
