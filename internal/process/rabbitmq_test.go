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

	"example.com/millrace/handlers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/manage"
)

// newRabbitFleet also returns a channel, on which the test acts as an administrator or another service.
func newRabbitFleet(t *testing.T) (*fleet, *amqp.Channel) {
	t.Parallel()
	url := testenv.URL(t, "rabbitmq")
	conn, err := amqp.Dial(url)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	channel, err := conn.Channel()
	require.NoError(t, err)
	return newFleet(t, url), channel
}

func bindNewQueue(t *testing.T, channel *amqp.Channel, queue, exchange, key string, filter amqp.Table) {
	_, err := channel.QueueDeclare(queue, true, false, false, false, nil)
	require.NoError(t, errors.Join(err, channel.QueueBind(queue, key, exchange, false, filter)))
}

func TestADeletedExchangeGetsItsBindingsBack(t *testing.T) {
	f, other := newRabbitFleet(t)
	f.start()
	f.send(1)
	f.awaitOnce()

	// Another service's queue would have the broker confirm events that this one never gets.
	out := f.settings.TopicPrefix + "out"
	require.NoError(t, other.ExchangeDelete(out, false, false))
	require.NoError(t, other.ExchangeDeclare(out, "fanout", true, false, false, false, nil))
	bindNewQueue(t, other, out+".other", out, "", nil)
	f.send(20)
	f.awaitOnceInOrder()
}

func TestADeletedQueueIsReportedAndMadeAgain(t *testing.T) {
	f, administrator := newRabbitFleet(t)
	r := f.start()
	_, err := administrator.QueueDelete(f.group(), false, false, false)
	require.NoError(t, err)
	r.awaitStatus(t, func(c consumerStatus) bool { return c.Lost > 0 && isDrained(c) })
	f.send(20)
	f.awaitOnceInOrder()
}

// replaceExchange leaves the first consumer an exchange of someone else's making, and no queue.
func (f *fleet) replaceExchange(owner *amqp.Channel, kind string) {
	require.NoError(f.t, manage.Of(f.broker).Delete(f.t.Context(), "in", f.bareGroup()))
	require.NoError(f.t, owner.ExchangeDeclare(f.topic(), kind, true, false, false, false, nil))
}

func TestAnExistingQueueKeepsItsOwnFilter(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"direct", "topic", "headers"} {
		t.Run(kind, func(t *testing.T) {
			f, owner := newRabbitFleet(t)
			f.replaceExchange(owner, kind)
			bindNewQueue(t, owner, f.group(), f.topic(), "wanted", amqp.Table{"region": "wanted"})
			f.start()
			for n, key := range []string{"", "other", "wanted"} {
				require.NoError(t, owner.Publish(f.topic(), key, false, false, amqp.Publishing{
					Headers: amqp.Table{"region": key}, Body: fmt.Appendf(nil, `{"eventId":%d,"type":"Counted","key":"k%s"}`, n, key),
				}))
			}
			testenv.AwaitValue(t, f.db, true, `SELECT EXISTS (SELECT 1 FROM log WHERE consumer = 'second' AND key = 'kwanted')`)
			assert.Equal(t, 1, testenv.Value[int](t, f.db, `SELECT count(DISTINCT key) FROM log`))
			output, err := f.check()
			require.NoError(t, err)
			assert.Contains(t, output, "only what its own bindings")
		})
	}
}

func TestANewQueueIsRefusedOnADirectExchange(t *testing.T) {
	f, owner := newRabbitFleet(t)
	f.replaceExchange(owner, "direct")
	output, err := f.check()
	require.Error(t, err)
	assert.Contains(t, output, "is a direct exchange")
	s := f.build(f.settings)
	defer s.Close()
	assert.ErrorContains(t, s.Declare(t.Context()), "give the consumer a Binding")
}

// Each handler outlasts a limit of the broker's, which is lowered here as far as it goes.
func TestASlowHandlerFinishesAtItsFirstTry(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	for name, c := range map[string]struct {
		config  string
		size    int
		handler time.Duration
	}{
		"behind large messages":   {"tcp_listen_options.send_timeout = 2000", 900_000, 15 * time.Second},
		"past a consumer timeout": {"consumer_timeout = 1000", 0, 65 * time.Second}, // RabbitMQ looks once a minute.
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testenv.Own(t, func(ctx context.Context) (*embedded.Server, error) { return embedded.RabbitMQ(ctx, c.config+"\n") })
			f := newFleet(t, server.URL)
			f.settings.HandlerTimeout = testenv.Patience
			var calls atomic.Int64
			f.before = func(ctx context.Context, tx *handlers.Tx, e Counted) (err error) {
				if e.N == 0 && calls.Add(1) == 1 {
					_, err = tx.ExecContext(ctx, `SELECT pg_sleep($1)`, c.handler.Seconds())
				}
				return err
			}
			for ; f.sent < 60; f.sent++ {
				body := fmt.Appendf(nil, `{"type":"Counted","key":"k","n":%d,"pad":%q}`, f.sent, strings.Repeat("x", c.size))
				msg := message.NewMessage(fmt.Sprint(f.sent), body)
				msg.Metadata[event.Key] = "k"
				require.NoError(t, f.broker.Publish("in", msg))
			}
			r := f.start()
			f.awaitOnceInOrder()
			assert.EqualValues(t, 1, calls.Load())
			if c.size > 0 {
				assert.Zero(t, metric(t, r, `_messages_total{consumer="first",outcome="duplicate"}`), "the connection was lost")
			}
		})
	}
}
