package process_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/operator"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/manage"
)

func (f *fleet) sendRaw(body string, headers message.Metadata) {
	msg := message.NewMessage("", []byte(body))
	maps.Copy(msg.Metadata, headers)
	msg.Metadata[event.Key] = "k"
	require.NoError(f.t, f.broker.Publish("in", msg))
}

// Until the format is on, the two events differ only in a header that nothing reads.
func TestAReplayAppliesAMessageOnceItsFormatIsSwitchedOn(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		f := newFleet(t, url)
		r := f.start()
		for _, id := range []string{"1", "2", "1"} {
			f.sendRaw(`"{\"key\":\"k\"}"`, message.Metadata{"id": id, "eventType": "Counted"})
		}
		testenv.AwaitValue(t, f.db, "2 letters, parked 3 times",
			`SELECT format('%s letters, parked %s times', count(*), sum(times)) FROM millrace_dead_letters WHERE reason LIKE '%TOPIC_FORMATS%'`)
		r.awaitStatus(t, isDrained) // Otherwise the broker delivers them again, and that applies them.
		r.stop()

		f.settings.TopicFormats = []string{" in = debezium"}
		r = f.start()
		letters, err := f.operator().DeadLetters(t.Context(), operator.Filter{Limit: 2})
		require.NoError(t, err)
		awaitPage(t, fmt.Sprint(r.admin, "/dead-letters/", letters[0].ID), "<pre id=\"decoded\">{\n  &#34;key&#34;: &#34;k&#34;\n}</pre>")
		for _, letter := range letters {
			replay, err := r.Operator.Replay(t.Context(), letter.ID, false)
			require.NoError(t, err)
			assert.Equal(t, "applied", replay.Result)
		}
		assert.Zero(t, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_dead_letters`))
	})
}

func TestIgnoredTypesAreCountedAndNamedWithinABound(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	f := newFleet(t, "sql://")
	f.options.IgnoreOthers = true
	r := f.start()
	for _, eventType := range []string{"Moved", `<b>\u0000`, "Moved"} {
		f.sendRaw(`{"eventId":"1","type":"`+eventType+`"}`, nil)
	}
	r.awaitStatus(t, func(c consumerStatus) bool {
		return c.Ignored == 3 && len(c.IgnoredTypes) == 2 && slices.Contains(c.IgnoredTypes, "Moved")
	})
	awaitPage(t, r.admin, "&lt;b&gt;?")

	for n := range 200 {
		f.sendRaw(fmt.Sprintf(`{"eventId":"1","type":"T%d"}`, n), nil)
	}
	r.awaitStatus(t, func(c consumerStatus) bool { return c.Ignored == 203 && len(c.IgnoredTypes) == 20 })
}

// With one key for all on the broker, the first event would hold up every other.
func TestAnOrderingKeyFromTheEvent(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		f := newFleet(t, url)
		f.reading = append(f.reading, handlers.OrderedBy(func(e Counted) string { return e.Key }))
		release := make(chan struct{})
		f.before = func(ctx context.Context, _ *handlers.Tx, e Counted) error {
			assert.Equal(t, e.Key, handlers.MetaOf(ctx).Key)
			if e == (Counted{"0", 0}) {
				testenv.Receive(t, release)
			}
			return nil
		}
		var msgs []*message.Message
		for ; f.sent < 300; f.sent++ {
			msg := message.NewMessage(fmt.Sprint(f.sent), fmt.Appendf(nil, `{"type":"Counted","key":"%d","n":%d}`, f.sent%3, f.sent/3))
			msg.Metadata[event.Key] = "constant"
			msgs = append(msgs, msg)
		}
		require.NoError(t, f.broker.Publish("in", msgs...))
		f.start()
		f.awaitProgress(200)
		close(release)
		f.awaitOnceInOrder()
	})
}

func TestAConsumerIsFedFromSomeoneElsesTopology(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		kind    string
		binding handlers.Binding
	}{
		"direct":  {"direct", handlers.Binding{Keys: []string{"unused", "eu.wanted"}}},
		"topic":   {"topic", handlers.Binding{Keys: []string{"*.wanted"}}},
		"headers": {"headers", handlers.Binding{Headers: map[string]string{"route": "eu.wanted"}}},
		"queue":   {"direct", handlers.Binding{Queue: "their queue " + testenv.Name()}},
	} {
		t.Run(name, func(t *testing.T) {
			f, owner := newRabbitFleet(t)
			f.options.Binding = &c.binding
			require.NoError(t, manage.Of(f.broker).Delete(t.Context(), "in", f.bareGroup()))
			output, err := f.check()
			require.Error(t, err)
			assert.Contains(t, output, "does not exist; have it made")

			require.NoError(t, owner.ExchangeDeclare(f.topic(), c.kind, true, false, false, false, nil))
			if c.binding.Queue != "" {
				bindNewQueue(t, owner, c.binding.Queue, f.topic(), "eu.wanted", nil)
			}
			r := f.start()
			for _, route := range []string{"", "eu.other", "eu.wanted"} {
				require.NoError(t, owner.Publish(f.topic(), route, false, false, amqp.Publishing{
					Headers: amqp.Table{"route": route}, MessageId: "id " + route, Type: "Shop.Counted",
					Body: fmt.Appendf(nil, `{"key":"k%s"}`, route),
				}))
			}
			testenv.AwaitValue(t, f.db, true, `SELECT EXISTS (SELECT 1 FROM log WHERE consumer = 'second' AND key = 'keu.wanted')`)
			assert.Equal(t, 1, testenv.Value[int](t, f.db, `SELECT count(DISTINCT key) FROM log`))
			r.awaitStatus(t, isDrained)
		})
	}
}

func TestAnEmitWithARoutingKeyKeepsItsOrderingKey(t *testing.T) {
	f, owner := newRabbitFleet(t)
	const topic = "Shop.Contracts:Counted"
	require.NoError(t, owner.ExchangeDeclare(f.settings.TopicPrefix+topic, "direct", true, false, false, false, nil))
	f.settings.TopicFormats = []string{topic + "=masstransit"}
	f.before = func(_ context.Context, tx *handlers.Tx, e Counted) error {
		return tx.EmitWith(topic, "order 7", e, handlers.EmitOptions{RoutingKey: "eu"})
	}
	keys := make(chan string, 1)
	f.extra.Consumers = []handlers.Consumer{
		handlers.Plain("third", topic, func(ctx context.Context, _ *handlers.Tx, _ Counted) error {
			keys <- handlers.MetaOf(ctx).Key
			return nil
		}).With(handlers.Options{Binding: &handlers.Binding{Keys: []string{"eu"}}}),
	}
	f.start()
	f.send(1)
	assert.Equal(t, "order 7", testenv.Receive(t, keys))
}

func TestATopicThatKafkaCannotHoldIsRefused(t *testing.T) {
	t.Parallel()
	f := newFleet(t, testenv.URL(t, "apache-kafka"))
	require.NoError(t, f.broker.Declare(t.Context(), "_"+strings.Repeat("long", 50), ""))
	assert.ErrorContains(t, f.broker.Declare(t.Context(), "Shop:Counted", ""), "Kafka's names")
}
