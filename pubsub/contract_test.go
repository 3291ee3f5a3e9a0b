package pubsub_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/store"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/manage"
	"example.com/millrace/pubsub/sqlbroker"
	"example.com/millrace/pubsub/subscriber"
)

// client is a broker under a prefix of the test's own. Each topic has one group.
type client struct {
	*pubsub.Broker
	t      *testing.T
	prefix string
}

func connect(t *testing.T, url string, topics ...string) client {
	cfg := pubsub.Config{URL: url, TopicPrefix: testenv.Name() + ".", Log: slog.New(slog.DiscardHandler)}
	if url == "sql://" {
		_, cfg.DB = testenv.Database(t, store.Schema, sqlbroker.Schema)
	}
	broker, err := pubsub.Open(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { broker.Close() })
	c := client{broker, t, cfg.TopicPrefix}
	for _, topic := range topics {
		require.NoError(t, c.Declare(t.Context(), topic, c.prefix+topic))
		t.Cleanup(func() { _ = manage.Of(c.Broker).Delete(context.Background(), topic, c.prefix+topic) }) // if the test left the server running
	}
	return c
}

func (c client) subscribe(topic string) (messages <-chan *message.Message, leave func()) {
	sub := subscriber.New(c.Broker, c.prefix+topic)
	messages, err := sub.Subscribe(c.t.Context(), topic)
	require.NoError(c.t, err)
	leave = func() { sub.Close() }
	c.t.Cleanup(leave)
	return messages, leave
}

func (c client) awaitBacklog(topic string, want int64) {
	testenv.Await(c.t, func() error {
		got, err := c.Backlog(c.t.Context(), topic, c.prefix+topic)
		if err == nil && got != want {
			err = fmt.Errorf("the backlog is %d, want %d", got, want)
		}
		return err
	})
}

func keyed(id, key string) *message.Message {
	msg := message.NewMessage(id, []byte("{}"))
	msg.Metadata[event.Key] = key
	return msg
}

func TestEveryByteArrives(t *testing.T) {
	testenv.EachClient(t, func(t *testing.T, url string) {
		c := connect(t, url, "t")
		bodies := [][]byte{nil, []byte("\x00\xff not JSON"), bytes.Repeat([]byte("x"), event.MaxSize)}
		for _, body := range bodies {
			msg := keyed("an id that is longer than the 36 characters of a UUID", "ké y\x00")
			msg.Payload, msg.Metadata["trace"] = body, "a&b=\xff"
			require.NoError(t, c.Publish("t", msg))
		}
		c.awaitBacklog("t", 3)
		messages, _ := c.subscribe("t")
		for _, body := range bodies {
			msg := testenv.Receive(t, messages)
			assert.True(t, bytes.Equal(body, msg.Payload))
			assert.Equal(t, "an id that is longer than the 36 characters of a UUID", msg.UUID)
			assert.Equal(t, []string{"ké y\x00", "a&b=\xff"}, []string{msg.Metadata[event.Key], msg.Metadata["trace"]})
			assert.NotEmpty(t, msg.Metadata[event.Timestamp])
			msg.Ack()
		}
		c.awaitBacklog("t", 0)
	})
}

func TestEachKeyKeepsItsOrderThroughNacks(t *testing.T) {
	testenv.EachClient(t, func(t *testing.T, url string) {
		const keys = 100
		total := 3000 // more than a window
		if strings.Contains(url, "client=watermill") {
			total = 300 // It has no more in its window than one for each partition or queue.
		}
		c := connect(t, url, "t")
		var msgs []*message.Message
		for n := range total {
			msgs = append(msgs, keyed(strconv.Itoa(n/keys), strconv.Itoa(n%keys)))
		}
		require.NoError(t, c.Publish("t", msgs...))

		messages, _ := c.subscribe("t")
		random, next := rand.New(rand.NewPCG(1, 2)), map[string]int{}
		var mu sync.Mutex
		for acked := 0; acked < total; {
			msg := testenv.Receive(t, messages)
			key, nack := msg.Metadata[event.Key], random.IntN(50) == 0
			mu.Lock()
			require.Equal(t, strconv.Itoa(next[key]), msg.UUID)
			mu.Unlock()
			if nack {
				msg.Nack()
				continue
			}
			acked++
			time.AfterFunc(time.Duration(random.IntN(2000))*time.Microsecond, func() { // so they finish in any order
				mu.Lock()
				defer mu.Unlock()
				next[key]++
				msg.Ack()
			})
		}
		c.awaitBacklog("t", 0)
	})
}

