package event

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/internal/wire"
)

// Format is one way to put events in messages. The zero Format is the default: it
// writes flat events, and reads those, CloudEvents and the types that frameworks put in headers.
type Format struct {
	// Name is what a module or TOPIC_FORMATS calls it.
	Name string

	// Read takes a message apart, and must not change it. With an error it still returns the
	// id and type if it found them. The error parks the message, unless it wraps [ErrUnavailable]
	// or [ErrTombstone], or the type is one that the consumer does not handle.
	Read func(ctx context.Context, msg *message.Message, handled Handled) (Decoded, error)

	// Write sets the message's payload, and any headers. It is optional. It runs in the
	// handler's transaction, so it must call no server: it returns [ErrUnprepared] instead.
	Write func(e Outgoing, msg *message.Message) error

	// Prepare fetches what Write needs for a topic. It is optional, and runs outside any transaction.
	Prepare func(ctx context.Context, topic string) error

	// Check tries the format's server, for the check command. It is optional.
	Check func(ctx context.Context) error
}

// These are the errors of a [Format] that do not park a message.
var (
	ErrUnavailable = errors.New("unavailable")
	ErrTombstone   = errors.New("the message is a tombstone")
	ErrUnprepared  = errors.New("the format is not prepared for this topic")
)

// Decoded is an event that a format has read.
type Decoded struct {
	// If the date is zero, the broker's is used.
	Envelope

	// Data is the JSON object that fills the handler's struct.
	Data []byte

	// Key and CorrelationID are set by a format that carries them itself.
	Key, CorrelationID string

	// Flat says that the message was read just as [Read] reads it.
	Flat bool
}

// Outgoing is an event for a format to write.
type Outgoing struct {
	Envelope
	Data    []byte       // the event's own fields, as a compact JSON object
	GoType  reflect.Type // nil for an event from the publish command
	Service string
	Topic   string
}

// Handled returns the struct that the consumer reads an event type into, or nil if it does not handle that type.
type Handled func(eventType string) reflect.Type

// Everything is a [Handled] for reading a message without a consumer.
func Everything(string) reflect.Type { return reflect.TypeFor[struct{}]() }

// Class returns the first of the names that is handled, whole or by its last part:
// com.example.OrderPlaced matches OrderPlaced. If none is, it returns the first that is not empty.
func (h Handled) Class(names ...string) string {
	for _, name := range names {
		if name != "" && h(name) != nil {
			return name
		}
		// A class's name has a capital. Otherwise order.created and user.created would be one type.
		if last := LastPart(name); last != strings.ToLower(last) && h(last) != nil {
			return last
		}
	}
	return cmp.Or(names...)
}

// LastPart returns a class's name without its package, its outer class, or the assembly that .NET adds after a comma.
func LastPart(class string) string {
	class, _, _ = strings.Cut(class, ",")
	return class[strings.LastIndexAny(class, `.:$+\`)+1:]
}

// Flat is the format that reads flat events and nothing else.
var Flat = Format{
	Name:  "flat",
	Write: writeFlat,
	Read: func(_ context.Context, msg *message.Message, _ Handled) (Decoded, error) {
		return readFlat(msg).decoded(msg)
	},
}

func (f flat) decoded(msg *message.Message) (Decoded, error) {
	return Decoded{Envelope: f.Envelope, Data: msg.Payload, Flat: true}, f.err
}

// Decode is Read, with what all formats share: gzip, the limit on size, and the broker's date.
func (f Format) Decode(ctx context.Context, msg *message.Message, handled Handled) (d Decoded, err error) {
	if msg.Metadata[Erased] != "" {
		return Decoded{}, ErrTombstone
	}
	plain, err := Inflate(msg)
	if err != nil {
		return Decoded{}, err
	}
	read := func(msg *message.Message) (Decoded, error) {
		if f.Read == nil {
			return readDefault(msg, handled)
		}
		return f.Read(ctx, msg, handled)
	}
	d, ok := readAroundFlaws(plain, handled, read)
	if !ok {
		d, err = read(plain)
	}
	if d.OccurredAt.IsZero() {
		d.OccurredAt = wire.Date(msg.Metadata[Timestamp])
	}
	if err == nil && len(d.Data) > max(MaxDecoded, len(msg.Payload)) {
		err = errTooLarge
	}
	if err == nil && strings.TrimSpace(d.Type) == "" && !d.Flat {
		err = fmt.Errorf("the format %s found no event type in the message", f.Name)
	}
	return d, err
}

// Encode is Write, or for the zero Format the flat event.
func (f Format) Encode(e Outgoing, msg *message.Message) error {
	switch {
	case f.Read == nil:
		return writeFlat(e, msg)
	case f.Write == nil:
		return fmt.Errorf("the topic %s has the format %s, which can only be read", e.Topic, f.Name)
	}
	return f.Write(e, msg)
}
