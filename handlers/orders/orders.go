// Package orders is half of the sample: it places orders, and settles them when
// their payment is decided. It knows payments only by its events, so either
// half could be another service.
package orders

import (
	"cmp"
	"embed"
	"errors"

	"example.com/millrace/handlers"
)

//go:embed migrations
var migrations embed.FS

// Module lists what this package serves.
func Module() handlers.Module {
	shared := handlers.Options{SharedTx: true} // These handlers are quick, and do not mind sharing now().
	return handlers.Module{
		Name:        "orders",
		Migrations:  migrations,
		Distributed: []handlers.Table{{Name: "orders", By: "id"}}, // This matters only on Citus.
		Consumers: []handlers.Consumer{
			handlers.Plain("orders.place", "checkouts", place).With(shared),
			handlers.Group("orders.settle", "payments", handlers.On(markPaid), handlers.On(markDeclined), handlers.On(markRefunded)).With(shared),
		},
		Emits: []handlers.Emission{
			handlers.EmitsBy("orders", func(e OrderPlaced) string { return e.WalletID }),
		},
		Routes: []handlers.Route{
			handlers.Post("/orders", postOrder),
			handlers.Get("/orders/{id}", getOrder),
		},
	}
}

// CheckoutCompleted asks for an order. Amounts are in minor units.
type CheckoutCompleted struct {
	WalletID string `json:"walletId"`
	Amount   int64  `json:"amount"`
}

// Validate implements handlers.Event.
func (e CheckoutCompleted) Validate() error {
	if e.Amount <= 0 {
		return errors.New(`"amount" must be a positive whole number of minor units`)
	}
	return handlers.CheckID("walletId", e.WalletID)
}

// OrderPlaced asks for a payment.
type OrderPlaced struct {
	OrderID string `json:"orderId"`
	CheckoutCompleted
}

// Validate implements handlers.Event.
func (e OrderPlaced) Validate() error {
	return cmp.Or(handlers.CheckID("orderId", e.OrderID), e.CheckoutCompleted.Validate())
}