// With client=watermill a slow message holds up its partition or queue, so that client is left out.
func TestASlowMessageHoldsUpOnlyItsKeyAndIsNotLost(t *testing.T) {
	testenv.EachBroker(t, func(t *testing.T, url string) {
		c := connect(t, url, "t", "other")
		msgs := []*message.Message{keyed("slow", "slow"), keyed("behind", "slow")}
		for n := range 100 {
			msgs = append(msgs, keyed(fmt.Sprint(n), []string{fmt.Sprint(n), ""}[n%2]))
		}
		require.NoError(t, c.Publish("t", msgs...))

		messages, leave := c.subscribe("t")
		var held []*message.Message
		for range 101 { // all at once
			held = append(held, testenv.Receive(t, messages))
		}
		for _, msg := range held {
			require.NotEqual(t, "behind", msg.UUID)
			if msg.UUID != "slow" {
				msg.Ack()
			}
		}
		others, _ := c.subscribe("other")
		require.NoError(t, c.Publish("other", keyed("1", "slow")))
		testenv.Receive(t, others).Ack()
		c.awaitBacklog("other", 0)

		leave()
		backlog, err := c.Backlog(t.Context(), "t", c.prefix+"t")
		require.NoError(t, err)
		if url[0] == 'k' { // RabbitMQ requeues a moment later
			require.GreaterOrEqual(t, backlog, int64(2), "an offset was committed past an unfinished record")
		}
		messages, _ = c.subscribe("t")
		for want := []string{"slow", "behind"}; len(want) > 0; {
			msg := testenv.Receive(t, messages)
			if msg.Metadata[event.Key] == "slow" {
				require.Equal(t, want[0], msg.UUID)
				want = want[1:]
			}
			msg.Ack()
		}
	})
}

func TestABadURLIsExplainedWithoutItsPassword(t *testing.T) {
	for url, cause := range map[string]string{
		"localhost:9092":                      "scheme is missing",
		"nats://u:hunter2@h":                  "scheme is unknown",
		"kafka://":                            "host is missing",
		"kafka://u:hunter2@h:port":            "host:port",
		"kafka://u:hunter2":                   "host:port",
		"kafka://u:hunter2%@h":                "percent-encoded",
		"kafka://u:hunter2@h":                 "sasl must be",
		"kafkas://h?sasl=plain":               "needs user:password",
		"kafka://h?password=hunter2":          `option is unknown: "password"`,
		"amqp://h?heartbeat=soon":             "heartbeat must be",
		"kafka://h?partitions=0":              "partitions",
		"kafka://h?session_timeout=10":        "session_timeout",
		"amqp://u:hunter2@h?ca=ca.pem":        "needs amqps://",
		"amqps://u:hunter2@h?ca=/nowhere.pem": "/nowhere.pem",
		"sql://u:hunter2@h/db":                "nothing follows sql://",
	} {
		_, err := pubsub.Open(pubsub.Config{URL: url})
		require.ErrorContains(t, err, cause, url)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}

// roundTrip sends a message through a topic, without any prefix.
func roundTrip(t *testing.T, url, topic string) error {
	broker, err := pubsub.Open(pubsub.Config{URL: url, Log: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer broker.Close()
	if err := broker.Declare(t.Context(), topic, topic); err != nil {
		assert.NotContains(t, err.Error(), "hunter")
		return err
	}
	sub := subscriber.New(broker, topic)
	defer sub.Close()
	messages, err := sub.Subscribe(t.Context(), topic)
	if err := cmp.Or(err, broker.Publish(topic, keyed("1", "key"))); err != nil {
		return err
	}
	testenv.Receive(t, messages).Ack()
	return nil
}
