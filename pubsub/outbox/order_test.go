package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/outbox"
)

// numbered returns ids such as a0001, whose first letter is their key.
func numbered(keys string, each int) (ids []string) {
	for n := range each {
		for _, key := range keys {
			ids = append(ids, fmt.Sprintf("%c%04d", key, n))
		}
	}
	return ids
}

// requireFirstCopiesInOrder reads until it has seen every id. A copy may come at any time.
func requireFirstCopiesInOrder(t *testing.T, ids []string, next func() string) {
	t.Helper()
	due := map[byte][]string{}
	for _, id := range ids {
		due[id[0]] = append(due[id[0]], id)
	}
	for seen := map[string]bool{}; len(seen) < len(ids); {
		if id := next(); !seen[id] {
			require.Equal(t, due[id[0]][0], id, "a row overtook another")
			due[id[0]] = due[id[0]][1:]
			seen[id] = true
		}
	}
}

// unreliable passes a part of what it is given to a real broker, as far as each call's contract allows.
type unreliable struct {
	*pubsub.Broker
	random *rand.Rand
	die    func() // ends the relay's transaction, so that it forgets what it has sent
	runs   int
}

var errRefused = errors.New("refused")

func (u *unreliable) Send(ctx context.Context, topic string, msgs []*message.Message) []error {
	errs := make([]error, len(msgs))
	for i := range msgs {
		if errs[i] = errRefused; u.random.IntN(5) > 0 {
			errs[i] = u.Broker.Send(ctx, topic, msgs[i:i+1])[0]
		}
	}
	return errs
}

func (u *unreliable) SendRun(ctx context.Context, topic string, msgs []*message.Message) error {
	u.runs++
	switch u.runs % 3 {
	case 1:
		return errors.Join(u.Broker.SendRun(ctx, topic, msgs[:1+u.random.IntN(len(msgs))]), errRefused)
	case 2:
		defer u.die()
	}
	return u.Broker.SendRun(ctx, topic, msgs)
}

func TestRowsKeepTheirOrderThroughRefusalsAndDeaths(t *testing.T) {
	testenv.EachClient(t, func(t *testing.T, url string) {
		if strings.HasPrefix(url, "amqp") {
			url = withQuorumQueues(url)
		}
		b := newBench(t, url)
		next := b.subscribe("t")
		ids := numbered("abcd", 150)
		require.NoError(t, b.add("t", ids...).Commit())
		var died atomic.Bool
		b.relay(postgres.New(b.db), &unreliable{
			Broker: b.broker,
			random: rand.New(rand.NewPCG(5, 0)),
			die: func() {
				// The relay is known by its locks. A pooler passes sessions from test to test, with their application_name.
				var ended bool
				err := b.db.QueryRowContext(t.Context(), `
					SELECT pg_terminate_backend(pid) FROM pg_locks GROUP BY pid
					HAVING bool_or(locktype = 'advisory') AND bool_or(relation = 'millrace_outbox'::regclass)`).Scan(&ended)
				if err == nil && ended {
					died.Store(true)
				}
			},
		})
		requireFirstCopiesInOrder(t, ids, next)
		testenv.AwaitValue(t, b.db, 0, `SELECT count(*) FROM millrace_outbox`)
		assert.True(t, died.Load(), "no relay was killed")
	})
}

func withQuorumQueues(url string) string {
	if strings.Contains(url, "?") {
		return url + "&queues=quorum"
	}
	return url + "?queues=quorum"
}

func TestNothingOvertakesARowThatKafkaFindsTooLarge(t *testing.T) {
	t.Parallel()
	node := testenv.KafkaCluster(t, embedded.KafkaCluster{Config: "message.max.bytes=10000"})[0]
	b := newBench(t, node.URL)
	next := b.subscribe("t")
	tx := b.add("t", "a1", "a2")
	large := message.NewMessage("a3", make([]byte, 20_000))
	large.Metadata = message.Metadata{event.Topic: "t", event.Key: "a"}
	require.NoError(t, errors.Join(outbox.Add(t.Context(), tx, large), tx.Commit(), b.add("t", "a4", "a5").Commit()))
	b.relay(postgres.New(b.db), b.broker)
	testenv.AwaitValue(t, b.db, "3 rows, 1 failed", `SELECT format('%s rows, %s failed', count(*), count(last_error)) FROM millrace_outbox`)

	testenv.Exec(t, b.db, `UPDATE millrace_outbox SET payload = ''`)
	requireFirstCopiesInOrder(t, []string{"a1", "a2", "a3", "a4", "a5"}, next)
}

// Someone else's queue refuses messages while it is full, and takes them again as soon as its consumer has made room.
func TestNothingOvertakesARowThatAFullQueueRefuses(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t, "rabbitmq")
	for kind, brokerURL := range map[string]string{"classic": url, "quorum": withQuorumQueues(url)} {
		t.Run(kind, func(t *testing.T) {
			b := newBench(t, brokerURL)
			require.NoError(t, b.broker.Declare(t.Context(), "t", ""))
			address, _, _ := strings.Cut(url, "?")
			conn, err := amqp.Dial(address)
			require.NoError(t, err)
			defer conn.Close()
			channel, err := conn.Channel()
			require.NoError(t, err)
			queue := b.prefix + "bounded"
			_, err = channel.QueueDeclare(queue, true, false, false, false,
				amqp.Table{"x-queue-type": kind, "x-max-length": 20, "x-overflow": "reject-publish"})
			require.NoError(t, errors.Join(err, channel.QueueBind(queue, "", b.prefix+"t", false, nil), channel.Qos(5, 0, false)))
			deliveries, err := channel.Consume(queue, "", false, false, false, false, nil)
			require.NoError(t, err)

			ids := numbered("a", 2100)
			require.NoError(t, b.add("t", ids...).Commit())
			b.relay(postgres.New(b.db), b.broker)
			requireFirstCopiesInOrder(t, ids, func() string {
				delivery := testenv.Receive(t, deliveries)
				assert.NoError(t, delivery.Ack(false))
				return delivery.MessageId
			})
		})
	}
}

// counting reports the size of each run that a broker has stored.
type counting struct {
	*pubsub.Broker
	sizes chan int
}

func (c counting) SendRun(ctx context.Context, topic string, msgs []*message.Message) error {
	err := c.Broker.SendRun(ctx, topic, msgs)
	if err == nil {
		c.sizes <- len(msgs)
	}
	return err
}

func TestAKeysRowsAreSentTogether(t *testing.T) {
	testenv.EachBroker(t, func(t *testing.T, url string) {
		if strings.HasPrefix(url, "amqp") {
			url = withQuorumQueues(url)
		}
		b := newBench(t, url)
		next := b.subscribe("t")
		ids := numbered("a", 300)
		require.NoError(t, b.add("t", ids...).Commit())
		sender := counting{b.broker, make(chan int, len(ids))}
		b.relay(postgres.New(b.db), sender)
		assert.Greater(t, testenv.Receive(t, sender.sizes), 250)
		requireFirstCopiesInOrder(t, ids, next)
	})
}
