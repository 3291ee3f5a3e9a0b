package shipping

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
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

// ShipmentFailed says that the order will never be shipped, and why.
type ShipmentFailed struct {
	OrderID string `json:"orderId"`
	Reason  string `json:"reason"`
}

// Validate implements handlers.Event.
func (e ShipmentFailed) Validate() error { return handlers.CheckID("orderId", e.OrderID) }

// DeliveryDue is the timer's event.
type DeliveryDue struct {
	OrderID string `json:"orderId"`
}

// Validate implements handlers.Event.
func (e DeliveryDue) Validate() error { return handlers.CheckID("orderId", e.OrderID) }

func timerOf(orderID string) string { return "delivery:" + orderID }

// carrier is the company that delivers.
type carrier struct {
	api      provider.Provider
	deadline time.Duration // for a delivery
}

// booking is the carrier's answer.
type booking struct {
	Tracking string `json:"tracking"`
}

// book runs outside any transaction, and may run again under the same key.
func (c carrier) book(ctx context.Context, idempotencyKey string, e PaymentCharged) (b booking, err error) {
	answer, err := provider.Post(ctx, c.api, idempotencyKey, e)
	if err != nil {
		return b, err
	}
	if json.Unmarshal(answer, &b) != nil || handlers.CheckID("tracking", b.Tracking) != nil {
		return b, errors.New(`the carrier's answer has no "tracking"`)
	}
	return b, nil
}

func (c carrier) record(ctx context.Context, tx *handlers.Tx, e PaymentCharged, b booking) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO shipments (order_id, tracking) VALUES ($1, $2)`, e.OrderID, b.Tracking)
	if err != nil {
		return err
	}
	if err := tx.Emit("shipments", e.OrderID, ShipmentBooked{e.OrderID, b.Tracking}); err != nil {
		return err
	}
	deadline := tx.Now().Add(c.deadline)
	return tx.Schedule(timerOf(e.OrderID), deadline, "shipments", e.OrderID, DeliveryDue{e.OrderID})
}

// giveUp runs once the carrier has refused the order, or has not taken it in time. It never runs if the carrier may have booked it.
func giveUp(ctx context.Context, tx *handlers.Tx, e PaymentCharged, cause error) error {
	reason := reasonOf(cause)
	if _, err := tx.ExecContext(ctx, `INSERT INTO refused_shipments (order_id, reason) VALUES ($1, $2)`, e.OrderID, reason); err != nil {
		return err
	}
	return tx.Emit("shipments", e.OrderID, ShipmentFailed{e.OrderID, reason})
}

func reasonOf(cause error) string {
	answer, answered := errors.AsType[*provider.Error](cause)
	if !answered {
		return "not booked in time"
	}
	var refusal struct {
		Reason string `json:"reason"`
	}
	if json.Unmarshal(answer.Body, &refusal) != nil || handlers.CheckID("reason", refusal.Reason) != nil {
		return strings.ToLower(cmp.Or(http.StatusText(answer.Status), "refused"))
	}
	return refusal.Reason
}

// markOverdue checks the status, because the timer may have fired just before it was cancelled.
func markOverdue(ctx context.Context, tx *handlers.Tx, e DeliveryDue) error {
	_, err := tx.ExecContext(ctx,
		`UPDATE shipments SET status = 'overdue' WHERE order_id = $1 AND status = 'booked'`, e.OrderID)
	return err
}
