package orders

import (
	"context"

	"example.com/millrace/handlers"
)

// decision is what this package reads of a payment's events.
type decision struct {
	OrderID string `json:"orderId"`
}

func (e decision) Validate() error { return handlers.CheckID("orderId", e.OrderID) }

// PaymentCharged has a handler of its own, so no other type can pass for it.
type PaymentCharged struct{ decision }

// PaymentDeclined says that the wallet could not pay.
type PaymentDeclined struct{ decision }

// PaymentRefunded says that the order could not be shipped, and that its wallet has the money back.
type PaymentRefunded struct{ decision }

func markRefunded(ctx context.Context, tx *handlers.Tx, e PaymentRefunded) error {
	_, err := tx.ExecContext(ctx, `UPDATE orders SET status = 'refunded' WHERE id = $1`, e.OrderID)
	return err
}

func markPaid(ctx context.Context, tx *handlers.Tx, e PaymentCharged) error {
	return settle(ctx, tx, e.OrderID, "paid")
}

func markDeclined(ctx context.Context, tx *handlers.Tx, e PaymentDeclined) error {
	return settle(ctx, tx, e.OrderID, "declined")
}

// settle would be right without a marker too: setting a status twice changes
// nothing. An unknown order is no error, since another service may have placed it.
func settle(ctx context.Context, tx *handlers.Tx, orderID, status string) error {
	_, err := tx.ExecContext(ctx, `UPDATE orders SET status = $2 WHERE id = $1 AND status = 'pending'`, orderID, status)
	return err
}
