package pubsub_test

import (
	"context"
	"errors"
	"log/slog"
	"strconv"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/manage"
)

// withURL returns another client of the same topics and groups.
func (c client) withURL(url string) client {
	broker, err := pubsub.Open(pubsub.Config{URL: url, TopicPrefix: c.prefix, Log: slog.New(slog.DiscardHandler)})
	require.NoError(c.t, err)
	c.t.Cleanup(func() { broker.Close() })
	return client{broker, c.t, c.prefix}
}

func TestTheTwoClientsTakeTurnsOnOneTopicAndGroup(t *testing.T) {
	testenv.EachWatermillClient(t, func(t *testing.T, url string) {
		theirs := connect(t, url, "t")
		clients := []client{theirs, theirs.withURL(strings.TrimSuffix(url, "client=watermill"))}
		const keys, rounds = 8, 4
		for round := range rounds {
			for key := range keys {
				require.NoError(t, clients[round%2].Publish("t", keyed(strconv.Itoa(round), strconv.Itoa(key))))
			}
		}
		// Each leaves with messages in hand, which the next must get first. Watermill's does not leave
		// after the default one: RabbitMQ would put its message behind those that the other gave back.
		next := map[string]int{}
		for turn, c := range []client{theirs, theirs, clients[1], theirs} {
			messages, leave := c.subscribe("t")
			for fresh := 0; fresh < keys; {
				msg := testenv.Receive(t, messages)
				key := msg.Metadata[event.Key]
				round, _ := strconv.Atoi(msg.UUID)
				require.LessOrEqual(t, round, next[key], "it overtook an earlier message of its key")
				if round == next[key] {
					next[key]++
					fresh++
				}
				msg.Ack()
			}
			if turn == rounds-1 {
				go func() {
					for duplicate := range messages {
						duplicate.Ack()
					}
				}()
				theirs.awaitBacklog("t", 0)
			} else {
				testenv.Receive(t, messages)
			}
			leave()
		}
	})
}

func TestWatermillsKafkaClientGivesAMessageBackInARebalance(t *testing.T) {
	t.Parallel()
	c := connect(t, testenv.URL(t, "apache-kafka")+"?partitions=1&client=watermill", "t")
	require.NoError(t, c.Publish("t", keyed("held", "k"), keyed("behind", "k")))
	first, _ := c.subscribe("t")
	held := testenv.Receive(t, first)

	second, _ := c.subscribe("t")
	testenv.Receive(t, held.Context().Done())
	require.ErrorIs(t, context.Cause(held.Context()), backend.ErrTakenBack)
	for _, want := range []string{"held", "behind"} {
		var msg *message.Message
		select {
		case msg = <-first:
		case msg = <-second:
		}
		require.Equal(t, want, msg.UUID)
		msg.Ack()
	}
	c.awaitBacklog("t", 0)
}

func TestWatermillsKafkaClientGoesOnFromTheGroupWithoutThePrefix(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t, "apache-kafka") + "?partitions=1"
	c := connect(t, url+"&client=watermill", "t")
	require.NoError(t, c.Publish("t", keyed("done", "k"), keyed("left", "k")))
	former := client{t: t}.withURL(url)
	messages, leave := former.subscribe(c.prefix + "t")
	testenv.Receive(t, messages).Ack()
	former.awaitBacklog(c.prefix+"t", 1)
	leave()

	messages, _ = c.subscribe("t")
	assert.Equal(t, "left", testenv.Receive(t, messages).UUID)
}

func TestWatermillsAMQPClientDoesNotCountAnUnroutableMessageAsSent(t *testing.T) {
	t.Parallel()
	c := connect(t, testenv.URL(t, "rabbitmq")+"?client=watermill")
	t.Cleanup(func() { assert.NoError(t, manage.Of(c.Broker).Delete(context.Background(), "t", c.prefix+"t")) })
	for _, err := range c.Send(t.Context(), "t", []*message.Message{keyed("1", "k"), keyed("2", "k")}) {
		require.ErrorIs(t, err, backend.ErrUnroutable)
	}
	require.NoError(t, c.Declare(t.Context(), "t", c.prefix+"t"))
	require.NoError(t, c.Publish("t", keyed("3", "k")))
	c.awaitBacklog("t", 1)
}

func TestWatermillsAMQPClientReadsAnyHeadersAndOutlivesItsQueue(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t, "rabbitmq")
	c := connect(t, url+"?client=watermill", "t")
	conn, err := amqp.Dial(url)
	require.NoError(t, err)
	defer conn.Close()
	messages, _ := c.subscribe("t")
	queue := c.prefix + c.prefix + "t"
	awaitConsumer := func() (channel *amqp.Channel) {
		testenv.Await(t, func() error {
			channel, err = conn.Channel()
			require.NoError(t, err)
			if found, err := channel.QueueDeclarePassive(queue, true, false, false, false, nil); found.Consumers == 0 {
				return errors.Join(errors.New("the queue has no consumer"), err, channel.Close())
			}
			return nil
		})
		return channel
	}
	_, err = awaitConsumer().QueueDelete(queue, false, false, false)
	require.NoError(t, err)

	sent := amqp.Publishing{MessageId: "id", Headers: amqp.Table{"n": 7}}
	require.NoError(t, awaitConsumer().Publish(c.prefix+"t", "key", false, false, sent))
	msg := testenv.Receive(t, messages)
	assert.Equal(t, []string{"id", "key", "7"}, []string{msg.Metadata[event.MessageID], msg.Metadata[event.Key], msg.Metadata["n"]})
	assert.EqualValues(t, 1, c.Held(c.prefix+"t"))
}

func TestAnUnknownClientIsRefused(t *testing.T) {
	for _, url := range []string{"kafka://h?client=sarama", "amqp://h?client="} {
		_, err := pubsub.Open(pubsub.Config{URL: url})
		require.ErrorContains(t, err, "the option client can only be watermill")
	}
}
