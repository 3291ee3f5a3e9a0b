package process_test

import (
	"context"
	"fmt"
	"log/slog"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/manage"
	"example.com/millrace/pubsub/subscriber"
)

// environments returns fleets of one service on one broker, with a database each. Nothing of theirs is declared yet.
func environments(t *testing.T, brokerURL string, prefixes ...string) (fleets []*fleet) {
	name := testenv.Name()
	for _, prefix := range prefixes {
		url, db := testenv.Database(t)
		f := &fleet{t: t, db: db, extra: handlers.Module{Name: "extra"}, settings: fleetSettings(url, brokerURL, name)}
		if f.settings.TopicPrefix = prefix; prefix != "" {
			f.settings.TopicPrefix = name + prefix
		}
		s := f.build(f.settings)
		t.Cleanup(s.Close)
		require.NoError(t, s.Migrate(t.Context()))
		f.broker = s.Brokers[0]
		fleets = append(fleets, f)
	}
	return fleets
}

// declareFormer gives the first consumer a group without the prefix, and returns a client that adds none.
func (f *fleet) declareFormer() *pubsub.Broker {
	cfg := pubsub.Config{URL: f.settings.BrokerURL, Log: slog.New(slog.DiscardHandler)}
	if cfg.URL == "sql://" {
		cfg.DB = f.db
	}
	former, err := pubsub.Open(cfg)
	require.NoError(f.t, err)
	f.t.Cleanup(func() { former.Close() })
	require.NoError(f.t, former.Declare(f.t.Context(), f.topic(), f.bareGroup()))
	return former
}

func awaitBacklog(t *testing.T, broker *pubsub.Broker, topic, group string, want int64) {
	t.Helper()
	testenv.Await(t, func() error {
		got, err := broker.Backlog(t.Context(), topic, group)
		if err == nil && got != want {
			err = fmt.Errorf("the backlog is %d, want %d", got, want)
		}
		return err
	})
}

// apart gives each fleet's events ids of their own, so that one in the wrong place is not taken for a duplicate.
func apart(fleets []*fleet) []*fleet {
	for _, f := range fleets {
		f.idPrefix = testenv.Name()
	}
	return fleets
}

func TestTwoPrefixesShareNothing(t *testing.T) {
	testenv.EachBroker(t, func(t *testing.T, url string) {
		fleets := apart(environments(t, url, "staging-", "prod-"))
		for _, f := range fleets {
			f.start()
		}
		for _, f := range fleets {
			f.send(100)
		}
		for _, f := range fleets {
			f.awaitOnceInOrder()
		}
	})
}

func TestAGroupGoesOnWhereItStoodWithoutThePrefix(t *testing.T) {
	testenv.EachBroker(t, func(t *testing.T, url string) {
		f := environments(t, url, "prod-")[0]
		former := f.declareFormer()
		require.NoError(t, f.broker.Publish("in", message.NewMessage("done", []byte("This would be parked."))))
		sub := subscriber.New(former, f.bareGroup())
		messages, err := sub.Subscribe(t.Context(), f.topic())
		require.NoError(t, err)
		testenv.Receive(t, messages).Ack()
		awaitBacklog(t, former, f.topic(), f.bareGroup(), 0)
		require.NoError(t, sub.Close())

		f.send(300)
		f.declare(url)
		f.send(200)
		awaitBacklog(t, f.broker, "in", f.bareGroup(), 500)
		f.launch()
		r := f.start()
		f.send(100)
		f.awaitOnceInOrder()
		r.awaitStatus(t, func(c consumerStatus) bool { return isDrained(c) && c.Lost == 0 })
		if url == "sql://" {
			assert.Zero(t, testenv.Value[int](t, f.db, `SELECT count(*) FROM millrace_broker_offsets WHERE consumer_group = $1`, f.bareGroup()))
		}
	})
}

func TestEachEnvironmentTakesItsOwnFromASharedQueue(t *testing.T) {
	t.Parallel()
	// The small prefetch makes the other's messages fill it.
	fleets := apart(environments(t, testenv.URL(t, "rabbitmq")+"?prefetch=40", "staging-", "prod-"))
	former := fleets[0].declareFormer()
	fleets[1].declareFormer()
	for range 3 {
		fleets[1].send(60)
		fleets[0].send(60)
	}
	for i, f := range fleets {
		f.start()
		f.send(60)
		f.awaitOnceInOrder()
		awaitBacklog(t, former, "", f.bareGroup(), int64(180-180*i))
	}
}

