package demo

import (
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/json"
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/handlers/payments"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/connect"
	"example.com/millrace/internal/drivers"
	"example.com/millrace/internal/postgres"
)

// stockDriver returns the name that package sql has for a URL's driver.
func stockDriver(url string) string {
	if connect.DriverName(url) == "pgx" {
		return "pgx"
	}
	return "postgres"
}

// runStock is Watermill as it comes, with no deduplication: a transaction per message, and the router
// publishes the result. Durability is turned up to match, so every publish waits for the broker.
func runStock(ctx context.Context, j job, p *parent) error {
	tuned := j.Bench.isTuned()
	connections := tunedWidth * len(j.Settings.Consumers)
	db, err := sql.Open(stockDriver(j.Settings.DatabaseURL), withoutDriver(j.Settings.DatabaseURL))
	if tuned { // This pool prepares its statements.
		db, err = drivers.Open(j.Settings.DatabaseURL, drivers.Options{Size: connections})
	}
	if err != nil {
		return err
	}
	defer db.Close()
	db.SetMaxIdleConns(connections)

	router, err := message.NewRouter(message.RouterConfig{CloseTimeout: time.Second}, watermill.NopLogger{})
	if err != nil {
		return err
	}
	subscriptions := 1
	if tuned && !strings.HasPrefix(j.Settings.BrokerURL, "kafka") {
		subscriptions = tunedWidth
	}
	prefix := j.Settings.TopicPrefix
	for _, consumer := range j.Settings.Consumers {
		publisher, subscriber, err := stockPubSub(j.Settings.BrokerURL, prefix+j.Settings.ServiceName+"."+consumer, tuned)
		if err != nil {
			return err
		}
		step := stockSteps[consumer]
		handle := step.handle
		if j.Bench == carefulStock {
			handle = withMarker(consumer, handle)
		}
		for i := range subscriptions {
			router.AddHandler(fmt.Sprint(consumer, i), prefix+step.from, subscriber,
				prefix+step.to, publisher, inTransaction(postgres.New(db), handle))
		}
	}
	p.report(step{}, ready)
	go router.Run(context.WithoutCancel(ctx)) //nolint:errcheck // The trial then times out.
	<-ctx.Done()
	return nil
}

// withMarker skips a message whose id is known. A crash between the commit and the publish still loses the result.
func withMarker(consumer string, next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		result, err := idempotency.Tx(msg.Context()).ExecContext(msg.Context(),
			`INSERT INTO bench_markers VALUES ($1, $2) ON CONFLICT DO NOTHING`, msg.UUID, consumer)
		if err != nil {
			return nil, err
		}
		if inserted, err := result.RowsAffected(); inserted == 0 {
			return nil, err
		}
		return next(msg)
	}
}

// stockStep does what one of the sample's consumers does. Its work turns the event into the one to publish.
type stockStep struct {
	from, to string
	work     func(ctx context.Context, tx *sql.Tx, b *body) error
}

var stockSteps = map[string]stockStep{
	placer: {"checkouts", "orders", func(ctx context.Context, tx *sql.Tx, b *body) error {
		b.Type = "OrderPlaced"
		b.OrderID = "ord_" + rand.Text()
		_, err := tx.ExecContext(ctx, `INSERT INTO orders (id, wallet_id, amount) VALUES ($1, $2, $3)`,
			b.OrderID, b.WalletID, b.Amount)
		return err
	}},
	charger: {"orders", "payments", func(ctx context.Context, tx *sql.Tx, b *body) error {
		b.Type = "PaymentCharged"
		return debit(ctx, tx, payments.OrderPlaced{OrderID: b.OrderID, WalletID: b.WalletID, Amount: b.Amount})
	}},
	settler: {"payments", "", func(ctx context.Context, tx *sql.Tx, b *body) error {
		_, err := tx.ExecContext(ctx, `UPDATE orders SET status = 'paid' WHERE id = $1 AND status = 'pending'`, b.OrderID)
		return err
	}},
}

func (s stockStep) handle(msg *message.Message) ([]*message.Message, error) {
	var b body
	if err := json.Unmarshal(msg.Payload, &b); err != nil {
		return nil, err
	}
	if err := s.work(msg.Context(), idempotency.Tx(msg.Context()), &b); err != nil || s.to == "" {
		return nil, err
	}
	b.EventID = watermill.NewUUID()
	b.OccurredAt = time.Now()
	payload, err := json.Marshal(b)
	next := message.NewMessage(b.EventID, payload)
	next.Metadata["wallet"] = b.WalletID
	return []*message.Message{next}, err
}

func stockPubSub(brokerURL, group string, tuned bool) (message.Publisher, message.Subscriber, error) {
	u, err := url.Parse(brokerURL)
	if err != nil {
		return nil, nil, err
	}
	if u.Scheme == "kafka" {
		return stockKafka(u.Host, group)
	}
	u.RawQuery = ""
	cfg := wamqp.NewDurablePubSubConfig(u.String(), wamqp.GenerateQueueNameConstant(group))
	cfg.TopologyBuilder = declared{}
	cfg.Publish.ConfirmDelivery = true
	cfg.Publish.ChannelPoolSize = tunedWidth
	if tuned {
		cfg.Consume.Qos.PrefetchCount = 64
	}
	publisher, err := wamqp.NewPublisher(cfg, watermill.NopLogger{})
	if err != nil {
		return nil, nil, err
	}
	subscriber, err := wamqp.NewSubscriber(cfg, watermill.NopLogger{})
	return publisher, subscriber, err
}

func stockKafka(host, group string) (message.Publisher, message.Subscriber, error) {
	publishing := wkafka.DefaultSaramaSyncPublisherConfig()
	publishing.Producer.RequiredAcks = sarama.WaitForAll
	byWallet := wkafka.NewWithPartitioningMarshaler(func(_ string, msg *message.Message) (string, error) {
		return msg.Metadata["wallet"], nil
	})
	publisher, err := wkafka.NewPublisher(wkafka.PublisherConfig{
		Brokers: []string{host}, Marshaler: byWallet, OverwriteSaramaConfig: publishing,
	}, watermill.NopLogger{})
	if err != nil {
		return nil, nil, err
	}
	subscribing := wkafka.DefaultSaramaSubscriberConfig()
	subscribing.Consumer.Offsets.Initial = sarama.OffsetOldest
	subscriber, err := wkafka.NewSubscriber(wkafka.SubscriberConfig{
		Brokers: []string{host}, ConsumerGroup: group, OverwriteSaramaConfig: subscribing,
	}, watermill.NopLogger{})
	return publisher, subscriber, err
}

// declared uses the quorum queues that the stage made.
type declared struct{}

func (declared) ExchangeDeclare(*amqp.Channel, string, wamqp.Config) error { return nil }
func (declared) BuildTopology(*amqp.Channel, wamqp.BuildTopologyParams, wamqp.Config, watermill.LoggerAdapter) error {
	return nil
}
