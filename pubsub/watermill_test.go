package pubsub_test

import (
	"cmp"
	"context"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/tests"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/store"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/sqlbroker"
	"example.com/millrace/pubsub/subscriber"
)

// TestWatermillsSuite runs Watermill's own tests for consumer groups, persistence
// and, under one key, order. The others need exactly-once delivery or a restart command.
func TestWatermillsSuite(t *testing.T) {
	testenv.Slow(t)
	type test = func(*testing.T, tests.TestContext, tests.PubSubConstructor)
	unordered := map[string]test{
		"PublishSubscribe": tests.TestPublishSubscribe, "ResendOnError": tests.TestResendOnError,
		"ConcurrentSubscribe": tests.TestConcurrentSubscribe, "ConcurrentSubscribeMultipleTopics": tests.TestConcurrentSubscribeMultipleTopics,
		"ContinueAfterSubscribeClose": tests.TestContinueAfterSubscribeClose, "ContinueAfterErrors": tests.TestContinueAfterErrors,
		"ConcurrentClose": tests.TestConcurrentClose, "PublisherClose": tests.TestPublisherClose, "Topic": tests.TestTopic,
		"MessageCtx": tests.TestMessageCtx, "SubscribeCtx": tests.TestSubscribeCtx,
	}
	ordered := map[string]test{"PublishSubscribeInOrder": tests.TestPublishSubscribeInOrder, "NoAck": tests.TestNoAck}

	// One at a time: these tests have deadlines of their own.
	for _, backend := range []string{"apache-kafka", "rabbitmq", "sql"} {
		t.Run(backend, func(t *testing.T) {
			cfg := pubsub.Config{URL: testenv.URL(t, backend)}
			if backend == "sql" {
				_, cfg.DB = testenv.Database(t, store.Schema, sqlbroker.Schema)
			}
			open := func(t *testing.T, group, key string) (message.Publisher, message.Subscriber) {
				broker, err := pubsub.Open(cfg)
				require.NoError(t, err)
				t.Cleanup(func() { broker.Close() })
				subscribers := &groupPerTopic{broker: broker, group: group}
				t.Cleanup(func() { subscribers.Close() }) // The suite leaves some open.
				return keyedPublisher{broker, key}, subscribers
			}
			about := func(key string) tests.TestContext {
				return tests.TestContext{TestID: tests.NewTestID(), Features: tests.Features{
					ConsumerGroups: true, Persistent: true, ForceShort: true, GuaranteedOrder: key != "",
					NewSubscriberReceivesOldMessages: true,
					GenerateTopicFunc:                func(c tests.TestContext) string { return "t" + strings.ReplaceAll(string(c.TestID), "-", "") },
				}}
			}
			for key, suite := range map[string]map[string]test{"": unordered, "key": ordered} {
				for name, test := range suite {
					t.Run(name, func(t *testing.T) {
						test(t, about(key), func(t *testing.T) (message.Publisher, message.Subscriber) { return open(t, "g", key) })
					})
				}
			}
			if backend != "rabbitmq" { // a queue keeps no history
				t.Run("NewSubscriberReceivesOldMessages", func(t *testing.T) {
					tests.TestNewSubscriberReceivesOldMessages(t, about(""), func(t *testing.T) (message.Publisher, message.Subscriber) { return open(t, "", "") })
				})
			}
			t.Run("ConsumerGroups", func(t *testing.T) {
				tests.TestConsumerGroups(t, about(""), func(t *testing.T, group string) (message.Publisher, message.Subscriber) { return open(t, group, "") })
			})
		})
	}
}

type keyedPublisher struct {
	*pubsub.Broker
	key string
}

func (p keyedPublisher) Publish(topic string, msgs ...*message.Message) error {
	copies := make([]*message.Message, len(msgs))
	for i, msg := range msgs {
		copies[i] = msg.Copy()
		copies[i].Metadata[event.Key] = p.key
	}
	return p.Broker.Publish(topic, copies...)
}

// groupPerTopic adapts the suite, which uses one subscriber for many topics.
type groupPerTopic struct {
	broker      *pubsub.Broker
	group       string   // if empty, each subscription is a new group
	subscribers sync.Map // of message.Subscriber
}

func (g *groupPerTopic) SubscribeInitialize(topic string) error {
	return g.broker.Declare(context.Background(), topic, g.group+"."+topic)
}

func (g *groupPerTopic) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	sub := subscriber.New(g.broker, cmp.Or(g.group, testenv.Name())+"."+topic)
	g.subscribers.Store(sub, nil)
	return sub.Subscribe(ctx, topic)
}

func (g *groupPerTopic) Close() error {
	for sub := range g.subscribers.Range {
		sub.(message.Subscriber).Close()
	}
	return nil
}
