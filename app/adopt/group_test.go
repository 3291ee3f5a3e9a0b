package adopt_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/IBM/sarama"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/app/erase"
	"example.com/millrace/app/history"
	"example.com/millrace/app/operator"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/backend"
)

// kafkaRig has the topics orders and refunds, of two partitions each, and the name of the older code's group.
type kafkaRig struct {
	rig
	client  *kgo.Client
	admin   *kadm.Client
	address string
	group   string
}

func withEachKafkaClient(t *testing.T, test func(*testing.T, kafkaRig)) {
	t.Parallel()
	for name, options := range map[string]string{"default": "", "watermill": "&client=watermill"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := testenv.URL(t, "apache-kafka")
			k := kafkaRig{rig: newRig(t, url+"?partitions=2"+options), address: strings.TrimPrefix(url, "kafka://"), group: testenv.Name()}
			var err error
			k.client, err = kgo.NewClient(kgo.SeedBrokers(k.address), kgo.RecordPartitioner(kgo.ManualPartitioner()))
			require.NoError(t, err)
			t.Cleanup(k.client.Close)
			k.admin = kadm.NewClient(k.client)
			for _, topic := range []string{"orders", "refunds"} {
				require.NoError(t, k.build(module()).Parts().Brokers[0].Declare(t.Context(), topic, ""))
			}
			test(t, k)
		})
	}
}

func (k kafkaRig) send(topic string, partition int32, ids ...string) {
	for _, id := range ids {
		record := &kgo.Record{Topic: k.prefix + topic, Partition: partition, Value: body(id)}
		require.NoError(k.t, k.client.ProduceSync(k.t.Context(), record).FirstErr())
	}
}

// commit takes an offset for each partition, from the first on.
func (k kafkaRig) commit(group, topic string, positions ...int64) {
	var offsets kadm.Offsets
	for partition, at := range positions {
		offsets.AddOffset(k.prefix+topic, int32(partition), at, -1)
	}
	testenv.Await(k.t, func() error { return k.admin.CommitAllOffsets(k.t.Context(), group, offsets) })
}

func (k kafkaRig) adopting() handlers.Consumer {
	return charge.With(handlers.Options{ConsumerGroup: k.group})
}

// refused requires that check and the start both fail.
func (k kafkaRig) refused(c handlers.Consumer, text string) {
	k.t.Helper()
	out, err := k.check(module(c))
	require.Error(k.t, err, out)
	require.Contains(k.t, out, text)
	ctx, cancel := context.WithTimeout(k.t.Context(), testenv.Patience)
	defer cancel()
	err = k.build(module(c)).Run(ctx)
	require.ErrorIs(k.t, err, backend.ErrRefused)
	require.ErrorContains(k.t, err, text)
}

// olderCode joins the group with Watermill's subscriber.
func (k kafkaRig) olderCode(topic string, assignor sarama.BalanceStrategy) (messages <-chan *message.Message, leave func()) {
	config := wkafka.DefaultSaramaSubscriberConfig()
	config.Consumer.Group.Rebalance.GroupStrategies = []sarama.BalanceStrategy{assignor}
	subscriber, err := wkafka.NewSubscriber(wkafka.SubscriberConfig{
		Brokers: []string{k.address}, ConsumerGroup: k.group, Unmarshaler: wkafka.DefaultMarshaler{}, OverwriteSaramaConfig: config,
	}, nil)
	require.NoError(k.t, err)
	leave = func() { subscriber.Close() }
	k.t.Cleanup(leave)
	messages, err = subscriber.Subscribe(k.t.Context(), k.prefix+topic)
	require.NoError(k.t, err)
	return messages, leave
}

func TestAConsumerGoesOnFromItsGroupAndSoDoesTheOperator(t *testing.T) {
	withEachKafkaClient(t, func(t *testing.T, k kafkaRig) {
		ctx := t.Context()
		k.send("orders", 0, "1", "2", "3")
		k.commit(k.group, "orders", 2) // The second partition is empty, and has no offset.
		out, err := k.check(module(k.adopting()))
		require.NoError(t, err, out)
		assert.Contains(t, out, fmt.Sprintf("the group %q, with 1 messages to read", k.group))

		require.NoError(t, k.build(erase.Module()).Migrate(ctx))
		svc, stop := k.run(module(k.adopting()))
		k.awaitEffects(svc, "3")
		k.send("orders", 1, "4")
		k.awaitEffects(svc, "3 4")
		offsets, err := k.admin.FetchOffsets(ctx, k.group)
		require.NoError(t, err)
		assert.EqualValues(t, 3, offsets[k.prefix+"orders"][0].At)
		action, err := history.New(operator.New(svc)).Reprocess(ctx, history.Reprocess{Consumer: "charge", Tell: func(string) {}})
		require.NoError(t, err)
		assert.Contains(t, action.Sentence(), "2 from before it took over")
		k.awaitEffects(svc, "3 4")
		stop()

		action, err = operator.New(k.build(module())).Retire(ctx, operator.Retirement{Consumer: "charge"})
		require.NoError(t, err)
		assert.Contains(t, action.Sentence(), fmt.Sprintf("the Kafka group %q is left as it is", k.group))
		left, err := k.admin.FetchOffsets(ctx, k.group)
		require.NoError(t, err)
		assert.Equal(t, offsets, left)
	})
}