func TestAnEnvironmentWithNoPrefixKeepsItsQueueAndOnlyItsOwnMessages(t *testing.T) {
	t.Parallel()
	fleets := apart(environments(t, testenv.URL(t, "rabbitmq"), "", "staging-"))
	prod, staging := fleets[0], fleets[1]
	t.Cleanup(func() { // These names are not the test's own.
		assert.NoError(t, manage.Of(prod.broker).Delete(context.Background(), "in", prod.bareGroup()))
		assert.NoError(t, manage.Of(prod.broker).Delete(context.Background(), "out", prod.settings.ServiceName+".second"))
	})
	prod.declareFormer()
	staging.declareFormer()
	for range 2 {
		staging.send(60)
		prod.send(60)
	}
	r := prod.start()
	prod.awaitOnceInOrder()
	r.awaitStatus(t, hasProblem("left for the environment"))

	staging.start()
	for _, f := range fleets {
		f.send(60)
		f.awaitOnceInOrder()
	}
	r.awaitStatus(t, isDrained)
}

func TestANewEnvironmentLeavesALiveQueueAlone(t *testing.T) {
	t.Parallel()
	fleets := apart(environments(t, testenv.URL(t, "rabbitmq"), "live-", "staging-"))
	live, staging := fleets[0], fleets[1]
	sub := subscriber.New(live.declareFormer(), live.bareGroup())
	defer sub.Close()
	messages, err := sub.Subscribe(t.Context(), live.topic())
	require.NoError(t, err)
	live.send(1)
	held := testenv.Receive(t, messages)

	staging.start()
	staging.send(60)
	staging.awaitOnceInOrder()
	require.NoError(t, held.Context().Err())
	live.send(1)
	assert.Equal(t, live.idPrefix+"evt_1", testenv.Receive(t, messages).UUID)
}

func TestAQueueThatABindingMakesHasThePrefix(t *testing.T) {
	_, owner := newRabbitFleet(t)
	fleets := apart(environments(t, testenv.URL(t, "rabbitmq"), "staging-", "prod-"))
	queue := testenv.Name()
	for _, f := range fleets {
		f.options.Binding = &handlers.Binding{Queue: queue, Keys: []string{"*"}}
		require.NoError(t, owner.ExchangeDeclare(f.topic(), "topic", true, false, false, false, nil))
		bindNewQueue(t, owner, queue, f.topic(), "*", nil)
		f.send(60)
	}
	for _, f := range fleets {
		f.start()
	}
	for _, f := range fleets {
		f.send(60)
		f.awaitOnceInOrder()
	}
	left, err := owner.QueueDeclarePassive(queue, true, false, false, false, nil)
	require.NoError(t, err)
	assert.Zero(t, left.Messages)
}

func TestANamedQueueOfAnotherEnvironmentIsRefused(t *testing.T) {
	f, owner := newRabbitFleet(t)
	queue, theirs := testenv.Name(), testenv.Name()+"-in"
	require.NoError(t, owner.ExchangeDeclare(theirs, "fanout", true, false, false, false, nil))
	bindNewQueue(t, owner, queue, theirs, "", nil)
	require.NoError(t, owner.Publish(theirs, "", false, false, amqp.Publishing{MessageId: "1", Body: []byte(`{"key":"k"}`)}))
	f.options.Binding = &handlers.Binding{Queue: queue}
	f.launch().awaitStatus(t, hasProblem("another environment's exchange"))
	assert.Zero(t, testenv.Value[int](t, f.db, `SELECT count(*) FROM log`))
}

func TestAFilteredQueueIsNotReplacedByOneThatTakesEverything(t *testing.T) {
	f, owner := newRabbitFleet(t)
	f.replaceExchange(owner, "topic")
	bindNewQueue(t, owner, f.bareGroup(), f.topic(), "wanted", nil)
	output, err := f.check()
	require.Error(t, err)
	assert.Contains(t, output, "a Binding with the same keys")
}

func TestASchemaBelongsToOnePrefix(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "sql://")
	f.start().stop()
	f.settings.TopicPrefix = "other-"
	output, err := f.check()
	require.Error(t, err)
	assert.Contains(t, output, "belongs to the environment")

	f.settings.HTTPAddr, f.settings.AdminAddr = "127.0.0.1:0", "127.0.0.1:0"
	s := f.build(f.settings)
	defer s.Close()
	require.ErrorContains(t, s.Run(t.Context(), nil), "DELETE FROM millrace_broker_prefix")

	testenv.Exec(t, f.db, `DELETE FROM millrace_broker_prefix`)
	f.start()
	assert.Equal(t, "other-", testenv.Value[string](t, f.db, `SELECT prefix FROM millrace_broker_prefix`))
}
