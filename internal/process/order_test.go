package process_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/store/waiting"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

// nextBody returns the nth event of a key, and counts it as sent.
func (f *fleet) nextBody(key string, n int) []byte {
	f.sent++
	return fmt.Appendf(nil, `{"eventId":"%s-%d","type":"Counted","key":%[1]q,"n":%[2]d}`, key, n)
}

// sendKeyless publishes the events from..to of one stream with no ordering key. On Kafka they go to one partition.
func (f *fleet) sendKeyless(stream string, partition int32, from, to int) {
	address, onKafka := strings.CutPrefix(f.settings.BrokerURL, "kafka://")
	var msgs []*message.Message
	var records []*kgo.Record
	for n := from; n < to; n++ {
		body := f.nextBody(stream, n)
		msgs = append(msgs, message.NewMessage("", body))
		records = append(records, &kgo.Record{Topic: f.topic(), Partition: partition, Value: body})
	}
	if !onKafka {
		require.NoError(f.t, f.broker.Publish("in", msgs...))
		return
	}
	client, err := kgo.NewClient(kgo.SeedBrokers(address), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	require.NoError(f.t, err)
	defer client.Close()
	require.NoError(f.t, client.ProduceSync(f.t.Context(), records...).FirstErr())
}

// slowEveryOther lets an odd event overtake the one before it, if the two run at once.
func slowEveryOther(_ context.Context, _ *handlers.Tx, e Counted) error {
	time.Sleep(time.Duration(1-e.N%2) * 5 * time.Millisecond)
	return nil
}

func TestMessagesWithNoKeyKeepTheirOrderThroughAWait(t *testing.T) {
	testenv.EachBroker(t, func(t *testing.T, url string) {
		testenv.Slow(t)
		f := newFleet(t, url)
		var mended atomic.Bool
		f.before = func(ctx context.Context, tx *handlers.Tx, e Counted) error {
			if e.Key == "stream" && e.N == 20 && !mended.Load() {
				return handlers.RetryAfter(time.Hour, errors.New("not yet"))
			}
			return slowEveryOther(ctx, tx, e)
		}
		f.sendKeyless("stream", 1, 0, 40)
		f.start()
		testenv.AwaitValue(t, f.db, true, `SELECT EXISTS (SELECT FROM millrace_waiting_messages)`)

		// Messages that have a key go on, and so do other partitions.
		f.send(5)
		if strings.HasPrefix(url, "kafka") {
			f.sendKeyless("other", 2, 0, 5)
		}
		testenv.AwaitValue(t, f.db, f.sent, `
			SELECT (SELECT count(*) FROM log WHERE consumer = 'first') + (SELECT count(*) FROM millrace_waiting_messages)`)
		require.Equal(t, 20, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_waiting_messages`))

		mended.Store(true)
		f.runKey(testenv.Value[string](t, f.db, `SELECT key FROM millrace_waiting_keys`))
		f.sendKeyless("stream", 1, 40, 60)
		f.awaitOnceInOrder()
	})
}

func TestARoutingKeyIsNoOrderingKey(t *testing.T) {
	t.Parallel()
	for name, binding := range map[string]*handlers.Binding{"bound to all": nil, "with a Binding": {Keys: []string{"order.*"}}} {
		t.Run(name, func(t *testing.T) {
			f, owner := newRabbitFleet(t)
			f.replaceExchange(owner, "topic")
			f.options.Binding = binding
			routingKeys := []string{"order.created", "order.cancelled"}
			f.before = func(ctx context.Context, tx *handlers.Tx, e Counted) error {
				assert.Equal(t, routingKeys[e.N%2], handlers.MetaOf(ctx).Key)
				return slowEveryOther(ctx, tx, e)
			}
			f.declare(f.settings.BrokerURL)
			for n := range 40 {
				// A Watermill program may set all that a service sets. Only its ids differ.
				id := fmt.Sprint("evt_", n)
				require.NoError(t, owner.Publish(f.topic(), routingKeys[n%2], false, false, amqp.Publishing{
					Body: f.nextBody("order", n), MessageId: id, Headers: amqp.Table{"_watermill_message_uuid": id},
				}))
			}
			f.start()
			f.awaitOnceInOrder()
		})
	}
}

// meet makes the first consumer's handlers wait until two of them are running.
func (f *fleet) meet() {
	meeting := make(chan struct{})
	f.before = func(ctx context.Context, _ *handlers.Tx, _ Counted) error {
		select {
		case meeting <- struct{}{}:
		case <-meeting:
		case <-ctx.Done():
		}
		return ctx.Err()
	}
}

func TestRoutingKeysThatAreKnownToBeOrderingKeysRunAtOnce(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		kind    string
		options handlers.Options
		headers func(key string) amqp.Table // nil if a service publishes it
	}{
		"from a service": {kind: "topic"},
		"from a service that sends no header": {kind: "topic", headers: func(key string) amqp.Table {
			return amqp.Table{"_watermill_message_uuid": "evt_" + strings.Repeat(key, 32)}
		}},
		"on a fanout exchange": {kind: "fanout", headers: func(string) amqp.Table { return nil }},
		"on a fanout exchange, with a Binding": {
			kind: "fanout", options: handlers.Options{Binding: &handlers.Binding{Keys: []string{"#"}}},
			headers: func(string) amqp.Table { return nil },
		},
		"and so do others with Unordered": {
			kind: "topic", options: handlers.Options{Unordered: true}, headers: func(string) amqp.Table { return nil },
		},
	} {
		t.Run(name, func(t *testing.T) {
			f, owner := newRabbitFleet(t)
			f.replaceExchange(owner, c.kind)
			f.options = c.options
			f.meet()
			broker := f.declare(f.settings.BrokerURL)
			f.start()
			for _, key := range []string{"a", "b"} {
				msg := message.NewMessage(key, f.nextBody(key, 0))
				msg.Metadata[event.Key] = key
				if c.headers == nil {
					require.NoError(t, broker.Publish("in", msg))
				} else {
					require.NoError(t, owner.Publish(f.topic(), key, false, false, amqp.Publishing{Body: msg.Payload, Headers: c.headers(key)}))
				}
			}
			f.awaitOnce()
		})
	}
}

func TestWhatIsStoredUnderARoutingKeyIsNotOvertaken(t *testing.T) {
	f, owner := newRabbitFleet(t)
	f.replaceExchange(owner, "topic")
	f.declare(f.settings.BrokerURL)
	stored := waiting.Message{
		EventID: "order-0", Digest: []byte("digest"),
		Message: message.NewMessage("", f.nextBody("order", 0)),
	}
	stored.Metadata[event.Key] = "order.created"
	require.NoError(t, waiting.Store(t.Context(), f.db, "first", "order.created", waiting.Wait{Delay: time.Hour, Cause: "not yet"}, stored))
	for n, key := range []string{"order.created", "order.cancelled"} {
		require.NoError(t, owner.Publish(f.topic(), key, false, false, amqp.Publishing{Body: f.nextBody("order", n+1)}))
	}

	f.start().awaitStatus(t, hasProblem("stored under its routing key"))
	f.runKey("order.created")
	f.awaitOnceInOrder()
}
