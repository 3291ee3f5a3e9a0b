// Package protodata turns Protobuf into the JSON that fills a handler's struct.
package protodata

import (
	"encoding/json"
	"fmt"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"
)

// maxDepth is the limit of Protobuf's own runtimes for C++ and Java.
const maxDepth = 100

// ToJSON follows Protobuf's JSON mapping, with its lowerCamelCase names, but
// for one thing: 64-bit integers stay numbers, so that they fit a Go int64.
func ToJSON(descriptor protoreflect.MessageDescriptor, body []byte) ([]byte, error) {
	m := dynamicpb.NewMessage(descriptor)
	if err := (proto.UnmarshalOptions{RecursionLimit: maxDepth}).Unmarshal(body, m); err != nil {
		return nil, fmt.Errorf("the body is no valid %s: %w", descriptor.FullName(), err)
	}
	return object{m}.MarshalJSON()
}

// FromJSON refuses a member that the message lacks, which would otherwise be dropped.
func FromJSON(descriptor protoreflect.MessageDescriptor, data []byte) ([]byte, error) {
	m := dynamicpb.NewMessage(descriptor)
	if err := protojson.Unmarshal(data, m); err != nil {
		return nil, fmt.Errorf("the event does not fit %s: %w", descriptor.FullName(), err)
	}
	return proto.MarshalOptions{Deterministic: true}.Marshal(m)
}

type object struct{ protoreflect.Message }

func (o object) MarshalJSON() ([]byte, error) {
	descriptor := o.Descriptor()
	fields := descriptor.Fields()
	switch name := descriptor.FullName(); {
	case name == "google.protobuf.Int64Value" || name == "google.protobuf.UInt64Value":
		return json.Marshal(o.Get(fields.Get(0)).Interface())
	case name.Parent() == "google.protobuf": // A timestamp, for one, has a form of its own.
		return protojson.Marshal(o.Interface())
	}
	members := map[string]any{}
	for i := range fields.Len() {
		field := fields.Get(i)
		// The wire leaves out an enum's first value, which has a name all the same.
		if o.Has(field) || field.Enum() != nil && !field.HasPresence() && !field.IsList() {
			members[field.JSONName()] = member(field, o.Get(field))
		}
	}
	return json.Marshal(members)
}

func member(field protoreflect.FieldDescriptor, value protoreflect.Value) any {
	switch {
	case field.IsList():
		items := make([]any, value.List().Len())
		for i := range items {
			items[i] = single(field, value.List().Get(i))
		}
		return items
	case field.IsMap():
		entries := map[string]any{}
		for key, entry := range value.Map().Range {
			entries[key.String()] = single(field.MapValue(), entry)
		}
		return entries
	}
	return single(field, value)
}

func single(field protoreflect.FieldDescriptor, value protoreflect.Value) any {
	if field.Message() != nil {
		return object{value.Message()}
	}
	if field.Enum() != nil {
		if known := field.Enum().Values().ByNumber(value.Enum()); known != nil {
			return known.Name()
		}
	}
	return value.Interface()
}
