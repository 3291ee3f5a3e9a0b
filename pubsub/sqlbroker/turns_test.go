package sqlbroker_test

import (
	"context"
	"database/sql"
	"io"
	"log/slog"
	"net"
	"net/url"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/store"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/sqlbroker"
	"example.com/millrace/pubsub/subscriber"
)

// keepingPooler does what PgCat does with the connection of a client that has died: it rolls back, and keeps the session.
// kill cuts its clients off.
func keepingPooler(t *testing.T, databaseURL string) (pooledURL string, kill func()) {
	u, err := url.Parse(databaseURL)
	require.NoError(t, err)
	address := u.Host
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	alive, kill := context.WithCancel(t.Context())
	context.AfterFunc(alive, func() { listener.Close() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", address)
			if !assert.NoError(t, err) {
				return
			}
			context.AfterFunc(alive, func() { client.Close() })
			context.AfterFunc(t.Context(), func() { server.Close() })
			go func() { _, _ = io.Copy(client, server) }()
			go func() {
				_, _ = io.Copy(server, client)
				_, _ = io.WriteString(server, "Q\x00\x00\x00\x0dROLLBACK\x00")
			}()
		}
	}()
	u.Host = listener.Addr().String()
	return u.String(), kill
}

func subscribe(t *testing.T, db *sql.DB) (*pubsub.Broker, <-chan *message.Message) {
	broker, err := pubsub.Open(pubsub.Config{URL: "sql://", DB: db, Log: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	sub := subscriber.New(broker, "group")
	t.Cleanup(func() { sub.Close() })
	messages, err := sub.Subscribe(t.Context(), "topic")
	require.NoError(t, err)
	return broker, messages
}

func TestAKilledReplicasTurnEndsThoughAPoolerKeepsItsSession(t *testing.T) {
	t.Parallel()
	databaseURL, db := testenv.Database(t, store.Schema, sqlbroker.Schema)
	pooledURL, kill := keepingPooler(t, databaseURL)
	broker, first := subscribe(t, testenv.Open(t, pooledURL))
	require.NoError(t, broker.Publish("topic", message.NewMessage("1", nil)))
	testenv.Receive(t, first)

	kill()
	_, second := subscribe(t, db)
	assert.Equal(t, "1", testenv.Receive(t, second).UUID)
}

func TestASlowMessageKeepsItsTurnAndHoldsNoConnection(t *testing.T) {
	t.Parallel()
	databaseURL, db := testenv.Database(t, store.Schema, sqlbroker.Schema)
	single := testenv.Open(t, databaseURL)
	single.SetMaxOpenConns(1)
	broker, first := subscribe(t, single)
	require.NoError(t, broker.Publish("topic", message.NewMessage("1", nil)))
	slow := testenv.Receive(t, first)
	firstEnd := testenv.Value[string](t, single, `SELECT held_until::text FROM millrace_broker_offsets`)

	_, second := subscribe(t, db)
	testenv.AwaitValue(t, single, true, `SELECT now() > $1::timestamptz + interval '1 second'`, firstEnd)
	select {
	case <-second:
		t.Fatal("two replicas had the turn at once")
	default:
	}
	slow.Ack()
	testenv.AwaitValue(t, db, true, `SELECT position = 1 AND holder IS NULL FROM millrace_broker_offsets`)
}
