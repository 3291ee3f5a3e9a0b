// Package payments is half of the sample: it keeps wallets, charges orders to them,
// and refunds those that cannot be shipped. It has a consumer of each kind: plain, batch and external.
package payments

import (
	"embed"
	"errors"
	"net/url"

	"example.com/millrace/handlers"
)

//go:embed migrations
var migrations embed.FS

type settings struct {
	ReceiptURL string `name:"receipt-url" env:"RECEIPT_URL" placeholder:"URL" help:"Where receipts are posted; unset, none are."`
}

// Configured is [Module] with the URL that the setting RECEIPT_URL gives.
func Configured() handlers.Module {
	return handlers.WithSettings("payments", func(s settings) (handlers.Module, error) {
		u, err := url.Parse(s.ReceiptURL)
		if s.ReceiptURL != "" && (err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https") {
			return handlers.Module{}, errors.New("RECEIPT_URL must be a URL like https://receipts.example.com/v1/receipts")
		}
		return Module(s.ReceiptURL), nil
	})
}

// Module lists what this package serves. Without a receiptURL it sends no receipts.
func Module(receiptURL string) handlers.Module {
	shared := handlers.Options{SharedTx: true}
	byOrder := handlers.KeyedBy(func(e OrderPlaced) string { return e.OrderID })
	m := handlers.Module{
		Name:        "payments",
		Migrations:  migrations,
		Distributed: []handlers.Table{{Name: "wallets", By: "id"}, {Name: "payments", By: "wallet_id"}}, // This matters only on Citus.
		Consumers: []handlers.Consumer{
			handlers.Batch("payments.charge", "orders", charge, byOrder).With(shared),
			handlers.Plain("payments.credit", "wallets", credit).With(shared),
			handlers.Plain("payments.refund", "shipments", refund, handlers.KeyedBy(func(e ShipmentFailed) string { return e.OrderID })).
				With(handlers.Options{Ignore: []string{"ShipmentBooked", "DeliveryDue"}}),
		},
		Emits: []handlers.Emission{
			handlers.EmitsBy("payments", func(e PaymentCharged) string { return e.WalletID }),
			handlers.EmitsBy("payments", func(e PaymentDeclined) string { return e.WalletID }),
			handlers.EmitsBy("payments", func(e PaymentRefunded) string { return e.WalletID }),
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
