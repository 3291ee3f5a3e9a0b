// Package confluent reads and writes Avro, Protobuf and JSON Schema in Confluent's framing, through a schema registry.
package confluent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/twmb/franz-go/pkg/sr"

	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/internal/wire"
)

// New returns the format, and connects to nothing. It writes with the latest
// schema of the subject TOPIC-value, and registers none.
func New(registryURL, topicPrefix string) (event.Format, error) {
	r, err := newRegistry(registryURL)
	if err != nil {
		return event.Format{}, err
	}
	c := &confluent{registry: r, prefix: topicPrefix}
	return event.Format{Name: "confluent", Read: c.read, Write: c.write, Prepare: c.prepare, Check: r.check}, nil
}

type confluent struct {
	registry *registry
	prefix   string
	writers  sync.Map // of writer, by topic
}

// codec is one schema, in one of the three languages.
type codec interface {
	// decode returns the name of the body's record, and its fields as JSON.
	decode(body []byte, handled event.Handled) (name string, data []byte, err error)
	encode(e event.Outgoing) ([]byte, error)
}

type writer struct {
	id int
	codec
}

var framing sr.ConfluentHeader

func (c *confluent) read(ctx context.Context, msg *message.Message, handled event.Handled) (d event.Decoded, err error) {
	framed := msg.Payload
	if header := msg.Metadata["__value_schema_id"]; header != "" { // Newer clients can put the framing there.
		framed = slices.Concat([]byte(header), msg.Payload)
	}
	if len(framed) == 0 {
		return d, event.ErrTombstone
	}
	id, guid, body, err := framing.DecodeIDOrGUID(framed)
	if err != nil {
		return d, errors.New("the message is not in Confluent's framing: it does not begin with a schema's id")
	}
	schema, err := c.registry.schema(ctx, id, guid)
	if err != nil {
		return d, err
	}
	name, data, err := schema.decode(body, handled)
	if err != nil {
		return d, err
	}
	return envelopeOf(msg, name, data, handled)
}

// envelopeOf looks in the record's fields and then in the headers, since the framing has no place for an id.
func envelopeOf(msg *message.Message, name string, data []byte, handled event.Handled) (d event.Decoded, err error) {
	var members map[string]json.RawMessage
	if err := event.Decode(data, &members); err != nil {
		return d, err
	}
	fields := map[string]json.RawMessage{}
	for _, member := range slices.Sorted(maps.Keys(members)) {
		fields[plainName(member)] = members[member]
	}
	headers, _ := event.Read(&message.Message{UUID: msg.UUID, Metadata: msg.Metadata}) // It reports the missing body.

	d.Data = data
	d.Type = handled.Class(headers.Type, wire.String(fields["type"]), name, wire.String(fields["eventtype"]))
	if handled(d.Type) == nil {
		d.Type = cmp.Or(name, d.Type)
	}
	d.OccurredAt = wire.Date(fields["occurredat"])
	if d.ID, err = wire.ID("eventId", fields["eventid"]); d.ID == "" {
		d.ID = headers.ID
	}
	return d, err
}

// plainName makes eventId and event_id one name.
func plainName(field string) string { return strings.ToLower(strings.ReplaceAll(field, "_", "")) }

func (c *confluent) prepare(ctx context.Context, topic string) error {
	w, err := c.registry.latest(ctx, c.prefix+topic+"-value")
	if err == nil {
		c.writers.Store(topic, w)
	}
	return err
}

func (c *confluent) write(e event.Outgoing, msg *message.Message) error {
	stored, ok := c.writers.Load(e.Topic)
	if !ok {
		return event.ErrUnprepared
	}
	w := stored.(writer)
	body, err := w.encode(e)
	if err != nil {
		c.writers.Delete(e.Topic) // A replay should find the schema that was registered to mend this.
		return fmt.Errorf("schema %d: %w", w.id, err)
	}
	header, err := framing.AppendEncode(nil, w.id, nil)
	msg.Payload = slices.Concat(header, body)
	msg.Metadata["content-type"] = "application/octet-stream"
	return err
}

// record is an Avro record, a Protobuf message or a JSON Schema.
type record struct {
	name   string
	fields []string
}

// choose returns the place of the record that is named like the event. Failing that, a record with a
// field for the type can stand for any event. Under any other, readers would take it for something else.
func choose(records []record, eventType string) (int, error) {
	i := slices.IndexFunc(records, func(r record) bool { return event.LastPart(r.name) == event.LastPart(eventType) })
	if i < 0 {
		i = slices.IndexFunc(records, func(r record) bool { return slices.Contains(r.fields, "type") })
	}
	if i < 0 {
		return 0, fmt.Errorf(`no record is named %s, or has a field "type"`, eventType)
	}
	return i, nil
}

// withEnvelope returns the event's fields, with its id, type and date if the record has fields for them.
func (r record) withEnvelope(e event.Outgoing) ([]byte, error) {
	var members map[string]json.RawMessage
	if err := json.Unmarshal(e.Data, &members); err != nil {
		return nil, err
	}
	envelope := map[string]string{"eventid": e.ID, "type": e.Type, "occurredat": wire.Timestamp(e.OccurredAt)}
	for _, field := range r.fields {
		if value, ok := envelope[plainName(field)]; ok && members[field] == nil {
			members[field], _ = json.Marshal(value) // A string always has a JSON form.
		}
	}
	return json.Marshal(members)
}
