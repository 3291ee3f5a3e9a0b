package confluent

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"reflect"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"

	"github.com/google/uuid"
	"github.com/twmb/avro"

	"example.com/millrace/pubsub/event"
)

// avroSchema is one record, or a union of the records of a topic.
type avroSchema struct {
	union    bool
	branches []*avroRecord
}

type avroRecord struct {
	record
	node    avro.SchemaNode
	schema  *avro.Schema
	readers sync.Map // of *avro.Schema, resolved for a handler's struct
}

func compileAvro(text string, imports []source) (codec, error) {
	var names avro.SchemaCache
	for _, imported := range imports {
		if _, err := names.Parse(imported.text); err != nil {
			return nil, err
		}
	}
	schema, err := names.Parse(text)
	if err != nil {
		return nil, err
	}
	root := schema.Root().ExpandReferences()
	s := avroSchema{union: len(root.Branches) > 0}
	nodes := root.Branches
	if !s.union {
		nodes = []avro.SchemaNode{*root}
	}
	for _, node := range nodes {
		r := &avroRecord{node: node}
		r.name = strings.TrimPrefix(node.Namespace+"."+node.Name, ".")
		for _, field := range node.Fields {
			r.fields = append(r.fields, field.Name)
		}
		if r.schema, err = node.Schema(); err != nil {
			return nil, err
		}
		s.branches = append(s.branches, r)
	}
	return s, nil
}

func (s avroSchema) decode(body []byte, handled event.Handled) (string, []byte, error) {
	r := s.branches[0]
	if s.union {
		branch, size := binary.Varint(body)
		if size <= 0 || branch < 0 || branch >= int64(len(s.branches)) {
			return "", nil, errors.New("the body is none of the union's records")
		}
		r = s.branches[branch]
		body = body[size:]
	}
	schema, err := r.readerFor(handled(handled.Class(r.name)))
	if err != nil {
		return "", nil, err
	}
	var value any
	rest, err := schema.Decode(body, &value)
	if err == nil && len(rest) > 0 {
		err = fmt.Errorf("%d bytes are left over", len(rest))
	}
	if err == nil {
		value, err = plainValue(value)
	}
	if err != nil {
		return "", nil, fmt.Errorf("the body is no valid %s: %w", r.name, err)
	}
	r.addFormerNames(value)
	data, err := json.Marshal(value)
	return r.name, data, err
}

// readerFor applies Avro's schema resolution, with its defaults and aliases, for
// an event that has the method AvroSchema() string. Any other reads what was written.
func (r *avroRecord) readerFor(t reflect.Type) (*avro.Schema, error) {
	if t == nil {
		return r.schema, nil
	}
	e, ok := reflect.TypeAssert[interface{ AvroSchema() string }](reflect.New(t))
	if !ok {
		return r.schema, nil
	}
	if resolved, ok := r.readers.Load(t); ok {
		return resolved.(*avro.Schema), nil
	}
	reader, err := avro.Parse(e.AvroSchema())
	if err == nil {
		reader, err = avro.Resolve(r.schema, reader)
	}
	if err != nil {
		return nil, fmt.Errorf("the AvroSchema of %s cannot read the message's: %w", t, err)
	}
	r.readers.Store(t, reader)
	return reader, nil
}

// addFormerNames lets a struct go on reading a field that the producer has renamed with an alias.
func (r *avroRecord) addFormerNames(value any) {
	members, _ := value.(map[string]any)
	for _, field := range r.node.Fields {
		for _, alias := range field.Aliases {
			if _, taken := members[alias]; !taken && members[field.Name] != nil {
				members[alias] = members[field.Name]
			}
		}
	}
}

// plainValue gives decimals and UUIDs the form that JSON has for them.
func plainValue(value any) (_ any, err error) {
	switch value := value.(type) {
	case map[string]any:
		for name := range value {
			if value[name], err = plainValue(value[name]); err != nil {
				return nil, err
			}
		}
	case []any:
		for i := range value {
			if value[i], err = plainValue(value[i]); err != nil {
				return nil, err
			}
		}
	case *big.Rat:
		digits, _ := value.FloatPrec()
		return json.Number(value.FloatString(digits)), nil
	case [16]byte:
		return uuid.UUID(value), nil
	case string:
		if !utf8.ValidString(value) { // JSON would replace the bad bytes, and so merge different values.
			return nil, errors.New("a string is not UTF-8")
		}
	}
	return value, nil
}

func (s avroSchema) encode(e event.Outgoing) (body []byte, err error) {
	records := make([]record, len(s.branches))
	for i, branch := range s.branches {
		records[i] = branch.record
	}
	i, err := choose(records, e.Type)
	if err != nil {
		return nil, err
	}
	data, err := records[i].withEnvelope(e)
	if err != nil {
		return nil, err
	}
	var value any
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		return nil, err
	}
	if value, err = avroValue(s.branches[i].node, value); err != nil {
		return nil, err
	}
	if s.union {
		body = binary.AppendVarint(body, int64(i))
	}
	return s.branches[i].schema.AppendEncode(body, value)
}

// avroValue turns JSON's base64 back into bytes, and refuses a field that the schema would drop.
func avroValue(node avro.SchemaNode, value any) (_ any, err error) {
	present := slices.DeleteFunc(slices.Clone(node.Branches), func(n avro.SchemaNode) bool { return n.Type == "null" })
	if len(present) == 1 {
		node = present[0]
	}
	switch value := value.(type) {
	case string:
		if (node.Type == "bytes" || node.Type == "fixed") && node.LogicalType == "" {
			return base64.StdEncoding.DecodeString(value)
		}
	case []any:
		for i := 0; node.Items != nil && i < len(value) && err == nil; i++ {
			value[i], err = avroValue(*node.Items, value[i])
		}
	case map[string]any:
		for name := range value {
			i := slices.IndexFunc(node.Fields, func(f avro.SchemaField) bool { return f.Name == name })
			switch {
			case node.Values != nil:
				value[name], err = avroValue(*node.Values, value[name])
			case i >= 0:
				value[name], err = avroValue(node.Fields[i].Type, value[name])
			case node.Type == "record":
				err = fmt.Errorf("the record %s has no field %q", node.Name, name)
			}
			if err != nil {
				return nil, err
			}
		}
	}
	return value, err
}
