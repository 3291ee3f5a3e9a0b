package format_test

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/sr"
	"github.com/twmb/franz-go/pkg/sr/srfake"

	_ "example.com/millrace/pubsub/all"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format"
)

type Noted struct {
	ShelfID string   `json:"shelfId"`
	Count   int64    `json:"count"`
	Lines   []string `json:"lines"`
}

// BenchmarkFormats takes an event from its struct to a message and back, beside package json alone.
// debezium is only read, and Watermill's Protobuf is converted as the registry's is.
func BenchmarkFormats(b *testing.B) {
	registry := srfake.New()
	defer registry.Close()
	registry.SeedSchema("avro-value", 1, 1, sr.Schema{Schema: `{"type":"record","name":"Noted","fields":[{"name":"eventId","type":"string"},
		{"name":"shelfId","type":"string"},{"name":"count","type":"long"},{"name":"lines","type":{"type":"array","items":"string"}}]}`})
	registry.SeedSchema("protobuf-value", 1, 2, sr.Schema{Type: sr.TypeProtobuf, Schema: `syntax = "proto3";
		message Noted { string event_id = 1; string shelf_id = 2; int64 count = 3; repeated string lines = 4; }`})
	topics := []string{"json", "flat", "cloudevents", "cloudevents-binary", "masstransit", "watermill", "debezium", "avro", "protobuf"}
	names := map[string]string{"avro": "confluent", "protobuf": "confluent"}
	for _, name := range topics[1:7] {
		names[name] = name
	}
	formats, err := format.ForTopics(names, nil, format.Settings{SchemaRegistryURL: registry.URL()})
	require.NoError(b, err)

	for _, lines := range []int{2, 2000} {
		e := Noted{"shelf_1", 3, strings.Fields(strings.Repeat(strings.Repeat("x", 47)+" ", lines))}
		for _, topic := range topics {
			b.Run(fmt.Sprint(topic, "/", 50*lines), func(b *testing.B) {
				f, named := formats[topic]
				if f.Prepare != nil {
					require.NoError(b, f.Prepare(b.Context(), topic))
				}
				for b.Loop() {
					data, _ := json.Marshal(e)
					if named {
						data = through(b, f, topic, data)
					}
					var back Noted
					if err := json.Unmarshal(data, &back); err != nil || len(back.Lines) != lines {
						b.Fatal("the event has not come back", err)
					}
				}
			})
		}
	}
}

func through(b *testing.B, f event.Format, topic string, data []byte) []byte {
	goType := reflect.TypeFor[Noted]()
	msg := message.NewMessage("evt_1", data)
	if f.Write == nil {
		msg.Metadata = message.Metadata{"id": msg.UUID, "type": "Noted"}
	} else if err := f.Encode(event.Outgoing{
		Envelope: event.Envelope{ID: msg.UUID, Type: "Noted", OccurredAt: time.Now()}, Data: data, GoType: goType, Service: "shop", Topic: topic,
	}, msg); err != nil {
		b.Fatal(err)
	}
	read, err := f.Decode(b.Context(), msg, func(string) reflect.Type { return goType })
	if err != nil {
		b.Fatal(err)
	}
	return read.Data
}
