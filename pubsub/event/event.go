// Package event is what travels on a broker: an envelope with an id, a type and a date, the
// event's data, and metadata beside them. It has the default format, and [Format] for others.
package event

import (
	"cmp"
	"encoding/json"
	"errors"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/tidwall/gjson"

	"example.com/millrace/pubsub/internal/wire"
)

// Envelope is what every event has.
type Envelope struct {
	ID         string
	Type       string
	OccurredAt time.Time // zero if the event is undated
}

// Read returns the envelope of a flat event, with an empty ID if it has none. On an error
// the envelope holds what could be read.
func Read(msg *message.Message) (Envelope, error) {
	f := readFlat(msg)
	return f.Envelope, f.err
}

// flat is a message as it reads if it is taken for a flat event.
type flat struct {
	Envelope
	complete   bool // The body itself has the id and the type.
	idErr, err error
}

// flatFields are the envelope's fields as they stand in a body.
type flatFields struct {
	ID, Type, OccurredAt json.RawMessage
	OtherCase            json.RawMessage // "type" in any spelling but that one
}

// findFlatFields takes names in any letter case, and the last of two, as [Decode] does. It is several times quicker.
func findFlatFields(payload []byte) (found flatFields, err error) {
	body := wire.Trim(payload)
	if len(body) == 0 || body[0] != '{' || !utf8.Valid(body) || !json.Valid(body) {
		return found, Decode(payload, &struct{}{})
	}
	gjson.ParseBytes(body).ForEach(func(name, value gjson.Result) bool {
		raw := body[value.Index:][:len(value.Raw)]
		switch {
		case name.Str == "type":
			found.Type = raw
		case strings.EqualFold(name.Str, "type"):
			found.OtherCase = raw
		case strings.EqualFold(name.Str, "eventId"):
			found.ID = raw
		case strings.EqualFold(name.Str, "occurredAt"):
			found.OccurredAt = raw
		}
		return true
	})
	return found, nil
}

func readFlat(msg *message.Message) flat {
	body, bodyErr := findFlatFields(msg.Payload)
	id, idErr := wire.ID("eventId", body.ID)
	eventType := cmp.Or(wire.String(body.Type), wire.String(body.OtherCase))
	f := flat{
		Envelope: Envelope{ID: id, Type: eventType, OccurredAt: wire.Date(body.OccurredAt)},
		complete: id != "" && eventType != "",
		idErr:    idErr,
		err:      cmp.Or(bodyErr, idErr),
	}
	if id == "" && idErr == nil {
		fromCloudEvent := cloudEventID(exactAttribute(msg, "source"), exactAttribute(msg, "id"))
		f.ID = cmp.Or(fromCloudEvent, msg.Metadata[MessageID], msg.UUID)
	}
	if f.Type == "" {
		f.Type = exactAttribute(msg, "type")
	}
	if f.OccurredAt.IsZero() {
		f.OccurredAt = wire.Date(msg.Metadata[Timestamp])
	}
	if f.err == nil && f.Type == "" {
		f.err = errors.New(`the event has no "type"`)
		if body.Type != nil && body.Type[0] != '"' {
			f.err = errors.New(`"type" must be of type string`)
		}
	}
	return f
}

// writeFlat puts the envelope in front of the event's own fields.
func writeFlat(e Outgoing, msg *message.Message) error {
	body := make([]byte, 0, len(e.Data)+128)
	body = wire.AppendString(append(body, `{"eventId":`...), e.ID)
	body = wire.AppendString(append(body, `,"type":`...), e.Type)
	msg.Payload = wire.AppendString(append(body, `,"occurredAt":`...), wire.Timestamp(e.OccurredAt))
	if len(e.Data) > len("{}") {
		msg.Payload = append(msg.Payload, ',')
	}
	msg.Payload = append(msg.Payload, e.Data[1:]...)
	return nil
}
