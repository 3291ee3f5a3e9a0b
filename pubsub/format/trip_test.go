package format_test

import (
	"cmp"
	"encoding/json"
	"math"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/sr"
	"github.com/twmb/franz-go/pkg/sr/srfake"

	_ "example.com/millrace/pubsub/all"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format"
	"example.com/millrace/pubsub/format/internal/formattest"
)

// jsonFormats returns each format that writes JSON, for the topic of its own name.
func jsonFormats(t testing.TB) map[string]event.Format {
	registry := srfake.New()
	t.Cleanup(registry.Close)
	registry.SeedSchema("confluent-value", 1, '"', sr.Schema{Type: sr.TypeJSON, Schema: `{"type":"object"}`})
	names := map[string]string{}
	for _, name := range []string{"flat", "cloudevents", "cloudevents-binary", "masstransit", "watermill", "confluent"} {
		names[name] = name
	}
	formats, err := format.ForTopics(names, nil, format.Settings{SchemaRegistryURL: registry.URL()})
	require.NoError(t, err)
	formats["default"] = event.Format{}
	return formats
}

func only[E any](name string) event.Handled {
	return func(eventType string) reflect.Type {
		if eventType != name {
			return nil
		}
		return reflect.TypeFor[E]()
	}
}

func TestAValueSurvivesEveryJSONFormat(t *testing.T) {
	t.Parallel()
	type values struct {
		Large   uint64
		Small   int64
		Float   float64
		Decimal json.Number
		Text    string
		Bytes   []byte
		At      time.Time
		Data    map[string][]*bool
	}
	sent := values{
		math.MaxUint64, math.MinInt64, math.SmallestNonzeroFloat64, "12.50", " <é\x00\"\u2028😀 NaN ", []byte{0xff, 0},
		time.Unix(1767355200, 1).UTC(), map[string][]*bool{"": {nil, new(false)}},
	}
	data, err := json.Marshal(sent)
	require.NoError(t, err)
	for name, f := range jsonFormats(t) {
		for _, eventType := range []string{"Counted", "order.created", "com.example.Counted"} {
			msg, err := formattest.Write(t, f, name, eventType, string(data))
			require.NoError(t, err, name)
			read, err := f.Decode(t.Context(), msg, only[values](eventType))
			require.NoError(t, err, name)
			assert.Equal(t, eventType, read.Type, name)
			var received values
			require.NoError(t, event.Decode(read.Data, &received), name)
			assert.Equal(t, sent, received, name)
		}
	}
}

func TestWhatJSONLacksMayBeInAFieldThatIsNotRead(t *testing.T) {
	t.Parallel()
	type reading struct {
		Count int64
		Other any
	}
	for name, f := range jsonFormats(t) {
		for _, flaw := range []string{"NaN", "[Infinity,-Infinity]", "\"caf\xe9\""} {
			msg, err := formattest.Write(t, f, name, "Counted", `{"shelfId":"\"NaN","count":3,"other":"flaw"}`)
			require.NoError(t, err)
			msg.Payload = []byte(strings.Replace(string(msg.Payload), `"flaw"`, flaw, 1))

			read, err := f.Decode(t.Context(), msg, only[formattest.Counted]("Counted"))
			var counted formattest.Counted
			assert.NoError(t, cmp.Or(err, event.Decode(read.Data, &counted)), name)
			assert.Equal(t, formattest.Counted{ShelfID: `"NaN`, Count: 3}, counted, name)

			for _, handled := range []event.Handled{only[reading]("Counted"), event.Everything} {
				read, err = f.Decode(t.Context(), msg, handled)
				assert.Error(t, cmp.Or(err, event.Decode(read.Data, &reading{})), "%s: no stand-in may reach a handler", name)
			}
		}
	}
	_, err := event.Format{}.Decode(t.Context(), message.NewMessage("1", []byte("{\"eventId\":\"\xe9\",\"type\":\"Counted\"}")),
		only[formattest.Counted]("Counted"))
	assert.ErrorContains(t, err, "not UTF-8")
}

func FuzzUnreadFlaws(f *testing.F) {
	f.Add(`{"eventId":"a","type":"Counted","shelfId":"s","count":"3","other":[NaN,-Infinity,"\\"]}`)
	f.Fuzz(func(t *testing.T, body string) {
		var counted formattest.Counted
		read, err := event.Flat.Decode(t.Context(), message.NewMessage("1", []byte(body)), formattest.Reads[formattest.Counted])
		if err == nil && event.Decode(read.Data, &counted) == nil && !strings.ContainsAny(body, `?\`) {
			assert.NotContains(t, read.ID+read.Type+counted.ShelfID, "?", "a stand-in has reached the handler")
		}
	})
}