func TestAGroupThatDoesNotSayWhereToGoOnIsRefused(t *testing.T) {
	withEachKafkaClient(t, func(t *testing.T, k kafkaRig) {
		k.send("orders", 0, "1", "2")
		k.send("orders", 1, "3")
		k.refused(k.adopting(), "does not exist, or has no offsets")
		k.commit(k.group, "refunds", 0, 0)
		k.refused(k.adopting(), "does not exist, or has no offsets")
		k.commit(k.group, "orders", 1)
		k.refused(k.adopting(), "no offset that fits partition 1")
		k.commit(k.group, "orders", 99, 1)
		k.refused(k.adopting(), "no offset that fits partition 0")

		k.commit(k.group, "orders", 1, 1)
		svc, stop := k.run(module(k.adopting()))
		k.awaitEffects(svc, "2")
		stop()

		_, err := k.admin.CreatePartitions(t.Context(), 1, k.prefix+"orders")
		require.NoError(t, err)
		k.client.PurgeTopicsFromClient(k.prefix + "orders")
		k.send("orders", 2, "4")
		svc, stop = k.run(module(k.adopting()))
		k.awaitEffects(svc, "2 4")
		stop()

		_, err = k.admin.DeleteOffsets(t.Context(), k.group, kadm.TopicsSet{k.prefix + "orders": {1: {}}})
		require.NoError(t, err)
		k.refused(k.adopting(), "no offset that fits partition 1")
	})
}

func TestAConsumerChangesItsGroupOnlyForOneThatStandsAtTheSamePlace(t *testing.T) {
	withEachKafkaClient(t, func(t *testing.T, k kafkaRig) {
		own := k.prefix + "billing.charge"
		k.send("orders", 0, "1", "2")
		k.commit(k.group, "orders", 1, 0)
		svc, stop := k.run(module(k.adopting()))
		k.awaitEffects(svc, "2")
		stop()

		k.refused(charge, "stands elsewhere")
		k.commit(own, "orders", 2, 0)
		k.send("orders", 0, "3")
		svc, stop = k.run(module(charge))
		k.awaitEffects(svc, "2 3")
		stop()

		k.send("orders", 0, "4")
		k.commit(k.group, "orders", 4, 0)
		k.refused(k.adopting(), "stands elsewhere")
		out, err := k.check(module(charge))
		require.NoError(t, err, out)
	})
}

func TestAConsumerWaitsForOlderCodeOnItsTopicAndSharesTheGroupWithThatOnOthers(t *testing.T) {
	withEachKafkaClient(t, func(t *testing.T, k kafkaRig) {
		k.commit(k.group, "orders", 0, 0)
		k.commit(k.group, "refunds", 0, 0)
		refunds, _ := k.olderCode("refunds", sarama.NewBalanceStrategyRoundRobin())
		orders, leave := k.olderCode("orders", sarama.NewBalanceStrategyRoundRobin())
		k.send("orders", 0, "1")
		testenv.Receive(t, orders).Ack()

		svc, _ := k.run(module(k.adopting()))
		k.awaitProblem(svc, "still reads "+k.prefix+"orders")
		k.awaitEffects(svc, "")
		leave()
		k.send("orders", 1, "2")
		k.awaitEffects(svc, "2")
		k.send("refunds", 0, "3")
		testenv.Receive(t, refunds).Ack()

		k.olderCode("orders", sarama.NewBalanceStrategyRoundRobin())
		k.awaitProblem(svc, "still reads "+k.prefix+"orders")
	})
}

func TestTwoConsumersMayNameOneGroupOnlyForDifferentTopics(t *testing.T) {
	withEachKafkaClient(t, func(t *testing.T, k kafkaRig) {
		options := handlers.Options{ConsumerGroup: k.group}
		_, err := service.New(k.config(module(k.adopting(), handlers.Plain("other", "orders", place).With(options))))
		require.ErrorContains(t, err, "the consumers charge and other both read orders")

		k.url += "&instance_id=replica"
		k.commit(k.group, "orders", 0, 0)
		k.commit(k.group, "refunds", 0, 0)
		svc, _ := k.run(module(k.adopting(), handlers.Plain("refund", "refunds", cancel).With(options)))
		k.send("orders", 0, "1")
		k.send("refunds", 1, "-1")
		k.awaitEffects(svc, "-1 1")
	})
}
