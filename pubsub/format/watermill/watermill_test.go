package watermill_test

import (
	"context"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	dto "github.com/prometheus/client_model/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/pubsub/format/internal/formattest"
	"example.com/millrace/pubsub/format/watermill"
)

type raw = handlertest.Raw

var headers = formattest.Headers

const data = `{"shelfId":"s1","count":3}`

func fromCQRS(t *testing.T, marshaler cqrs.CommandEventMarshaler, e any) raw {
	msg, err := marshaler.Marshal(e)
	require.NoError(t, err)
	return raw{Body: string(msg.Payload), Headers: headers("_watermill_message_uuid", "1", "name", msg.Metadata["name"])}
}

func TestTheHeadersSayWhatAJSONEventIs(t *testing.T) {
	t.Parallel()
	s := formattest.Reading(t, "watermill")
	own := raw{Body: `{"eventId":"own","type":"own","shelfId":"s1","count":3}`, Headers: headers("_watermill_message_uuid", "1", "name", "Counted")}
	assert.Equal(t, "1 s1 3", s.Twice(own, fromCQRS(t, cqrs.JSONMarshaler{}, formattest.Counted{ShelfID: "s1", Count: 3})))
	assert.Contains(t, s.Parks("count", raw{Body: data}), `no "name" header`)
	assert.Contains(t, s.Parks("count", raw{Body: "\x08\x01", Headers: own.Headers}), "import exactly one's generated package")
	s.Ignores("count", raw{Body: "\x08\x01", Headers: headers("name", "pb.Moved")})
}

// Counter has the fields of a generated message that this module happens to depend on.
type Counter struct {
	Value            float64   `json:"value"`
	CreatedTimestamp time.Time `json:"createdTimestamp"`
}

func (Counter) Validate() error { return nil }

func TestProtobufIsReadAndWritten(t *testing.T) {
	t.Parallel()
	sent := &dto.Counter{Value: new(2.5), CreatedTimestamp: timestamppb.New(time.Unix(1767355200, 0))}
	forward := func(_ context.Context, tx *handlers.Tx, e Counter) error { return tx.Emit("counters", "", e) }
	s := formattest.New(t, handlers.Module{
		TopicFormats: map[string]string{"counters": "watermill-protobuf"},
		Consumers:    []handlers.Consumer{handlers.Plain("forward", "counters", forward)},
	})
	emitted := s.Deliver("forward", fromCQRS(t, cqrs.ProtoMarshaler{}, sent))
	assert.JSONEq(t, `{"value":2.5,"createdTimestamp":"2026-01-02T12:00:00Z"}`, emitted[0].JSON)

	msg, err := formattest.Write(t, watermill.Protobuf, "counters", "Counter", emitted[0].JSON)
	require.NoError(t, err)
	received := &dto.Counter{}
	require.NoError(t, cqrs.ProtoMarshaler{}.Unmarshal(msg, received))
	assert.True(t, proto.Equal(sent, received))
	assert.Equal(t, cqrs.ProtoMarshaler{}.Name(sent), msg.Metadata["name"])
}

func FuzzRead(f *testing.F) {
	f.Add("\x09\x00\x00\x00\x00\x00\x00\x04\x40\x1a\x02\x08\x01", "name", "Counter")
	f.Add("\n\x01a\x18\x00\x22\x02\x1a\x00", "name", "MetricFamily")
	formattest.Fuzz(f, watermill.JSON, "name", data)
}
