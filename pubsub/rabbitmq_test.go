package pubsub_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
	"example.com/millrace/pubsub/manage"
)

func TestAQuorumQueueRedeliversWithItsOwnHeaders(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t, "rabbitmq")
	c := connect(t, url, "t")
	conn, err := amqp.Dial(url)
	require.NoError(t, err)
	defer conn.Close()
	channel, err := conn.Channel()
	require.NoError(t, err)
	require.NoError(t, channel.Publish(c.prefix+"t", "key", false, false, amqp.Publishing{MessageId: "id", Headers: amqp.Table{
		"number": 7, "none": nil, "time": time.Now(), "table": amqp.Table{"list": []any{true}}, event.Key: "not the key",
	}}))

	for delivery := range 25 { // from 4.0 the default limit is 20
		messages, leave := c.subscribe("t")
		msg := testenv.Receive(t, messages)
		assert.Equal(t, []string{"id", "key", "7"}, []string{msg.Metadata[event.MessageID], msg.Metadata[event.Key], msg.Metadata["number"]})
		if delivery > 0 {
			assert.Equal(t, fmt.Sprint(delivery), msg.Metadata["x-delivery-count"])
		}
		leave()
	}
}

// definitions has a user who may not configure, and a queue that is not as the service would make it.
const definitions = `{
	"vhosts": [{"name": "/"}],
	"users": [{"name": "guest", "password": "guest", "tags": ""}, {"name": "app", "password": "hunter2", "tags": ""}],
	"permissions": [
		{"user": "guest", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"},
		{"user": "app", "vhost": "/", "configure": "^$", "write": ".*", "read": ".*"}],
	"exchanges": [{"name": "existing", "vhost": "/", "type": "topic", "durable": true, "auto_delete": false, "arguments": {}}],
	"queues": [{"name": "existing", "vhost": "/", "durable": true, "auto_delete": false, "arguments": {"x-max-length": 100}}],
	"bindings": [{"source": "existing", "vhost": "/", "destination": "existing", "destination_type": "queue", "routing_key": "#", "arguments": {}}]}`

func TestAManagedRabbitMQ(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	certs, secure, file := newCertificates(t), embedded.FreeAddr(), filepath.Join(t.TempDir(), "definitions.json")
	require.NoError(t, os.WriteFile(file, []byte(definitions), 0o600))
	url := testenv.Own(t, func(ctx context.Context) (*embedded.Server, error) {
		return embedded.RabbitMQ(ctx, strings.Join([]string{
			"load_definitions = " + file, "max_message_size = 10000", "listeners.ssl.1 = " + secure,
			"ssl_options.cacertfile = " + certs.ca, "ssl_options.certfile = " + certs.cert, "ssl_options.keyfile = " + certs.key,
			"ssl_options.verify = verify_peer", "ssl_options.fail_if_no_peer_cert = true", "",
		}, "\n"))
	}).URL
	plain := strings.TrimPrefix(url, "amqp://guest:guest@")

	testenv.Await(t, func() error { return roundTrip(t, "amqps://app:hunter2@"+secure+"?"+certs.presenting(), "existing") })
	require.NoError(t, roundTrip(t, "amqps://app:hunter2@"+secure+"?client=watermill&"+certs.presenting(), "existing"))
	for url, advice := range map[string]string{
		"amqps://app:hunter2@" + secure + "?" + certs.trusting(): "client certificate",
		"amqps://app:hunter2@" + secure:                          "?ca=",
		"amqp://app:hunter2@" + secure:                           "amqps://",
		"amqps://app:hunter2@" + plain:                           "amqp://",
		"amqp://app:hunter3@" + plain:                            "check the user",
		"amqp://app:hunter2@" + plain + "/elsewhere":             "virtual host",
	} {
		require.ErrorContains(t, roundTrip(t, url, "existing"), advice, url)
	}
	err := roundTrip(t, "amqp://app:hunter2@"+plain, "missing")
	require.ErrorIs(t, err, backend.ErrRefused)
	require.ErrorContains(t, err, "have the exchange and queue created")
	refusesOnlyTheLarge(t, url)

	limited := connect(t, "amqp://app:hunter2@"+plain+"?heartbeat=30")
	_, err = manage.Of(limited.Broker).Check(t.Context(), "missing", "missing")
	require.ErrorIs(t, err, backend.ErrRefused)
	takesOverOnceItsQueueIsMade(t, limited, url)
}

// takesOverOnceItsQueueIsMade has a user who may create nothing find a message in the queue without the prefix.
func takesOverOnceItsQueueIsMade(t *testing.T, limited client, adminURL string) {
	admin, err := pubsub.Open(pubsub.Config{URL: adminURL})
	require.NoError(t, err)
	defer admin.Close()
	topic, former := limited.prefix+"t", limited.prefix+"t"
	require.NoError(t, admin.Declare(t.Context(), topic, former))

	err = limited.Declare(t.Context(), "t", former)
	require.ErrorIs(t, err, backend.ErrRefused)
	require.ErrorContains(t, err, limited.prefix+former)
	require.NoError(t, admin.Publish(topic, keyed("first", "key")))

	require.NoError(t, admin.Declare(t.Context(), topic, limited.prefix+former))
	require.NoError(t, limited.Declare(t.Context(), "t", former))
	require.NoError(t, admin.Publish(topic, keyed("second", "key")))
	messages, _ := limited.subscribe("t")
	for _, want := range []string{"first", "second"} {
		msg := testenv.Receive(t, messages)
		assert.Equal(t, want, msg.UUID)
		msg.Ack()
	}
}

func TestAFrozenRabbitMQIsNotTakenForTLS(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	frozen, err := net.Listen("tcp", "127.0.0.1:0") // The kernel accepts connections, and no one reads them.
	require.NoError(t, err)
	defer frozen.Close()
	err = connect(t, "amqp://"+frozen.Addr().String()).Ping(t.Context())
	require.ErrorContains(t, err, "does not answer")
	assert.NotContains(t, err.Error(), "TLS")
}

func TestAConnectionThatIsResetIsNotTakenForTLS(t *testing.T) {
	t.Parallel()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_, _ = conn.Read(make([]byte, 1)) // Closing with the rest unread resets the connection.
			conn.Close()
		}
	}()
	for _, scheme := range []string{"amqp://", "amqps://"} {
		err = connect(t, scheme+listener.Addr().String()).Ping(t.Context())
		require.ErrorContains(t, err, "the connection was cut")
		assert.NotRegexp(t, "TLS|certificate", err)
	}
}
