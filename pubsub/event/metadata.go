package event

import (
	"cmp"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Names in a message's Metadata for what brokers carry outside the headers.
const (
	Topic     = "_topic"      // where an emitted message goes
	Key       = "_key"        // the ordering key: Kafka's record key, AMQP's routing key
	Timestamp = "_timestamp"  // the broker's date for a received message
	MessageID = "_message_id" // AMQP's message_id

	// An emitted message with these is a timer's event.
	Timer    = "_timer"
	TimerDue = "_timer_due"

	// Finished is on a message that a rebuild has read, and that its consumer had finished before.
	Finished = "_millrace_finished"
	// Erased is all that is left of a message that an operator has erased.
	Erased = "_millrace_erased"

	// These are AMQP's too.
	TypeProperty    = "_amqp_type"
	ContentType     = "_amqp_content_type"
	ContentEncoding = "_amqp_content_encoding"
	RoutingKey      = "_amqp_routing_key" // for an emitted message whose routing key is not its ordering key

	// CorrelationID is the header that Watermill's middleware of that name uses.
	CorrelationID = "correlation_id"

	// UUIDHeader is where Watermill's clients put a message's UUID.
	UUIDHeader = "_watermill_message_uuid"
)

// Every broker takes what is within these limits, so a swap refuses nothing new.
const (
	MaxSize = 960 << 10 // Kafka's default 1 MiB, less room for headers
	MaxKey  = 255       // an AMQP routing key
)

const alphanumeric = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

// CheckName refuses a topic, consumer or service name that some broker could not hold.
func CheckName(name string) error {
	if name == "" || len(name) > 100 || !strings.Contains(alphanumeric, name[:1]) || strings.TrimLeft(name, alphanumeric+"._-") != "" {
		return fmt.Errorf("%.120q is not a valid name: "+
			"use up to 100 letters, digits, dots, dashes and underscores, starting with a letter or digit", name)
	}
	return nil
}

// CheckTopic refuses a name that no broker could hold. It is for topics that others have named.
// One that passes only this and not [CheckName], such as Namespace:Type, may not suit every broker.
func CheckTopic(name string) error {
	if name == "" || len(name) > 255 || !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return fmt.Errorf("%.120q is not a valid name: use up to 255 bytes of UTF-8, without control characters", name)
	}
	return nil
}

// CheckLimits refuses a message that is too large to send.
func CheckLimits(msg *message.Message) error {
	if len(msg.Payload) > MaxSize {
		return fmt.Errorf("the event is too large: %d bytes, and the limit is %d", len(msg.Payload), MaxSize)
	}
	if key := msg.Metadata[Key]; len(key) > MaxKey {
		return fmt.Errorf("the ordering key is too long: %d bytes, and the limit is %d", len(key), MaxKey)
	}
	if key := msg.Metadata[RoutingKey]; len(key) > MaxKey {
		return fmt.Errorf("the routing key is too long: %d bytes, and the limit is %d", len(key), MaxKey)
	}
	return nil
}

// maxHeaders is what Kafka's limit leaves beside the largest event.
const maxHeaders = 12 << 10

// CheckHeaders refuses headers that some broker could not carry, or whose names are taken.
func CheckHeaders(headers map[string]string) error {
	size := 0
	for name, value := range headers {
		if name == "" || len(name) > MaxKey || !utf8.ValidString(name) || !isHeader(name) || name == "CC" || name == "BCC" {
			return fmt.Errorf("%.100q cannot be a header's name", name)
		}
		size += len(name) + len(value) + 8 // A broker stores their lengths too.
	}
	if size > maxHeaders {
		return fmt.Errorf("the headers are too large: %d bytes, and the limit is %d", size, maxHeaders)
	}
	return nil
}

// isHeader is false for the names under which metadata holds what is not a header.
func isHeader(name string) bool {
	switch name {
	case Topic, Key, Timestamp, Timer, TimerDue, MessageID, Finished, Erased,
		TypeProperty, ContentType, ContentEncoding, RoutingKey, UUIDHeader:
		return false
	}
	return true
}

// ForWire returns a copy of msg with only the metadata that is sent as headers.
func ForWire(msg *message.Message) *message.Message {
	wire := &message.Message{UUID: msg.UUID, Payload: msg.Payload, Metadata: message.Metadata{}}
	for name, value := range msg.Metadata {
		if isHeader(name) {
			wire.Metadata[name] = value
		}
	}
	return wire
}

// Received records what the broker knows of msg, over any header that claims the same names.
func Received(msg *message.Message, key, messageID string, at time.Time) {
	var timestamp string
	if at.Unix() > 0 {
		timestamp = at.UTC().Format(time.RFC3339Nano)
	}
	for _, field := range [][2]string{{Key, key}, {MessageID, messageID}, {Timestamp, timestamp}, {Finished}, {Erased}} {
		if field[1] == "" {
			delete(msg.Metadata, field[0])
		} else {
			msg.Metadata[field[0]] = field[1]
		}
	}
}

// PackHeaders returns msg's UUID and metadata for a text column, less any that are named. They are
// URL-encoded, which unlike JSON keeps every byte.
func PackHeaders(msg *message.Message, without ...string) string {
	names := slices.AppendSeq(make([]string, 0, 8), maps.Keys(msg.Metadata))
	if _, named := msg.Metadata[UUIDHeader]; msg.UUID != "" && !named {
		names = append(names, UUIDHeader)
	}
	names = slices.DeleteFunc(names, func(name string) bool { return slices.Contains(without, name) })
	slices.Sort(names)
	packed := make([]byte, 0, 256)
	for i, name := range names {
		value := msg.Metadata[name]
		if name == UUIDHeader {
			value = cmp.Or(msg.UUID, value)
		}
		if i > 0 {
			packed = append(packed, '&')
		}
		packed = append(append(append(packed, url.QueryEscape(name)...), '='), url.QueryEscape(value)...)
	}
	return string(packed)
}

// Unpack rebuilds a message from PackHeaders' text and its body.
func Unpack(headers string, body []byte) *message.Message {
	msg := message.NewMessage("", body)
	for pair := range strings.SplitSeq(headers, "&") { // url.ParseQuery gives up on many pairs
		if name, value, ok := strings.Cut(pair, "="); ok {
			name, _ = url.QueryUnescape(name) // PackHeaders escaped both
			msg.Metadata[name], _ = url.QueryUnescape(value)
		}
	}
	msg.UUID = msg.Metadata[UUIDHeader]
	delete(msg.Metadata, UUIDHeader)
	return msg
}
