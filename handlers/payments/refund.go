package payments

import (
	"context"
	"database/sql"
	"errors"

	"example.com/millrace/handlers"
)

// refund gives back what its own books say was charged. It takes no amount from the event.
func refund(ctx context.Context, tx *handlers.Tx, e ShipmentFailed) error {
	o := OrderPlaced{OrderID: e.OrderID}
	err := tx.QueryRowContext(ctx, `SELECT wallet_id, amount FROM payments WHERE order_id = $1 AND status = 'charged'`, e.OrderID).
		Scan(&o.WalletID, &o.Amount)
	if errors.Is(err, sql.ErrNoRows) {
		return handlers.Permanent(errors.New("the order was never charged"))
	}
	if err != nil {
		return err
	}
	_, err = tx.ExecContext(ctx, `INSERT INTO refunds (order_id, wallet_id, amount) VALUES ($1, $2, $3)`, o.OrderID, o.WalletID, o.Amount)
	if err != nil {
		return err
	}
	if err := credit(ctx, tx, WalletCredited{o.WalletID, o.Amount}); err != nil {
		return err
	}
	return tx.Emit("payments", o.WalletID, PaymentRefunded{o})
}
