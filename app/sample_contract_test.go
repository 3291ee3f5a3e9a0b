package app_test

import (
	"encoding/json"
	"reflect"
	"strings"
	"time"

	"github.com/google/jsonschema-go/jsonschema"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers/payments"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/format"
	"example.com/millrace/pubsub/manage"
)

// checkEmitted validates each event that the sample has put on the broker against its schemas in the contract.
// A payload that is not JSON is first read by its format. It returns how many there are of each type.
func (s shell) checkEmitted(formatName string) map[string]int {
	var document struct {
		Channels map[string]struct {
			Messages map[string]struct {
				ContentType      string
				Headers, Payload *jsonschema.Schema
			}
		}
	}
	require.NoError(s.t, json.Unmarshal([]byte(s.run("", "contract")), &document))
	validate := func(schema *jsonschema.Schema, text []byte) {
		var value any
		require.NoError(s.t, json.Unmarshal(text, &value))
		resolved, err := schema.Resolve(nil)
		require.NoError(s.t, err)
		assert.NoError(s.t, resolved.Validate(value))
		assert.Error(s.t, resolved.Validate(map[string]any{}), "the schema accepts anything")
	}
	broker, err := pubsub.Open(pubsub.Config{URL: s.setting("BROKER_URL"), TopicPrefix: s.setting("TOPIC_PREFIX")})
	require.NoError(s.t, err)
	defer broker.Close()
	registerSampleProto()
	formats, err := format.ForTopics(map[string]string{"orders": formatName, "payments": formatName}, nil,
		format.Settings{SchemaRegistryURL: s.setting("SCHEMA_REGISTRY_URL"), TopicPrefix: s.setting("TOPIC_PREFIX")})
	require.NoError(s.t, err)
	structs := map[string]reflect.Type{
		"OrderPlaced":     reflect.TypeFor[payments.OrderPlaced](),
		"PaymentCharged":  reflect.TypeFor[payments.PaymentCharged](),
		"PaymentDeclined": reflect.TypeFor[payments.PaymentDeclined](),
	}

	counts := map[string]int{}
	for topic, f := range formats {
		span, err := manage.Of(broker).Span(s.t.Context(), topic, "", time.Time{})
		require.NoError(s.t, err)
		require.NoError(s.t, manage.Of(broker).Read(s.t.Context(), topic, span, func(r backend.Record) {
			decoded, err := f.Decode(s.t.Context(), r.Message, func(name string) reflect.Type { return structs[name] })
			require.NoError(s.t, err)
			counts[decoded.Type]++
			described := document.Channels[topic].Messages[topic+".sends."+topic+"."+decoded.Type]
			if strings.HasSuffix(described.ContentType, "json") {
				decoded.Data = r.Message.Payload
			}
			validate(described.Payload, decoded.Data)
			if described.Headers != nil {
				headers, _ := json.Marshal(event.ForWire(r.Message).Metadata)
				validate(described.Headers, headers)
			}
			assert.NotEmpty(s.t, r.Message.Metadata["correlation_id"])
		}))
	}
	return counts
}

func (s shell) setting(name string) (value string) {
	for _, variable := range s.env {
		if rest, found := strings.CutPrefix(variable, name+"="); found {
			value = rest
		}
	}
	return value
}
