// Package masstransit reads and writes MassTransit's JSON envelope.
//
// Importing it makes the format known by name:
//
//	import _ "example.com/millrace/pubsub/format/masstransit"
package masstransit

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"

	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format"
	"example.com/millrace/pubsub/internal/wire"
)

// Format writes the type as Namespace:Type. If the event's name has no
// namespace, it takes the topic's, or else the service's name.
var Format = event.Format{Name: "masstransit", Read: read, Write: write}

func init() {
	format.Register(Format.Name, format.Always(Format))
}

const urnPrefix = "urn:message:"

type envelope struct {
	MessageID     string          `json:"messageId"`
	CorrelationID string          `json:"correlationId,omitempty"`
	MessageType   []string        `json:"messageType"`
	Message       json.RawMessage `json:"message"`
	SentTime      string          `json:"sentTime"`
}

func read(_ context.Context, msg *message.Message, handled event.Handled) (event.Decoded, error) {
	var body envelope
	if err := event.Decode(msg.Payload, &body); err != nil {
		return event.Decoded{}, err
	}
	if len(body.MessageType) == 0 || body.Message == nil {
		return event.Decoded{}, errors.New(`the body is no MassTransit envelope: it lacks "messageType" or "message"`)
	}
	// The list has the message's class, and then its interfaces.
	classes := make([]string, len(body.MessageType))
	for i, urn := range body.MessageType {
		classes[i] = strings.TrimPrefix(urn, urnPrefix)
	}
	if _, name, qualified := strings.Cut(classes[0], ":"); qualified { // This is for a type such as order.created.
		classes = append(classes, name)
	}
	return event.Decoded{
		Envelope: event.Envelope{
			ID:         strings.ToLower(cmp.Or(strings.TrimSpace(body.MessageID), msg.Metadata[event.MessageID])),
			Type:       handled.Class(classes...),
			OccurredAt: wire.Date(body.SentTime),
		},
		Data:          body.Message,
		CorrelationID: body.CorrelationID,
	}, nil
}

func write(e event.Outgoing, msg *message.Message) (err error) {
	class := e.Type
	if !strings.Contains(class, ":") {
		namespace, _, qualified := strings.Cut(e.Topic, ":")
		if !qualified {
			namespace = e.Service
		}
		class = namespace + ":" + class
	}
	msg.UUID = asGUID(e.ID) // The broker sends this as its message id too.
	body := envelope{
		MessageID:   msg.UUID,
		MessageType: []string{urnPrefix + class},
		Message:     e.Data,
		SentTime:    wire.Timestamp(e.OccurredAt),
	}
	if id, err := uuid.Parse(msg.Metadata["correlation_id"]); err == nil {
		body.CorrelationID = id.String()
	}
	msg.Metadata["content-type"] = "application/vnd.masstransit+json"
	msg.Payload, err = json.Marshal(body)
	return err
}

// asGUID returns the same GUID for the same id, since MassTransit takes no other kind.
func asGUID(id string) string {
	if guid, err := uuid.Parse(id); err == nil {
		return guid.String()
	}
	return uuid.NewSHA1(uuid.NameSpaceOID, []byte(id)).String()
}
