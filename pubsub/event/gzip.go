package event

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/internal/wire"
)

// MaxDecoded is the most that a body may grow to when it is decompressed or decoded.
const MaxDecoded = 8 << 20

var errTooLarge = fmt.Errorf("the body is too large once decoded: the limit is %d bytes", MaxDecoded)

// Weight returns how many bytes a message takes once its body is decompressed.
func Weight(msg *message.Message) int {
	weight := len(msg.Payload)
	if size, compressed := inflatedSize(msg); compressed && size <= MaxDecoded {
		weight += int(size)
	}
	for name, value := range msg.Metadata {
		weight += len(name) + len(value)
	}
	return weight
}

// inflatedSize reads the size that a gzip stream gives in its last four bytes.
func inflatedSize(msg *message.Message) (size int64, compressed bool) {
	body := msg.Payload
	if len(body) < 4 || body[0] != 0x1f || body[1] != 0x8b {
		return 0, false
	}
	// Spring writes the character set after it, as in "gzip, UTF-8".
	encoding := strings.ToLower(wire.Header(msg, "content-encoding", ContentEncoding))
	return int64(binary.LittleEndian.Uint32(body[len(body)-4:])), strings.Contains(encoding, "gzip")
}

// Inflate returns a copy of a compressed message with its plain body, and any other message as it is.
func Inflate(msg *message.Message) (*message.Message, error) {
	size, compressed := inflatedSize(msg)
	if !compressed {
		return msg, nil
	}
	if size > MaxDecoded {
		return nil, fmt.Errorf("gzip: the stream is cut off, or %w", errTooLarge)
	}
	stream, err := gzip.NewReader(bytes.NewReader(msg.Payload))
	if err != nil {
		return nil, fmt.Errorf("the body is not valid gzip: %w", err)
	}
	body, err := io.ReadAll(io.LimitReader(stream, size+1))
	if err != nil {
		return nil, fmt.Errorf("the body is not valid gzip: %w", err)
	}
	if int64(len(body)) > size {
		return nil, errors.New("the body is not valid gzip: it is longer than it says, or is several streams")
	}
	return &message.Message{UUID: msg.UUID, Metadata: msg.Metadata, Payload: body}, nil
}
