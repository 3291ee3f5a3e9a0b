package watermill

import (
	"context"
	"log/slog"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/internal/rabbitmq"
)

type unheard struct{}

func (unheard) Problem(string, error)      {}
func (unheard) Lost(string, int64, string) {}

// A consumer closes its own connection to leave a node that does not answer.
func TestASubscriptionEndsWithAnErrorWhenWeCloseItsConnection(t *testing.T) {
	ctx, topic := t.Context(), testenv.Name()
	url, err := backend.ParseURL(testenv.WithOption(testenv.URL(t, "rabbitmq"), "client=watermill"))
	require.NoError(t, err)
	opened, err := rabbitmq.New(url, backend.Env{Log: slog.Default(), Report: unheard{}})
	require.NoError(t, err)
	s := opened.(server)
	defer s.Close()
	require.NoError(t, s.Declare(ctx, topic, topic))
	defer func() { assert.NoError(t, s.Delete(ctx, topic, []string{topic})) }()

	deliveries, ended := backend.NewDeliveries(backend.WindowMessages), make(chan error, 1)
	var subscribed rabbitmq.Subscriber
	go func() {
		ended <- s.ConsumeWith(ctx, topic, topic, deliveries, func(ctx context.Context, fail func(error)) (_ rabbitmq.Subscriber, err error) {
			subscribed, err = s.newSubscriber(ctx, topic, fail)
			return subscribed, err
		})
	}()

	// While it waits for an ack, the subscriber does not watch its channel. So only the connection tells of the end.
	producer, err := s.Producer(ctx, topic)
	require.NoError(t, err)
	defer producer.Close()
	require.NoError(t, producer.Send(ctx, []*message.Message{message.NewMessage("held", nil)})[0])
	testenv.Receive(t, deliveries)

	require.NoError(t, subscribed.Plain().Close())
	assert.ErrorIs(t, testenv.Receive(t, ended), amqp.ErrClosed)
}
