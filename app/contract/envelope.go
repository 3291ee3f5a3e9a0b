package contract

import (
	"maps"
	"slices"
	"strings"
)

// envelope is how a format wraps an event's own fields.
type envelope struct {
	contentType string
	about       string
	headers     *schema

	// The payload has these. The event's fields stand beside them, or in the member that fieldsIn names.
	members  map[string]*schema
	required []string
	fieldsIn string

	alwaysSent, sometimesSent []string // texts that the format writes, though a reader need not look for them
}

const (
	defaultFormat = "default"
	plainJSON     = "application/json"
)

func text() *schema                { return &schema{Type: "string"} }
func date() *schema                { return &schema{Type: "string", Format: "date-time"} }
func exactly(value string) *schema { return &schema{Type: "string", Enum: []any{value}} }

func object(members map[string]*schema) *schema {
	return &schema{Type: "object", Properties: members, Required: slices.Sorted(maps.Keys(members))}
}

func envelopeOf(format, eventType string, d direction) envelope {
	switch format {
	case defaultFormat, "flat":
		e := envelope{
			contentType: plainJSON,
			members:     map[string]*schema{"eventId": text(), "type": exactly(eventType), "occurredAt": date()},
			required:    []string{"eventId", "type", "occurredAt"},
		}
		if d == receive { // The broker's date will do.
			e.required = e.required[:2]
		}
		return e
	case "cloudevents":
		return envelope{
			contentType: "application/cloudevents+json",
			members:     map[string]*schema{"specversion": exactly("1.0"), "id": text(), "source": text(), "type": exactly(eventType), "time": date()},
			required:    []string{"specversion", "id", "source", "type"},
			fieldsIn:    "data",

			alwaysSent:    []string{"time", "datacontenttype"},
			sometimesSent: []string{"partitionkey", "correlationid", "traceparent"},
		}
	case "cloudevents-binary":
		return envelope{contentType: plainJSON, headers: object(map[string]*schema{
			"ce_specversion": exactly("1.0"), "ce_id": text(), "ce_source": text(), "ce_type": exactly(eventType),
		})}
	case "masstransit":
		return envelope{
			contentType: "application/vnd.masstransit+json",
			members:     map[string]*schema{"messageId": text(), "messageType": {Type: "array", Items: text()}, "sentTime": date()},
			required:    []string{"messageId", "messageType"},
			fieldsIn:    "message",

			alwaysSent:    []string{"sentTime"},
			sometimesSent: []string{"correlationId"},
		}
	case "watermill":
		return envelope{contentType: plainJSON, headers: object(map[string]*schema{"name": text()})}
	case "watermill-protobuf":
		return envelope{
			contentType: "application/protobuf",
			about:       "The payload is Protobuf. The schema gives its fields as JSON.",
			headers:     object(map[string]*schema{"name": text()}),
		}
	case "confluent":
		return envelope{
			contentType: "application/octet-stream",
			about:       "The payload is in Confluent's framing, and the registry has its schema. This one gives its fields as JSON.",
		}
	}
	return envelope{about: "The schema gives the event's own fields, which the format " + format + " finds in the message."}
}

// wrap returns the schema of the payload.
func (e envelope) wrap(fields *schema) *schema {
	if e.members == nil {
		return fields
	}
	payload := &schema{Type: "object", Properties: maps.Clone(e.members), Required: slices.Clone(e.required)}
	if e.fieldsIn != "" {
		payload.Properties[e.fieldsIn] = fields
		payload.Required = append(payload.Required, e.fieldsIn)
		return payload
	}
	payload.AdditionalProperties = fields.AdditionalProperties
	for _, name := range slices.Sorted(maps.Keys(fields.Properties)) {
		if !e.has(name) {
			payload.Properties[name] = fields.Properties[name]
		}
	}
	payload.Required = append(payload.Required, slices.DeleteFunc(slices.Clone(fields.Required), e.has)...)
	return payload
}

// hasPath takes a path such as ".type", as a comparison makes them.
func (e envelope) hasPath(path string) bool { return e.has(strings.TrimPrefix(path, ".")) }

func (e envelope) has(name string) bool {
	for member := range e.members {
		if strings.EqualFold(member, name) {
			return true
		}
	}
	return false
}

// alsoReads lists the other formats whose messages each one takes.
var alsoReads = map[string][]string{
	defaultFormat:        {"flat", "cloudevents", "cloudevents-binary", "watermill"},
	"flat":               {defaultFormat},
	"cloudevents":        {"cloudevents-binary"},
	"cloudevents-binary": {"cloudevents"},
	"watermill":          {"watermill-protobuf"},
	"watermill-protobuf": {"watermill"},
}

// written returns the format that a topic's messages really have.
func written(format string) string {
	if format == defaultFormat {
		return "flat"
	}
	return format
}

func reads(reader, writer string) bool {
	return reader == writer || slices.Contains(alsoReads[reader], writer)
}

// matchesExactly tells the formats in which a type such as com.example.Placed is not taken for Placed.
func matchesExactly(format string) bool {
	return slices.Contains([]string{defaultFormat, "flat", "cloudevents", "cloudevents-binary"}, format)
}
