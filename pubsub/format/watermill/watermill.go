// Package watermill reads and writes the messages of Watermill's cqrs marshalers, for JSON and for Protobuf.
//
// A Protobuf message carries no schema. Import its generated package, which registers one.
//
// Importing it makes the format known by name:
//
//	import _ "example.com/millrace/pubsub/format/watermill"
package watermill

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format"
	"example.com/millrace/pubsub/format/internal/gotype"
	"example.com/millrace/pubsub/format/internal/protodata"
)

// JSON and Protobuf both read either, and write their own.
var (
	JSON     = event.Format{Name: "watermill", Read: read, Write: writeJSON}
	Protobuf = event.Format{Name: "watermill-protobuf", Read: read, Write: writeProtobuf}
)

func init() {
	format.Register(JSON.Name, format.Always(JSON))
	format.Register(Protobuf.Name, format.Always(Protobuf))
}

const nameHeader = "name"

func read(_ context.Context, msg *message.Message, handled event.Handled) (event.Decoded, error) {
	name := msg.Metadata[nameHeader]
	d := event.Decoded{Envelope: event.Envelope{ID: msg.UUID, Type: handled.Class(name)}, Data: msg.Payload}
	if name == "" {
		return d, errors.New(`the message has no "name" header, which Watermill's cqrs marshalers set`)
	}
	// Protobuf can begin with a line break and a brace, so the whole body is checked.
	if event.Decode(msg.Payload, &struct{}{}) == nil {
		return d, nil
	}
	schema, err := findSchema(name)
	if err != nil {
		return d, fmt.Errorf("the body is not JSON, and %w", err)
	}
	d.Data, err = protodata.Message{Descriptor: schema.Descriptor()}.ToJSON(msg.Payload, gotype.Of(handled(d.Type)))
	return d, err
}

// writeJSON names the event as cqrs does by default, with its Go package, unless it has chosen a name.
func writeJSON(e event.Outgoing, msg *message.Message) error {
	msg.Metadata[nameHeader] = e.Type
	if e.GoType != nil && e.GoType.Name() == e.Type {
		msg.Metadata[nameHeader] = e.GoType.String()
	}
	msg.Payload = e.Data
	return nil
}

func writeProtobuf(e event.Outgoing, msg *message.Message) error {
	schema, err := findSchema(e.Type)
	if err != nil {
		return err
	}
	msg.Metadata[nameHeader] = goName(schema)
	msg.Metadata["content-type"] = "application/protobuf"
	msg.Payload, err = protodata.Message{Descriptor: schema.Descriptor()}.FromJSON(e.Data, gotype.Of(e.GoType))
	return err
}

func goName(schema protoreflect.MessageType) string {
	return strings.TrimPrefix(fmt.Sprintf("%T", schema.Zero().Interface()), "*")
}

// schemas lists the imported messages under each name that may stand for them.
var schemas = sync.OnceValue(func() map[string][]protoreflect.MessageType {
	byName := map[string][]protoreflect.MessageType{}
	for schema := range protoregistry.GlobalTypes.RangeMessages {
		names := []string{goName(schema), string(schema.Descriptor().FullName()), event.LastPart(goName(schema))}
		for _, name := range slices.Compact(names) {
			byName[name] = append(byName[name], schema)
		}
	}
	return byName
})

// findSchema takes a Go name, a Protobuf name, or the last part of one.
func findSchema(name string) (protoreflect.MessageType, error) {
	found := schemas()[name]
	if len(found) == 0 {
		found = schemas()[event.LastPart(name)]
	}
	if len(found) != 1 {
		return nil, fmt.Errorf("%d imported Protobuf messages are named %.100q; import exactly one's generated package",
			len(found), name)
	}
	return found[0], nil
}
