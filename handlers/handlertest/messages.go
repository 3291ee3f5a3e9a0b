package handlertest

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/outbox"
)

// Raw is a message as a producer sends it. Pass it wherever the kit takes an event.
type Raw struct {
	Body    string
	Key     string // the ordering key
	Headers map[string]string
}

// Validate implements handlers.Event.
func (Raw) Validate() error { return nil }

// message does not validate e, so that a test can send a bad one.
func (k *Kit) message(e handlers.Event) *message.Message {
	k.t.Helper()
	if raw, ok := e.(Raw); ok {
		headers := &message.Message{Metadata: raw.Headers}
		msg := event.Unpack(event.PackHeaders(headers), []byte(raw.Body)) // This reads Watermill's UUID header.
		event.Received(msg, raw.Key, "", time.Time{})
		return msg
	}
	wireName, err := json.Marshal(emit.WireName(reflect.TypeOf(e)))
	require.NoError(k.t, err)
	fields := map[string]json.RawMessage{"type": wireName}
	body, err := json.Marshal(e)
	require.NoError(k.t, err)
	require.NoError(k.t, json.Unmarshal(body, &fields))
	body, err = json.Marshal(fields)
	require.NoError(k.t, err)
	return message.NewMessage(typedPrefix+rand.Text(), body)
}

// typedPrefix begins the id of a message that the kit has made from a struct.
const typedPrefix = "kit_"

// originOf gives structs a partition of their own. A struct does not say what
// key it would be sent with, so it must not be held behind one that waits from an earlier call.
func originOf(msgs []*message.Message) backend.Origin {
	if len(msgs) > 0 && strings.HasPrefix(msgs[0].UUID, typedPrefix) {
		return backend.Origin{Partition: msgs[0].UUID}
	}
	return backend.Origin{}
}

// orTyped lets a test give a struct to a consumer whose topic has a format. Only a [Raw] goes through that format.
func orTyped(f event.Format) event.Format {
	read := f.Read
	f.Read = func(ctx context.Context, msg *message.Message, handled event.Handled) (event.Decoded, error) {
		if strings.HasPrefix(msg.UUID, typedPrefix) {
			return event.Flat.Read(ctx, msg, handled)
		}
		return read(ctx, msg, handled)
	}
	return f
}

// Emitted is an event that a handler's transaction left in the outbox.
type Emitted struct {
	Topic, Key, Type string
	// JSON holds the event's own fields, without eventId, type and occurredAt.
	JSON string
}

// HeadersOf returns the headers of an event that the kit has returned. Of equal events, it knows the last.
func (k *Kit) HeadersOf(e Emitted) map[string]string {
	k.t.Helper()
	return maps.Clone(event.ForWire(k.messagesOf([]Emitted{e})[0]).Metadata)
}

// messagesOf takes equal events for the latest of their kind.
func (k *Kit) messagesOf(emitted []Emitted) []*message.Message {
	k.t.Helper()
	k.mu.Lock()
	defer k.mu.Unlock()
	msgs := make([]*message.Message, len(emitted))
	taken := map[Emitted]int{}
	for i, e := range slices.Backward(emitted) {
		taken[e]++
		require.LessOrEqual(k.t, taken[e], len(k.sent[e]), "no such event was emitted")
		msgs[i] = k.sent[e][len(k.sent[e])-taken[e]]
	}
	return msgs
}

func (k *Kit) takeEmitted() []Emitted {
	k.t.Helper()
	return k.describe(k.takeOutbox())
}

func (k *Kit) takeOutbox() (msgs []*message.Message) {
	k.t.Helper()
	type row struct {
		topic, headers string
		payload        []byte
	}
	rows, err := postgres.Select(k.t.Context(), k.DB, func(r *row) []any { return []any{&r.topic, &r.headers, &r.payload} },
		`WITH taken AS (DELETE FROM millrace_outbox RETURNING *) SELECT topic, headers, payload FROM taken ORDER BY id`)
	require.NoError(k.t, err)
	for _, r := range rows {
		msgs = append(msgs, outbox.Unpack(r.topic, r.headers, r.payload))
	}
	return msgs
}

func (k *Kit) describe(msgs []*message.Message) (emitted []Emitted) {
	k.t.Helper()
	for _, msg := range msgs {
		topic := msg.Metadata[event.Topic]
		decoded, err := k.formats[topic].Decode(k.t.Context(), msg, event.Everything)
		require.NoError(k.t, err)
		var fields map[string]json.RawMessage
		require.NoError(k.t, json.Unmarshal(decoded.Data, &fields))
		if decoded.Flat || string(fields["eventId"]) == strconv.Quote(decoded.ID) {
			delete(fields, "eventId")
			delete(fields, "type")
			delete(fields, "occurredAt")
		}
		own, err := json.Marshal(fields)
		require.NoError(k.t, err)

		e := Emitted{topic, msg.Metadata[event.Key], decoded.Type, string(own)}
		k.mu.Lock()
		k.sent[e] = append(k.sent[e], msg)
		k.mu.Unlock()
		emitted = append(emitted, e)
	}
	return emitted
}
