package idempotency_test

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

type PageVisited struct{ Page string }

// Watermill's cqrs processors add their handlers to a router, so its middleware covers them.
// Each handler gets the transaction from its context, and has markers under its own name.
func ExampleMiddleware_cqrs() {
	ctx := context.Background()
	server := must(embedded.Postgres(ctx))
	defer server.Stop()
	check(testenv.Migrate(ctx, server.URL, false, postgres.Schema{Name: "idempotency", Files: idempotency.Migrations}))
	db := must(sql.Open("postgres", server.URL))
	defer db.Close()
	must(db.ExecContext(ctx, `CREATE TABLE visits (handler text, page text)`))

	broker := gochannel.NewGoChannel(gochannel.Config{BlockPublishUntilSubscriberAck: true}, watermill.NopLogger{})
	router := must(message.NewRouter(message.RouterConfig{}, watermill.NopLogger{}))
	router.AddMiddleware(idempotency.Middleware(idempotency.Config{DB: db}))

	processor := must(cqrs.NewEventProcessorWithConfig(router, cqrs.EventProcessorConfig{
		Marshaler:              cqrs.JSONMarshaler{},
		GenerateSubscribeTopic: func(cqrs.EventProcessorGenerateSubscribeTopicParams) (string, error) { return "visits", nil },
		SubscriberConstructor: func(cqrs.EventProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return broker, nil
		},
	}))
	for _, name := range []string{"count", "audit"} {
		check(processor.AddHandlers(cqrs.NewEventHandler(name, func(ctx context.Context, e *PageVisited) error {
			_, err := idempotency.Tx(ctx).ExecContext(ctx, `INSERT INTO visits VALUES ($1, $2)`, name, e.Page)
			return err
		})))
	}
	go func() { check(router.Run(ctx)) }()
	defer router.Close()
	<-router.Running()

	msg := must(cqrs.JSONMarshaler{}.Marshal(PageVisited{"/home"}))
	for range 3 {
		check(broker.Publish("visits", msg.Copy()))
	}
	var applied string
	check(db.QueryRowContext(ctx, `SELECT string_agg(handler || ' ' || page, ', ' ORDER BY handler) FROM visits`).Scan(&applied))
	fmt.Println("delivered 3, applied:", applied)
	// Output: delivered 3, applied: audit /home, count /home
}
