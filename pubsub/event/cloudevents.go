package event

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/jsonfield"
	"example.com/millrace/pubsub/internal/wire"
)

var errNoCloudEvent = errors.New("the message is no CloudEvent: " +
	"it has neither ce_id and ce_type headers, nor a specversion and a source in its body")

// ReadCloudEvent reads a CloudEvent in binary or in structured mode. Its id is its source and id together.
func ReadCloudEvent(msg *message.Message, handled Handled) (Decoded, error) {
	contentType := strings.ToLower(wire.Header(msg, "content-type", ContentType))
	switch {
	case strings.HasPrefix(contentType, "application/cloudevents-batch"):
		return Decoded{}, errors.New("the message is a batch of CloudEvents; send one in each message")
	case strings.HasPrefix(contentType, "application/cloudevents"):
		return readStructured(msg, handled, true)
	case attribute(msg, "id") != "" && attribute(msg, "type") != "":
		return readBinary(msg), nil
	}
	return readStructured(msg, handled, false)
}

func readBinary(msg *message.Message) Decoded {
	d := Decoded{
		Envelope: Envelope{
			ID:         cloudEventID(attribute(msg, "source"), attribute(msg, "id")),
			Type:       attribute(msg, "type"),
			OccurredAt: wire.Date(attribute(msg, "time")),
		},
		Data:          msg.Payload,
		CorrelationID: attribute(msg, "correlationid"),
	}
	if len(d.Data) == 0 { // The data is optional.
		d.Data = []byte("{}")
	}
	return d
}

// readStructured needs no content type, since many producers set none. declared says that this one did.
func readStructured(msg *message.Message, handled Handled, declared bool) (Decoded, error) {
	var body struct {
		SpecVersion, ID, Source, Type, Time, CorrelationID, Data json.RawMessage

		Base64 json.RawMessage `json:"data_base64"`
	}
	err := Decode(msg.Payload, &body)
	// A producer may have a field of its own named specVersion, so one alone does not make a CloudEvent.
	hasAttributes := body.Source != nil || body.ID != nil && body.Type != nil
	if !declared && (err != nil || body.SpecVersion == nil || !hasAttributes) {
		return Decoded{}, errNoCloudEvent
	}
	id, idErr := wire.ID("id", body.ID)
	source, sourceErr := wire.ID("source", body.Source)
	d := Decoded{
		Envelope:      Envelope{ID: cloudEventID(source, id), Type: wire.String(body.Type), OccurredAt: wire.Date(body.Time)},
		CorrelationID: wire.String(body.CorrelationID),
	}
	if err = cmp.Or(err, idErr, sourceErr); err != nil {
		return d, err
	}
	if id == "" || d.Type == "" {
		return d, errors.New(`the CloudEvent lacks its "id" or its "type"`)
	}

	switch text := wire.String(body.Data); {
	case mapsEnvelope(handled(d.Type), body.Data):
		d.Data = msg.Payload
	case wire.String(body.Base64) != "":
		if d.Data, err = base64.StdEncoding.DecodeString(wire.String(body.Base64)); err != nil {
			return d, fmt.Errorf(`the CloudEvent's "data_base64": %w`, err)
		}
	case text != "": // Some producers put their JSON in a string.
		d.Data = []byte(text)
	case body.Data == nil || string(body.Data) == "null":
		d.Data = msg.Payload // There are only the attributes to read.
	default:
		d.Data = body.Data
	}
	return d, nil
}

// mapsEnvelope reports whether a struct is written for the whole CloudEvent. A field named data
// says so, unless the event's data has a member of that name too. A field for the version always does.
func mapsEnvelope(t reflect.Type, data []byte) bool {
	if t == nil {
		return false
	}
	has := func(name string) bool { return jsonfield.Named(t, name).GoType != nil }
	if has("specversion") || has("data_base64") {
		return true
	}
	var inner struct{ Data json.RawMessage }
	return has("data") && (json.Unmarshal(data, &inner) != nil || inner.Data == nil)
}

var escapeSource = strings.NewReplacer("%", "%25", "#", "%23")

// cloudEventID returns "source#id", since an id is unique only within its source.
func cloudEventID(source, id string) string {
	if id == "" || source == "" {
		return id
	}
	return escapeSource.Replace(source) + "#" + id
}

// These begin the headers of binary mode, in the bindings for Kafka, HTTP and AMQP.
var attributePrefixes = []string{"ce_", "ce-", "cloudEvents_", "cloudEvents:"}

func attribute(msg *message.Message, name string) string {
	for _, prefix := range attributePrefixes {
		if value := wire.Header(msg, prefix+name); value != "" {
			return value
		}
	}
	return ""
}

// exactAttribute is for flat events, whose ids must never change.
func exactAttribute(msg *message.Message, name string) string {
	for _, prefix := range attributePrefixes {
		if value := msg.Metadata[prefix+name]; value != "" {
			return value
		}
	}
	return ""
}
