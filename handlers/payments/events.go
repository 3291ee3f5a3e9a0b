package payments

import (
	"cmp"
	"errors"

	"example.com/millrace/handlers"
)

// OrderPlaced asks for a payment. Amounts are in minor units.
type OrderPlaced struct {
	OrderID  string `json:"orderId"`
	WalletID string `json:"walletId"`
	Amount   int64  `json:"amount"`
}

// Validate implements handlers.Event.
func (e OrderPlaced) Validate() error {
	return cmp.Or(handlers.CheckID("orderId", e.OrderID), handlers.CheckID("walletId", e.WalletID), checkAmount(e.Amount))
}

// PaymentCharged says that the wallet was debited.
type PaymentCharged struct{ OrderPlaced }

// PaymentDeclined says that it was not, and why.
type PaymentDeclined struct {
	OrderPlaced
	Reason string `json:"reason"`
}

// ShipmentFailed is what this package reads of an order that will never be shipped.
type ShipmentFailed struct {
	OrderID string `json:"orderId"`
}

// Validate implements handlers.Event.
func (e ShipmentFailed) Validate() error { return handlers.CheckID("orderId", e.OrderID) }

// PaymentRefunded says that the wallet has its money back.
type PaymentRefunded struct{ OrderPlaced }

// WalletCredited adds money to a wallet.
type WalletCredited struct {
	WalletID string `json:"walletId"`
	Amount   int64  `json:"amount"`
}

// Validate implements handlers.Event.
func (e WalletCredited) Validate() error {
	return cmp.Or(handlers.CheckID("walletId", e.WalletID), checkAmount(e.Amount))
}

func checkAmount(amount int64) error {
	if amount <= 0 {
		return errors.New(`"amount" must be a positive whole number of minor units`)
	}
	return nil
}
