package demo

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	wkafka "github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/handlers/payments"
	"example.com/millrace/idempotency"
	"example.com/millrace/postgres"
)

type contender string

const (
	stock        contender = "stock"
	tunedStock   contender = "tuned stock"
	plainHandler contender = "plain handler"
	batchHandler contender = "batch handler"

	tunedWidth = 16 // partitions or subscriptions
)

// debit is the business work of every contender but the batch handler, which is the sample's own.
func debit(ctx context.Context, tx handlers.SQL, o payments.OrderPlaced) error {
	result, err := tx.ExecContext(ctx, `UPDATE wallets SET balance = balance - $2 WHERE id = $1 AND balance >= $2`, o.WalletID, o.Amount)
	if err != nil {
		return err
	}
	status := "declined" // which the audit would catch
	if n, _ := result.RowsAffected(); n == 1 {
		status = "charged"
	}
	_, err = tx.ExecContext(ctx, `INSERT INTO payments (order_id, wallet_id, amount, status) VALUES ($1, $2, $3, $4)`, o.OrderID, o.WalletID, o.Amount, status)
	return err
}

func runContender(ctx context.Context, j job, p *parent) error {
	if j.Bench == stock || j.Bench == tunedStock {
		return runStock(ctx, j, p)
	}
	modules := j.modules()
	if j.Bench == plainHandler {
		modules[1].Consumers = []handlers.Consumer{handlers.Plain(charger, "orders", func(ctx context.Context, tx *handlers.Tx, o payments.OrderPlaced) error {
			if err := debit(ctx, tx, o); err != nil {
				return err
			}
			return tx.Emit("payments", o.WalletID, payments.PaymentCharged{OrderPlaced: o})
		}, handlers.KeyedBy(func(o payments.OrderPlaced) string { return o.OrderID }))}
	}
	s, err := service.New(j.Settings, modules, slog.Default())
	if err != nil {
		return err
	}
	defer s.Close()
	if j.Checkpoints {
		s.Runtime.Guard = func(_ handlers.Consumer, standard message.HandlerMiddleware) message.HandlerMiddleware {
			return func(handler message.HandlerFunc) message.HandlerFunc {
				next := standard(handler)
				return func(msg *message.Message) ([]*message.Message, error) {
					_, err := next(msg)
					if err == nil {
						p.report(step{Key: handlers.MarkerOf(msg).ID}, committed)
					}
					return nil, err
				}
			}
		}
	}
	return s.Run(ctx, func() { p.report(step{}, ready) })
}

// runStock is Watermill as it comes, with no deduplication: a transaction per
// message, and the router publishes the result. Only durability is turned up,
// to match: every publish waits for the broker.
func runStock(ctx context.Context, j job, p *parent) error {
	tuned := j.Bench == tunedStock
	db, err := sql.Open("postgres", j.Settings.DatabaseURL)
	if tuned {
		db, err = postgres.Open(j.Settings.DatabaseURL, postgres.Options{Size: tunedWidth}) // prepares statements
	}
	if err != nil {
		return err
	}
	defer db.Close()
	db.SetMaxIdleConns(tunedWidth)

	publisher, subscriber, err := stockPubSub(j.Settings, tuned)
	if err != nil {
		return err
	}
	router, err := message.NewRouter(message.RouterConfig{CloseTimeout: time.Second}, watermill.NopLogger{})
	if err != nil {
		return err
	}
	subscriptions := 1
	if tuned && !strings.HasPrefix(j.Settings.BrokerURL, "kafka") {
		subscriptions = tunedWidth
	}
	for i := range subscriptions {
		router.AddHandler(fmt.Sprint(i), j.Settings.TopicPrefix+"orders", subscriber, j.Settings.TopicPrefix+"payments", publisher, stockHandler(db))
	}
	p.report(step{}, ready)
	go router.Run(context.WithoutCancel(ctx)) //nolint:errcheck // the trial then times out
	<-ctx.Done()
	return nil
}

func stockHandler(db *sql.DB) message.HandlerFunc {
	return inTransaction(db, func(msg *message.Message) ([]*message.Message, error) {
		var b body
		if err := json.Unmarshal(msg.Payload, &b); err != nil {
			return nil, err
		}
		if err := debit(msg.Context(), idempotency.Tx(msg.Context()), payments.OrderPlaced{OrderID: b.OrderID, WalletID: b.WalletID, Amount: b.Amount}); err != nil {
			return nil, err
		}
		b.EventID, b.Type, b.OccurredAt = watermill.NewUUID(), "PaymentCharged", time.Now()
		payload, err := json.Marshal(b)
		return []*message.Message{message.NewMessage(b.EventID, payload)}, err
	})
}

func stockPubSub(settings service.Settings, tuned bool) (message.Publisher, message.Subscriber, error) {
	u, err := url.Parse(settings.BrokerURL)
	if err != nil {
		return nil, nil, err
	}
	u.RawQuery = ""
	group, log := settings.ServiceName+"."+charger, watermill.NopLogger{}
	if u.Scheme == "kafka" {
		publishing, subscribing := wkafka.DefaultSaramaSyncPublisherConfig(), wkafka.DefaultSaramaSubscriberConfig()
		publishing.Producer.RequiredAcks, subscribing.Consumer.Offsets.Initial = sarama.WaitForAll, sarama.OffsetOldest
		publisher, err := wkafka.NewPublisher(wkafka.PublisherConfig{Brokers: []string{u.Host}, OverwriteSaramaConfig: publishing}, log)
		if err != nil {
			return nil, nil, err
		}
		subscriber, err := wkafka.NewSubscriber(wkafka.SubscriberConfig{Brokers: []string{u.Host}, ConsumerGroup: group, OverwriteSaramaConfig: subscribing}, log)
		return publisher, subscriber, err
	}

	cfg := wamqp.NewDurablePubSubConfig(u.String(), wamqp.GenerateQueueNameConstant(group))
	cfg.Publish.ConfirmDelivery, cfg.TopologyBuilder = true, declared{}
	if tuned {
		cfg.Publish.ChannelPoolSize, cfg.Consume.Qos.PrefetchCount = tunedWidth, 64
	}
	publisher, err := wamqp.NewPublisher(cfg, log)
	if err != nil {
		return nil, nil, err
	}
	subscriber, err := wamqp.NewSubscriber(cfg, log)
	return publisher, subscriber, err
}

// declared uses the quorum queues that the stage made.
type declared struct{}

func (declared) ExchangeDeclare(*amqp.Channel, string, wamqp.Config) error { return nil }
func (declared) BuildTopology(*amqp.Channel, wamqp.BuildTopologyParams, wamqp.Config, watermill.LoggerAdapter) error {
	return nil
}
