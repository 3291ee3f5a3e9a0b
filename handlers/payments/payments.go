// Package payments is half of the sample: it keeps wallets and charges orders
// to them. It has a consumer of each kind: plain, batch and external.
package payments

import (
	"embed"

	"example.com/millrace/handlers"
)

//go:embed migrations
var migrations embed.FS

// Module lists what this package serves. Without a receiptURL it sends no receipts.
func Module(receiptURL string) handlers.Module {
	shared := handlers.Options{SharedTx: true}
	byOrder := handlers.KeyedBy(func(e OrderPlaced) string { return e.OrderID })
	m := handlers.Module{
		Name:       "payments",
		Migrations: migrations,
		Consumers: []handlers.Consumer{
			handlers.Batch("payments.charge", "orders", charge, byOrder).With(shared),
			handlers.Plain("payments.credit", "wallets", credit).With(shared),
		},
		Routes: []handlers.Route{
			handlers.Post("/wallets/{id}/credits", postCredit),
			handlers.Get("/wallets/{id}", getWallet),
		},
	}
	if receiptURL != "" {
		m.Consumers = append(m.Consumers, handlers.External("payments.receipt", "payments", receipts(receiptURL).send))
	}
	return m
}
