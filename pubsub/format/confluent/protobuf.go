package confluent

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/bufbuild/protocompile"
	"google.golang.org/protobuf/reflect/protoreflect"

	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format/internal/protodata"
)

// protoFile is a .proto file. A body begins with the place of its message in that file.
type protoFile struct {
	messages protoreflect.MessageDescriptors
}

func compileProtobuf(ctx context.Context, text string, imports []source) (codec, error) {
	const main = "(the schema)"
	files := map[string]string{main: text}
	for _, imported := range imports {
		files[imported.name] = imported.text
	}
	resolver := &protocompile.SourceResolver{Accessor: protocompile.SourceAccessorFromMap(files)}
	compiler := protocompile.Compiler{Resolver: protocompile.WithStandardImports(resolver)}
	compiled, err := compiler.Compile(ctx, main)
	if err != nil {
		return nil, err
	}
	return protoFile{compiled[0].Messages()}, nil
}

func (f protoFile) decode(body []byte, _ event.Handled) (string, []byte, error) {
	const maxNesting = 32
	path, body, err := framing.DecodeIndex(body, maxNesting)
	if err != nil {
		return "", nil, errors.New("the body does not say which of the schema's messages it is")
	}
	var message protoreflect.MessageDescriptor
	messages := f.messages
	for _, i := range path {
		if i < 0 || i >= messages.Len() {
			return "", nil, fmt.Errorf("the schema has no message at %v", path)
		}
		message = messages.Get(i)
		messages = message.Messages()
	}
	data, err := protodata.ToJSON(message, body)
	return string(message.FullName()), data, err
}

func (f protoFile) encode(e event.Outgoing) ([]byte, error) {
	records := make([]record, f.messages.Len())
	for i := range records {
		message := f.messages.Get(i)
		records[i].name = string(message.FullName())
		for n := range message.Fields().Len() {
			records[i].fields = append(records[i].fields, message.Fields().Get(n).JSONName())
		}
	}
	i, err := choose(records, e.Type)
	if err != nil {
		return nil, err
	}
	data, err := records[i].withEnvelope(e)
	if err != nil {
		return nil, err
	}
	body, err := protodata.FromJSON(f.messages.Get(i), data)
	path := []byte{0} // This is short for the first message.
	if i > 0 {
		path = binary.AppendVarint(binary.AppendVarint(nil, 1), int64(i))
	}
	return append(path, body...), err
}
