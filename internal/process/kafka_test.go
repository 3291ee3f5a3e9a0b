package process_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/backend"
)

func kafkaClient(t *testing.T, url string, options ...kgo.Opt) *kgo.Client {
	u, err := backend.ParseURL(url)
	require.NoError(t, err)
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(u.Hosts...))...)
	require.NoError(t, err)
	t.Cleanup(client.Close)
	return client
}

// newKafkaFleet has topics of one partition.
func newKafkaFleet(t *testing.T, options string) (*fleet, *kadm.Client) {
	t.Parallel()
	url := testenv.URL(t, "apache-kafka")
	return newFleet(t, url+"?partitions=1"+options), kadm.NewClient(kafkaClient(t, url))
}

func (f *fleet) commit(admin *kadm.Client, offset kadm.Offset) {
	offset.Topic = f.topic()
	offsets := kadm.Offsets{}
	offsets.Add(offset)
	testenv.Await(f.t, func() error { return admin.CommitAllOffsets(f.t.Context(), f.group(), offsets) })
}

func TestAnOffsetPastTheEndOfTheLogSkipsNothing(t *testing.T) {
	f, admin := newKafkaFleet(t, "")
	f.send(500)
	f.commit(admin, kadm.Offset{At: 1000, LeaderEpoch: -1})
	r := f.start()
	f.awaitOnce()
	r.stop()
	f.send(700)
	f.start()
	f.awaitOnceInOrder()
}

func TestAnOffsetOfAnEarlierTopicSkipsNothing(t *testing.T) {
	f, admin := newKafkaFleet(t, "")
	f.send(100)
	r := f.start()
	f.awaitOnce()
	r.awaitStatus(t, isDrained)
	r.stop()
	committed, err := admin.FetchOffsets(t.Context(), f.group())
	require.NoError(t, err)

	f.deleteTopic(admin)
	f.broker = f.declare(f.settings.BrokerURL)
	f.send(150)
	f.commit(admin, committed[f.topic()][0].Offset) // This is what copying a group to another cluster does.
	f.start()
	f.awaitOnceInOrder()
}

// deleteTopic returns once the first consumer's topic is gone, or is another.
func (f *fleet) deleteTopic(admin *kadm.Client) {
	deleted, err := admin.DeleteTopic(f.t.Context(), f.topic())
	require.NoError(f.t, err)
	testenv.Await(f.t, func() error {
		topics, err := admin.ListTopics(kadm.WithAuthorizedOps(f.t.Context()), f.topic()) // That option skips the cache.
		if found := topics[f.topic()]; err == nil && found.Err == nil && found.ID == deleted.ID {
			return errors.New("the topic is still there")
		}
		return err
	})
}

func TestATopicThatIsDeletedUnderAConsumerIsReportedAndReadAgain(t *testing.T) {
	f, admin := newKafkaFleet(t, "")
	f.send(100)
	r := f.start()
	f.awaitOnce()
	f.deleteTopic(admin)
	f.send(150)
	f.awaitOnceInOrder()
	r.awaitStatus(t, func(c consumerStatus) bool { return c.Lost > 0 })
}

func TestRecordsThatRetentionDeletedAreCounted(t *testing.T) {
	f, admin := newKafkaFleet(t, "")
	f.send(100)
	f.commit(admin, kadm.Offset{At: 1, LeaderEpoch: -1})
	upTo := kadm.Offsets{}
	upTo.AddOffset(f.topic(), 0, 60, -1)
	_, err := admin.DeleteRecords(t.Context(), upTo)
	require.NoError(t, err)

	r := f.start()
	f.awaitProgress(40)
	r.awaitStatus(t, func(c consumerStatus) bool { return isDrained(c) && c.Lost == 59 })
	awaitPage(t, r.admin+"/metrics", `_lost_messages{consumer="first"} 59`)
	awaitPage(t, r.admin, "lost at least 59")
}

func TestARestartedStaticLeaderFindsAddedPartitions(t *testing.T) {
	f, admin := newKafkaFleet(t, "&instance_id=only")
	for range 2 {
		r := f.start()
		f.send(5)
		f.awaitOnce()
		r.stop()
	}
	f.start()
	f.send(5)
	f.awaitOnce()
	_, err := admin.CreatePartitions(t.Context(), 3, f.topic())
	require.NoError(t, err)
	testenv.Await(t, func() error {
		ends, err := admin.ListEndOffsets(t.Context(), f.topic())
		if err == nil && len(ends[f.topic()]) < 4 {
			err = errors.New("the partitions are not there yet")
		}
		return err
	})
	f.broker = f.declare(f.settings.BrokerURL) // A new producer uses them at once.
	f.send(40)
	f.awaitOnce()
}

