package orders

import (
	"context"

	"example.com/millrace/handlers"
)

func place(ctx context.Context, tx *handlers.Tx, e CheckoutCompleted) error {
	_, err := createOrder(ctx, tx, e)
	return err
}

func createOrder(ctx context.Context, tx *handlers.Tx, e CheckoutCompleted) (id string, err error) {
	id = tx.NewID("ord_")
	_, err = tx.ExecContext(ctx, `INSERT INTO orders (id, wallet_id, amount) VALUES ($1, $2, $3)`,
		id, e.WalletID, e.Amount)
	if err != nil {
		return "", err
	}
	return id, tx.Emit("orders", e.WalletID, OrderPlaced{id, e})
}
