package shipping

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/provider"
)

// PaymentCharged is what this package reads of a paid order.
type PaymentCharged struct {
	OrderID  string `json:"orderId"`
	WalletID string `json:"walletId"`
}

// Validate implements handlers.Event.
func (e PaymentCharged) Validate() error { return handlers.CheckID("orderId", e.OrderID) }

// ShipmentBooked says that the carrier has taken the order.
type ShipmentBooked struct {
	OrderID  string `json:"orderId"`
	Tracking string `json:"tracking"`
}

// Validate implements handlers.Event.
func (e ShipmentBooked) Validate() error { return handlers.CheckID("tracking", e.Tracking) }

// DeliveryDue is the timer's event.
type DeliveryDue struct {
	OrderID string `json:"orderId"`
}

// Validate implements handlers.Event.
func (e DeliveryDue) Validate() error { return handlers.CheckID("orderId", e.OrderID) }

func timerOf(orderID string) string { return "delivery:" + orderID }

// book runs outside any transaction, and may run again under the same key.
func (s settings) book(ctx context.Context, idempotencyKey string, e PaymentCharged) (booked ShipmentBooked, err error) {
	answer, err := provider.Post(ctx, provider.Provider{Name: "the carrier", URL: s.CarrierURL}, idempotencyKey, e)
	if err != nil {
		return booked, err
	}
	if json.Unmarshal(answer, &booked) != nil || booked.Validate() != nil {
		return booked, errors.New(`the carrier's answer has no "tracking"`)
	}
	booked.OrderID = e.OrderID
	return booked, nil
}

func (s settings) record(ctx context.Context, tx *handlers.Tx, e PaymentCharged, booked ShipmentBooked) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO shipments (order_id, tracking) VALUES ($1, $2)`, e.OrderID, booked.Tracking)
	if err != nil {
		return err
	}
	if err := tx.Emit("shipments", e.OrderID, booked); err != nil {
		return err
	}
	deadline := time.Now().Add(s.DeliveryDeadline)
	return tx.Schedule(timerOf(e.OrderID), deadline, "shipments", e.OrderID, DeliveryDue{e.OrderID})
}

// markOverdue checks the status, because the timer may have fired just before it was cancelled.
func markOverdue(ctx context.Context, tx *handlers.Tx, e DeliveryDue) error {
	_, err := tx.ExecContext(ctx,
		`UPDATE shipments SET status = 'overdue' WHERE order_id = $1 AND status = 'booked'`, e.OrderID)
	return err
}
