// Package confluent reads and writes Avro, Protobuf and JSON Schema in Confluent's framing, through a schema registry.
//
// Importing it makes the format known by name:
//
//	import _ "example.com/millrace/pubsub/format/confluent"
package confluent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/twmb/franz-go/pkg/sr"

	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format"
	"example.com/millrace/pubsub/format/internal/connect"
	"example.com/millrace/pubsub/format/internal/gotype"
	"example.com/millrace/pubsub/internal/wire"
)

func init() {
	format.Register("confluent", func(topic string, s format.Settings) (event.Format, error) {
		f, err := New(s.SchemaRegistryURL, s.TopicPrefix)
		return ForTopic(f, topic), err
	})
}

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

// ForTopic makes a format name the topic's subject when it asks for a schema. The registry needs that to find one in another context.
func ForTopic(f event.Format, topic string) event.Format {
	read := f.Read
	f.Read = func(ctx context.Context, msg *message.Message, handled event.Handled) (event.Decoded, error) {
		return read(context.WithValue(ctx, topicKey{}, topic), msg, handled)
	}
	return f
}

type topicKey struct{}

type confluent struct {
	registry *registry
	prefix   string
	writers  sync.Map // of writer, by topic
}

// codec is one schema, in one of the three languages.
type codec interface {
	// open returns the name of the body's record, and the way to its fields.
	open(body []byte, handled event.Handled) (name string, fields toJSON, err error)
	encode(e event.Outgoing) ([]byte, error)
}

// toJSON returns at least those fields of a record that the Go type takes.
type toJSON func(into gotype.Type) ([]byte, error)

type writer struct {
	codec

	id      int
	fetched time.Time
}

var framing sr.ConfluentHeader

func (c *confluent) read(ctx context.Context, msg *message.Message, handled event.Handled) (d event.Decoded, err error) {
	framed := msg.Payload
	if header := msg.Metadata["__value_schema_id"]; header != "" { // Newer clients can put the framing there.
		framed = slices.Concat([]byte(header), msg.Payload)
	}
	if len(framed) == 0 {
		return connect.WithoutPayload(msg, handled)
	}
	id, guid, body, err := framing.DecodeIDOrGUID(framed)
	if err != nil {
		return d, errors.New("the message is not in Confluent's framing: it does not begin with a schema's id")
	}
	wanted := schemaID{id: id, guid: guid}
	if topic, ok := ctx.Value(topicKey{}).(string); ok && guid == "" {
		wanted.subject = c.subject(topic)
	}
	schema, err := c.registry.schema(ctx, wanted)
	if err != nil {
		return d, err
	}
	name, fields, err := schema.open(body, handled)
	if err != nil {
		return d, err
	}
	data, err := fields(envelopeFields)
	if err != nil {
		return d, err
	}
	if string(data) == "null" {
		return connect.WithoutPayload(msg, handled)
	}
	if text := wire.String(data); text != "" { // Kafka Connect sends a column of JSON as a string.
		data = []byte(text)
		fields = func(gotype.Type) ([]byte, error) { return data, nil }
	}
	if d.Envelope, err = envelopeOf(msg, name, data, handled); err != nil {
		return d, err
	}
	d.Data, err = fields(gotype.Of(handled(d.Type)))
	if err != nil && handled(d.Type) == nil { // Only an operator would look at these fields.
		d.Data, err = data, nil
	}
	return d, err
}

// envelopeFields are read first, since they say which struct reads the rest.
var envelopeFields = gotype.Of(reflect.TypeFor[struct{ EventID, Type, EventType, OccurredAt *string }]())

// envelopeOf looks in the record's fields and then in the headers, since the framing has no place for an id.
func envelopeOf(msg *message.Message, name string, data []byte, handled event.Handled) (e event.Envelope, err error) {
	var members map[string]json.RawMessage
	if err := event.Decode(data, &members); err != nil {
		return e, err
	}
	fields := map[string]json.RawMessage{}
	for _, member := range slices.Sorted(maps.Keys(members)) {
		fields[gotype.PlainName(member)] = members[member]
	}
	headers, _ := event.Read(&message.Message{UUID: msg.UUID, Metadata: msg.Metadata}) // It reports the missing body.
	router := connect.Envelope(msg, handled)
	if router.ID == "" { // Others may mean something else by a header named type.
		router.Type = ""
	}

	e.Type = handled.Class(headers.Type, wire.String(fields["type"]), name, wire.String(fields["eventtype"]), router.Type)
	if handled(e.Type) == nil {
		e.Type = cmp.Or(router.Type, name, e.Type)
	}
	e.OccurredAt = wire.Date(fields["occurredat"])
	e.ID, err = wire.ID("eventId", fields["eventid"])
	e.ID = cmp.Or(e.ID, headers.ID, router.ID)
	return e, err
}

func (c *confluent) subject(topic string) string { return c.prefix + topic + "-value" }

func (c *confluent) prepare(ctx context.Context, topic string) error {
	w, err := c.registry.latest(ctx, c.subject(topic))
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
		c.writers.Delete(e.Topic)                // A replay should find the schema that was registered to mend this.
		if time.Since(w.fetched) > time.Minute { // It may have been registered already.
			return event.ErrUnprepared
		}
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

// fill returns the place of the record for an event, and the event's fields.
// The id, type and date are among them if the record has fields for those.
func fill(records []record, e event.Outgoing) (int, []byte, error) {
	i, err := choose(records, e.Type)
	if err != nil {
		return 0, nil, err
	}
	var members map[string]json.RawMessage
	if err := json.Unmarshal(e.Data, &members); err != nil {
		return 0, nil, err
	}
	envelope := map[string]string{"eventid": e.ID, "type": e.Type, "occurredat": wire.Timestamp(e.OccurredAt)}
	spelling := map[string]string{} // A struct reads a field in any letter case, and may write it in another.
	for name := range members {
		if !slices.Contains(records[i].fields, name) {
			spelling[strings.ToLower(name)] = name
		}
	}
	for _, field := range records[i].fields {
		if name := spelling[strings.ToLower(field)]; members[field] == nil && members[name] != nil {
			members[field] = members[name]
			delete(members, name)
		}
		if value, ok := envelope[gotype.PlainName(field)]; ok && members[field] == nil {
			members[field], _ = json.Marshal(value) // A string always has a JSON form.
		}
	}
	data, err := json.Marshal(members)
	return i, data, err
}

// choose returns the place of the record that is named like the event. Failing that, a record with a
// field for the type can stand for any event. Under any other, readers would take it for something else.
func choose(records []record, eventType string) (int, error) {
	for _, suits := range []func(record) bool{
		func(r record) bool { return r.name == eventType },
		func(r record) bool { return event.LastPart(r.name) == event.LastPart(eventType) },
		func(r record) bool { return slices.Contains(r.fields, "type") },
	} {
		if i := slices.IndexFunc(records, suits); i >= 0 {
			return i, nil
		}
	}
	return 0, fmt.Errorf(`no record is named %s, or has a field "type"`, eventType)
}
