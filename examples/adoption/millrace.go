package main

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5/pgxpool"

	"example.com/millrace/app/adopt"
	"example.com/millrace/app/pgxdb"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	_ "example.com/millrace/pubsub/kafka"
	_ "example.com/millrace/pubsub/rabbitmq"
)

// This file is what the service gains.

// Validate parks an event that could never be applied.
func (e OrderPlaced) Validate() error { return handlers.CheckID("order_id", e.OrderID) }

var byOrder = handlers.KeyedBy(func(e OrderPlaced) string { return e.OrderID })

var charging = handlers.Plain("charge", "orders", func(ctx context.Context, tx *handlers.Tx, e OrderPlaced) error {
	return charge(ctx, pgxdb.Tx(tx), e)
}, byOrder).With(handlers.Options{
	ConsumerGroup: "billing-charge",                          // on Kafka
	Binding:       &handlers.Binding{Queue: "orders_charge"}, // on RabbitMQ
})

var rewarding = handlers.Plain("reward", "orders", func(ctx context.Context, tx *handlers.Tx, e OrderPlaced) error {
	return reward(ctx, pgxdb.Tx(tx), e)
}, byOrder).With(handlers.Options{ConsumerGroup: "billing-reward", Binding: &handlers.Binding{Queue: "orders_reward"}})

// newService returns a service with the handlers that have moved.
func newService(pool *pgxpool.Pool, brokerURL string, moved []string) (*service.Service, error) {
	consumers := slices.DeleteFunc([]handlers.Consumer{charging, rewarding}, func(c handlers.Consumer) bool {
		return !slices.Contains(moved, c.Name)
	})
	adoption, err := adopt.Module(
		adopt.Keys[OrderPlaced](charging, `SELECT order_id FROM charges`),
		adopt.Keys[OrderPlaced](rewarding, `SELECT order_id FROM rewards`),
	)
	if err != nil {
		return nil, err
	}
	return service.New(service.Config{
		Name:      "billing",
		Modules:   []handlers.Module{{Name: "billing", Consumers: consumers}, adoption},
		DB:        pgxdb.FromPool(pool),
		BrokerURL: brokerURL,
	})
}
