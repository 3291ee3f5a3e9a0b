package idempotency_test

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

// The middleware alone, on a plain router with a stock subscriber.
func Example() {
	ctx := context.Background()
	server := must(embedded.Postgres(ctx))
	defer server.Stop()
	check(testenv.Migrate(ctx, server.URL, false, postgres.Schema{Name: "idempotency", Files: idempotency.Migrations}))
	db := must(sql.Open("postgres", server.URL))
	defer db.Close()
	must(db.ExecContext(ctx, `CREATE TABLE visits (page text); CREATE TABLE my_outbox (payload text)`))

	broker := gochannel.NewGoChannel(gochannel.Config{BlockPublishUntilSubscriberAck: true}, watermill.NopLogger{})
	router := must(message.NewRouter(message.RouterConfig{}, watermill.NopLogger{}))
	router.AddMiddleware(idempotency.Middleware(idempotency.Config{
		DB: db,
		// What a handler returns goes here, in the transaction, and never to the router's publisher.
		Emit: func(ctx context.Context, tx *sql.Tx, emitted ...*message.Message) (err error) {
			for i := 0; i < len(emitted) && err == nil; i++ {
				_, err = tx.ExecContext(ctx, `INSERT INTO my_outbox VALUES ($1)`, string(emitted[i].Payload))
			}
			return err
		},
	}))
	router.AddHandler("count-visits", "visits", broker, "counted", broker, func(msg *message.Message) ([]*message.Message, error) {
		_, err := idempotency.Tx(msg.Context()).ExecContext(msg.Context(), `INSERT INTO visits VALUES ($1)`, string(msg.Payload))
		return []*message.Message{message.NewMessage(watermill.NewUUID(), msg.Payload)}, err
	})
	go func() { check(router.Run(ctx)) }()
	defer router.Close()
	<-router.Running()

	for range 3 {
		check(broker.Publish("visits", message.NewMessage("the-same-id", []byte("/home"))))
	}
	var visits, emitted int
	check(db.QueryRowContext(ctx, `SELECT count(*), (SELECT count(*) FROM my_outbox) FROM visits`).Scan(&visits, &emitted))
	fmt.Println("delivered 3, applied", visits, "and emitted", emitted)
	// Output: delivered 3, applied 1 and emitted 1
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
