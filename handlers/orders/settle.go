package orders

import (
	"context"

	"example.com/millrace/handlers"
)

// decision is what this package reads of PaymentCharged and PaymentDeclined.
type decision struct {
	Type    string `json:"type"`
	OrderID string `json:"orderId"`
}

func (e decision) Validate() error { return handlers.CheckID("orderId", e.OrderID) }

// settle would be right without a marker too: setting a status twice changes
// nothing. An unknown order is no error, since another service may have placed it.
func settle(ctx context.Context, tx *handlers.Tx, e decision) error {
	status := "paid"
	if e.Type == "PaymentDeclined" {
		status = "declined"
	}
	_, err := tx.ExecContext(ctx, `UPDATE orders SET status = $2 WHERE id = $1 AND status = 'pending'`, e.OrderID, status)
	return err
}
