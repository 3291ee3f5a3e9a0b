package pubsub_test

import (
	"cmp"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/manage"
)

// It is not parallel, since three brokers need the machine to themselves.
func TestATopicOnThreeBrokersSurvivesOneOfThem(t *testing.T) {
	const kafkasDefaults = "default.replication.factor=1\nmin.insync.replicas=1"
	url := testenv.KafkaCluster(t, embedded.KafkaCluster{Nodes: 3, Config: kafkasDefaults})[0].URL
	admin := kafkaAdmin(t, url)
	testenv.Await(t, func() error {
		brokers, err := admin.ListBrokers(kadm.WithAuthorizedOps(t.Context()))
		if err == nil && len(brokers) < 3 {
			err = errors.New("not every broker has joined")
		}
		return err
	})
	c := connect(t, url, "made")
	var topics kadm.TopicDetails
	testenv.Await(t, func() (err error) { // The broker that answers may not have heard of it yet.
		topics, err = admin.ListTopics(kadm.WithAuthorizedOps(t.Context()), c.prefix+"made")
		return cmp.Or(err, topics.Error())
	})
	require.Len(t, topics[c.prefix+"made"].Partitions[0].Replicas, 3)
	note, err := manage.Of(c.Broker).Check(t.Context(), "made", "group")
	require.NoError(t, err)
	assert.Empty(t, note)

	for topic, theirs := range map[string]struct {
		replicas int16
		fault    string
	}{"single": {1, "has one replica"}, "lagging": {3, "min.insync.replicas=1"}} {
		_, err := admin.CreateTopic(t.Context(), 1, theirs.replicas, nil, c.prefix+topic)
		require.NoError(t, err)
		_, err = manage.Of(c.Broker).Check(t.Context(), topic, "group")
		assert.ErrorContains(t, err, theirs.fault)
	}
}

// Only kfake can be made to answer as a broker that lags behind its controller.
func TestANewTopicIsCheckedThoughABrokerHasNotHeardOfIt(t *testing.T) {
	t.Parallel()
	unknown := kerr.UnknownTopicOrPartition.Code
	for key, answer := range map[kmsg.Key]func(kmsg.Request) kmsg.Response{
		kmsg.Metadata: func(request kmsg.Request) kmsg.Response {
			asked := request.(*kmsg.MetadataRequest).Topics
			if len(asked) == 0 {
				return nil
			}
			response := request.ResponseKind().(*kmsg.MetadataResponse)
			response.Topics = []kmsg.MetadataResponseTopic{{Topic: asked[0].Topic, ErrorCode: unknown}}
			return response
		},
		kmsg.DescribeConfigs: func(request kmsg.Request) kmsg.Response {
			response := request.ResponseKind().(*kmsg.DescribeConfigsResponse)
			response.Resources = []kmsg.DescribeConfigsResponseResource{{ErrorCode: unknown}}
			return response
		},
	} {
		t.Run(key.Name(), func(t *testing.T) {
			cluster, err := kfake.NewCluster(kfake.NumBrokers(3))
			require.NoError(t, err)
			t.Cleanup(cluster.Close)
			url := "kafka://" + cluster.ListenAddrs()[0]
			c := connect(t, url, "other")
			unsafe := map[string]*string{"min.insync.replicas": new("1")}
			_, err = kafkaAdmin(t, url).CreateTopic(t.Context(), 1, 3, unsafe, c.prefix+"new")
			require.NoError(t, err)

			cluster.ControlKey(key.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
				response := answer(request)
				return response, nil, response != nil
			})
			_, err = manage.Of(c.Broker).Check(t.Context(), "new", "group")
			assert.ErrorContains(t, err, "min.insync.replicas=1")
		})
	}
}

func TestATopicOnTheOnlyBrokerPassesTheCheckWithANote(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"kafka", "apache-kafka"} {
		t.Run(name, func(t *testing.T) {
			c := connect(t, testenv.URL(t, name), "t")
			note, err := manage.Of(c.Broker).Check(t.Context(), "t", "group")
			require.NoError(t, err)
			assert.Contains(t, note, "has one replica")
			note, err = manage.Of(c.Broker).Check(t.Context(), "missing", "group")
			require.NoError(t, err)
			assert.Contains(t, note, "will create")
		})
	}
}