func TestAnOpenTransactionIsTheConsumersProblem(t *testing.T) {
	f, _ := newKafkaFleet(t, "")
	producer := kafkaClient(t, f.settings.BrokerURL, kgo.TransactionalID(f.topic()), kgo.TransactionTimeout(testenv.Patience))
	require.NoError(t, producer.BeginTransaction())
	require.NoError(t, producer.ProduceSync(t.Context(), &kgo.Record{Topic: f.topic()}).FirstErr())
	f.send(10)
	r := f.start()
	r.awaitStatus(t, hasProblem("open transaction"))
	require.NoError(t, producer.EndTransaction(t.Context(), kgo.TryAbort))
	f.awaitOnce()
	r.awaitStatus(t, isDrained)
}

func TestAMissingACLIsFoundAndTold(t *testing.T) {
	t.Parallel()
	node := testenv.KafkaCluster(t, embedded.KafkaCluster{Config: `
		listener.security.protocol.map=CLIENT:SASL_PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
		sasl.enabled.mechanisms=PLAIN
		listener.name.client.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule \
			required user_admin="admin" user_app="app";
		authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
		super.users=User:admin;User:ANONYMOUS`})[0]
	as := func(user string) string {
		return strings.Replace(node.URL, "://", "://"+user+":"+user+"@", 1) + "?sasl=plain"
	}
	admin := kadm.NewClient(kafkaClient(t, node.URL, kgo.SASL(plain.Auth{User: "admin", Pass: "admin"}.AsMechanism())))
	grant := func(acl *kadm.ACLBuilder) {
		_, err := admin.CreateACLs(t.Context(), acl.Allow("User:app").ResourcePatternType(kadm.ACLPatternLiteral))
		require.NoError(t, err)
	}
	f := newFleet(t, as("admin"))
	f.settings.BrokerURL = as("app")
	awaitCheck := func(want string) {
		testenv.Await(t, func() error {
			if output, _ := f.check(); !strings.Contains(output, want) {
				return fmt.Errorf("check lacks %q: %s", want, output)
			}
			return nil
		})
	}

	grant(kadm.NewACLs().Topics("*").Operations(kadm.OpRead, kadm.OpWrite))
	awaitCheck("FAIL  BROKER_URL: first: refused: the group")
	r := f.launch()
	f.send(10)
	r.awaitStatus(t, hasProblem("Read on the group"))
	awaitPage(t, r.api+"/readyz", "200") // The API works all the same.
	awaitPage(t, r.admin, "Read on the group")

	grant(kadm.NewACLs().Groups("*").Operations(kadm.OpRead))
	awaitCheck("ok    BROKER_URL")
	f.awaitOnceInOrder()
	r.awaitStatus(t, isDrained)

	err := r.Brokers[0].Declare(t.Context(), "missing", "")
	require.ErrorIs(t, err, backend.ErrRefused)
	assert.ErrorContains(t, err, "have the topic created")
	f.settings.TopicPrefix = "missing."
	awaitCheck("create the topic missing.in")
}

// It is not parallel, since three brokers need the machine to themselves.
func TestThreeBrokersLoseTheLeaderAndTheCoordinator(t *testing.T) {
	nodes := testenv.KafkaCluster(t, embedded.KafkaCluster{Nodes: 3})
	url := nodes[0].URL + "," + strings.TrimPrefix(nodes[1].URL, "kafka://") + "," + strings.TrimPrefix(nodes[2].URL, "kafka://")
	admin := kadm.NewClient(kafkaClient(t, url))
	testenv.Await(t, func() error {
		brokers, err := admin.ListBrokers(t.Context())
		if err == nil && len(brokers) < 3 {
			err = errors.New("not every broker has joined")
		}
		return err
	})
	f := newFleet(t, url)
	f.settings.MaxAttempts = 1
	f.start()
	f.start()

	inSync := func() (leader int32) {
		testenv.Await(t, func() error {
			topics, err := admin.ListTopicsWithInternal(kadm.WithAuthorizedOps(t.Context()))
			topics.EachPartition(func(p kadm.PartitionDetail) {
				if len(p.ISR) < 3 {
					err = fmt.Errorf("partition %d of %s has %d replicas in sync", p.Partition, p.Topic, len(p.ISR))
				}
			})
			leader = topics[f.topic()].Partitions[0].Leader
			return err
		})
		return leader
	}
	coordinator := func() int32 {
		inSync()
		found := admin.FindGroupCoordinators(t.Context(), f.group())[f.group()]
		require.NoError(t, found.Err)
		return found.NodeID
	}
	backlog := testenv.Long(600, 2000)
	for _, choose := range []func() int32{inSync, coordinator} {
		f.send(100)
		f.awaitProgress(f.sent)
		victim := nodes[choose()]
		f.send(backlog)
		f.awaitProgress(f.sent - backlog + 100) // The broker dies in the middle of the backlog.
		victim.Crash()
		f.send(200)
		f.awaitProgress(f.sent)
		f.send(backlog / 2)
		require.NoError(t, victim.Restart(t.Context()))
	}
	inSync()
	f.awaitOnceInOrder()
}
