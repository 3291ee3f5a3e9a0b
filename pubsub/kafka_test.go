package pubsub_test

import (
	"bytes"
	"crypto/tls"
	"strings"
	"testing"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"example.com/millrace/app/embedded/testenv"
	"example.com/millrace/pubsub/backend"
)

func startKafka(t *testing.T, options ...kfake.Opt) (addr string) {
	t.Parallel()
	cluster, err := kfake.NewCluster(append([]kfake.Opt{kfake.NumBrokers(1)}, options...)...)
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	return cluster.ListenAddrs()[0]
}

func TestKafkaWithAPrivateCAAndClientCertificates(t *testing.T) {
	certs := newCertificates(t)
	addr := startKafka(t, kfake.TLS(certs.server(t, tls.RequireAndVerifyClientCert)))
	require.NoError(t, roundTrip(t, "kafkas://"+addr+"?"+certs.presenting(), "t"))
	require.ErrorContains(t, roundTrip(t, "kafkas://"+addr+"?"+certs.trusting(), "t"), "client certificate")
	require.ErrorContains(t, roundTrip(t, "kafkas://"+addr, "t"), "?ca=")
	require.ErrorContains(t, roundTrip(t, "kafka://"+addr, "t"), "kafkas://")
}

func TestKafkaWithSASL(t *testing.T) {
	t.Parallel()
	for _, mechanism := range []string{"plain", "scram-sha-256", "scram-sha-512"} {
		t.Run(mechanism, func(t *testing.T) {
			certs := newCertificates(t)
			rest := startKafka(t, kfake.TLS(certs.server(t, tls.NoClientCert)), kfake.EnableSASL(),
				kfake.Superuser(strings.ToUpper(mechanism), "app", "hunter2/+@")) + "?" + certs.trusting()
			require.NoError(t, roundTrip(t, "kafkas://app:hunter2%2F+%40@"+rest+"&sasl="+mechanism, "t"))
			require.ErrorContains(t, roundTrip(t, "kafkas://"+rest, "t"), "credentials")
			// Apache Kafka names the cause, and kfake hangs up.
			assert.Regexp(t, "credentials|password", roundTrip(t, "kafkas://app:hunter3@"+rest+"&sasl="+mechanism, "t"))
		})
	}
}

func TestKafkaWithCredentialsThatMayNotCreateTopics(t *testing.T) {
	allow := func(resource kmsg.ACLResourceType, operation kmsg.ACLOperation) kfake.ACL {
		return kfake.ACL{Resource: resource, Name: "*", Pattern: kmsg.ACLResourcePatternTypeLiteral, Operation: operation, Allow: true}
	}
	url := "kafka://app:hunter2@" + startKafka(t, kfake.EnableSASL(), kfake.EnableACLs(), kfake.SeedTopics(2, "existing"), kfake.User("PLAIN", "app", "hunter2",
		allow(kmsg.ACLResourceTypeTopic, kmsg.ACLOperationRead), allow(kmsg.ACLResourceTypeTopic, kmsg.ACLOperationWrite),
		allow(kmsg.ACLResourceTypeGroup, kmsg.ACLOperationRead))) + "?sasl=plain"
	require.NoError(t, roundTrip(t, url, "existing"))
	require.NoError(t, connect(t, url).Ping(t.Context()), "the service would never be ready")
	err := roundTrip(t, url, "missing")
	require.ErrorIs(t, err, backend.ErrRefused)
	assert.ErrorContains(t, err, "have the topic created")
}

func TestKafkaTopicsFollowTheClusterAndKeysFollowJava(t *testing.T) {
	addr := startKafka(t, kfake.NumBrokers(3))
	c := connect(t, "kafka://"+addr+"?partitions=7", "t")
	require.NoError(t, c.Publish("t", keyed("1", "foobar")))

	client, err := sarama.NewClient([]string{addr}, nil)
	require.NoError(t, err)
	defer client.Close()
	replicas, err := client.Replicas(c.prefix+"t", 0)
	require.NoError(t, err)
	assert.Len(t, replicas, 3)
	const javasHash = -790332482 // murmur2 of foobar
	end, err := client.GetOffset(c.prefix+"t", javasHash&0x7fffffff%7, sarama.OffsetNewest)
	require.NoError(t, err)
	assert.EqualValues(t, 1, end)
}

func TestKafkaSkipsAbortedTransactions(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t, "kafka")
	c := connect(t, url, "t")
	u, _ := backend.ParseURL(url)
	cfg := sarama.NewConfig()
	cfg.Producer.Idempotent, cfg.Producer.RequiredAcks, cfg.Net.MaxOpenRequests = true, sarama.WaitForAll, 1
	cfg.Producer.Return.Successes, cfg.Producer.Transaction.ID = true, c.prefix
	producer, err := sarama.NewSyncProducer(u.Hosts, cfg)
	require.NoError(t, err)
	defer producer.Close()
	send := func(body string, end func() error) {
		require.NoError(t, producer.BeginTxn())
		_, _, err := producer.SendMessage(&sarama.ProducerMessage{Topic: c.prefix + "t", Key: sarama.StringEncoder("key"), Value: sarama.StringEncoder(body)})
		require.NoError(t, err)
		require.NoError(t, end())
	}
	send("aborted", producer.AbortTxn)
	send("committed", producer.CommitTxn)
	messages, _ := c.subscribe("t")
	assert.Equal(t, "committed", string(testenv.Receive(t, messages).Payload))
}

func TestKafkaRefusesOnlyTheMessageThatIsTooLarge(t *testing.T) {
	refusesOnlyTheLarge(t, "kafka://"+startKafka(t, kfake.BrokerConfigs(map[string]string{"message.max.bytes": "10000"})))
}

func refusesOnlyTheLarge(t *testing.T, url string) {
	msgs := []*message.Message{keyed("1", "key"), keyed("2", "key"), keyed("3", "key")}
	msgs[1].Payload = bytes.Repeat([]byte("x"), 20_000)
	errs := connect(t, url, "t").Send(t.Context(), "t", msgs)
	require.NoError(t, errs[0])
	require.ErrorIs(t, errs[1], backend.ErrTooLarge)
	require.NoError(t, errs[2])
}
