// Package contract describes what a service receives, sends and serves, and finds the changes to that which would break others.
package contract

import (
	"cmp"
	"encoding/json"
	"fmt"
	"reflect"
	"regexp"
	"slices"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/fingerprint"
)

// Service is all that a contract is made from.
type Service struct {
	Name    string
	Modules []handlers.Module
	Formats map[string]string // the format's name, for each topic that does not have the default one

	// TopicPrefix is in no document of the service's. Another tool's may have it in its addresses.
	TopicPrefix string

	coarse bool // as in [describer]

	// withStructs adds each struct's own schema to its message, for a document that is not printed but compared.
	// A payload does not show whether a field of the envelope, such as eventId, must also fit the struct.
	withStructs bool
}

type info struct {
	Title     string `json:"title"`
	Version   string `json:"version"`
	Generator string `json:"x-generator"`
	Revision  int    `json:"x-revision,omitempty"`
}

const (
	generator   = "Millrace"
	revisionKey = "x-revision"
)

func (s Service) info() info {
	if s.coarse {
		return info{s.Name, "1", generator, 0}
	}
	return info{s.Name, "1", generator, 2}
}

func (s Service) schemaOf(t reflect.Type, d direction, a addressing) (*schema, error) {
	described, err := describer{direction: d, coarse: s.coarse}.describe(t, a)
	if err != nil {
		return nil, fmt.Errorf("the type %s has no form in JSON: %w", t, err)
	}
	return described, nil
}

type asyncAPI struct {
	Version    string               `json:"asyncapi"`
	Info       info                 `json:"info"`
	Channels   map[string]channel   `json:"channels"`
	Operations map[string]operation `json:"operations"`
}

// channel is a topic. Its address lacks TOPIC_PREFIX, so one document serves every environment.
type channel struct {
	Address  string             `json:"address"`
	Format   string             `json:"x-format"`
	Messages map[string]message `json:"messages"`
}

// operation is a consumer, or what one module sends to one topic.
type operation struct {
	Action   direction   `json:"action"`
	Channel  reference   `json:"channel"`
	Messages []reference `json:"messages"`
	Ignores  []string    `json:"x-ignores,omitempty"`
}

type reference struct {
	To string `json:"$ref"`
}

type message struct {
	Name          string   `json:"name"`
	OtherNames    []string `json:"x-other-names,omitempty"` // under which the same handler takes it
	Description   string   `json:"description,omitempty"`
	ContentType   string   `json:"contentType,omitempty"`
	OrderingKey   string   `json:"x-ordering-key,omitempty"`
	CorrelationID struct {
		Location string `json:"location"`
	} `json:"correlationId"`
	Headers *schema `json:"headers,omitempty"`
	Payload *schema `json:"payload"`
	Struct  *schema `json:"x-struct,omitempty"`
}

// AsyncAPI returns the service's topics and events as AsyncAPI 3. The same code always gives the same text.
func (s Service) AsyncAPI() ([]byte, error) {
	b := builder{s, asyncAPI{"3.0.0", s.info(), map[string]channel{}, map[string]operation{}}}
	for _, m := range s.Modules {
		for _, c := range m.Consumers {
			if err := b.addConsumer(c); err != nil {
				return nil, fmt.Errorf("consumer %s: %w", c.Name, err)
			}
		}
		for _, e := range m.Emits {
			if err := b.add(identifier(m.Name+".sends."+e.Topic), send, e.Topic, []string{e.Type}, e.GoType, e.OrderingKey); err != nil {
				return nil, fmt.Errorf("module %s: %w", m.Name, err)
			}
		}
	}
	return indented(b.document)
}

type builder struct {
	Service
	document asyncAPI
}

func (b builder) addConsumer(c handlers.Consumer) error {
	if c.Schedule != nil {
		return nil
	}
	for _, h := range c.Handlers {
		if err := b.add(c.Name, receive, c.Topic, h.Types, h.GoType, h.OrderingKey); err != nil {
			return err
		}
	}
	op := b.document.Operations[c.Name]
	op.Ignores = c.Options.Ignore
	b.document.Operations[c.Name] = op
	return nil
}

// add gives an operation a message for each name of one struct.
func (b builder) add(operationID string, d direction, topic string, names []string, t reflect.Type, key func(emit.Event) string) error {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	channelID := identifier(topic)
	ch, known := b.document.Channels[channelID]
	if !known {
		ch = channel{topic, cmp.Or(b.Formats[topic], defaultFormat), map[string]message{}}
		b.document.Channels[channelID] = ch
	}
	op := b.document.Operations[operationID]
	op.Action, op.Channel = d, reference{"#/channels/" + channelID}

	for _, name := range names {
		fields, err := b.schemaOf(t, d, eitherWay)
		if err != nil {
			return err
		}
		e := envelopeOf(ch.Format, name, d)
		if fields.Type == "" && !b.coarse { // An event is an object, whatever its own methods make of it.
			fields = &schema{Type: "object", AdditionalProperties: fields}
		}
		m := message{Name: name, Description: e.about, ContentType: e.contentType, Headers: e.headers, Payload: e.wrap(fields)}
		m.OtherNames = slices.DeleteFunc(slices.Clone(names), func(other string) bool { return other == name })
		m.CorrelationID.Location = "$message.header#/correlation_id"
		if b.withStructs {
			m.Struct = fields
		}
		if key != nil {
			m.OrderingKey = describeKey(t, key)
		}
		messageID := operationID + "." + identifier(name)
		if _, repeated := ch.Messages[messageID]; !repeated {
			op.Messages = append(op.Messages, reference{op.Channel.To + "/messages/" + messageID})
		}
		ch.Messages[messageID] = m
	}
	b.document.Operations[operationID] = op
	return nil
}

// describeKey shows which fields a key is made of, as in "{walletId}".
func describeKey(t reflect.Type, key func(emit.Event) string) (text string) {
	defer func() {
		if recover() != nil { // It counts on what Validate would have checked.
			text = "(worked out from the event)"
		}
	}()
	specimen, paths := fingerprint.Specimen(t, false)
	text = key(specimen.(emit.Event))
	if path, isField := paths[text]; isField {
		return "{" + path + "}"
	}
	return text
}

var notInIdentifiers = regexp.MustCompile(`[^A-Za-z0-9._-]`)

// identifier writes in hex the characters that a reference could not hold.
func identifier(name string) string {
	return notInIdentifiers.ReplaceAllStringFunc(name, func(other string) string { return fmt.Sprintf("_%x_", other) })
}

func indented[Document any](document Document) ([]byte, error) {
	text, err := json.MarshalIndent(document, "", "  ")
	return append(text, '\n'), err
}
