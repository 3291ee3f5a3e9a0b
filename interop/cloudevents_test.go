package interop

import (
	"errors"
	"fmt"
	"testing"

	"github.com/IBM/sarama"
	"github.com/cloudevents/sdk-go/protocol/kafka_sarama/v2"
	cloudevents "github.com/cloudevents/sdk-go/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/process"
	"example.com/millrace/internal/testenv"
)

// Each event is sent once in each mode.
func TestTheCloudEventsSDK(t *testing.T) {
	for _, written := range []string{"cloudevents", "cloudevents-binary"} {
		t.Run(written, func(t *testing.T) {
			url := testenv.URL(t, "apache-kafka")
			r := start(t, process.Settings{BrokerURL: url, TopicFormats: []string{"out=" + written}})
			cfg := sarama.NewConfig()
			cfg.Consumer.Offsets.Initial = sarama.OffsetOldest
			protocol, err := kafka_sarama.NewProtocol(kafkaHosts(url), cfg, r.in, r.out, kafka_sarama.WithReceiverGroupId(r.out))
			require.NoError(t, err)
			client, err := cloudevents.NewClient(protocol, cloudevents.WithTimeNow())
			require.NoError(t, err)

			for n := range events {
				e := cloudevents.NewEvent()
				e.SetID(fmt.Sprint(n / 2)) // An id is unique only within its source.
				e.SetSource(fmt.Sprint("https://example.com/", n%2))
				e.SetType("Counter")
				require.NoError(t, e.SetData(cloudevents.ApplicationJSON, Counter{float64(n + 1)}))
				require.NoError(t, client.Send(cloudevents.WithEncodingBinary(t.Context()), e))
				require.NoError(t, client.Send(cloudevents.WithEncodingStructured(t.Context()), e))
			}
			r.awaitEachOnce()

			values := make(chan float64, 10*events)
			go func() { // The test fails if nothing arrives.
				_ = client.StartReceiver(t.Context(), func(e cloudevents.Event) {
					var c Counter
					assert.NoError(t, errors.Join(e.Validate(), e.DataAs(&c)))
					assert.Equal(t, "Counter", e.Type())
					values <- c.Value
				})
			}()
			awaitValues(t, values)
		})
	}
}
