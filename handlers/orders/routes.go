package orders

import (
	"context"
	"database/sql"
	"errors"
	"net/http"

	"example.com/millrace/handlers"
)

type order struct {
	ID       string `json:"id"`
	WalletID string `json:"walletId"`
	Amount   int64  `json:"amount"`
	Status   string `json:"status"`
}

func postOrder(ctx context.Context, tx *handlers.Tx, _ *http.Request, in CheckoutCompleted) (order, error) {
	id, err := createOrder(ctx, tx, in)
	return order{id, in.WalletID, in.Amount, "pending"}, err
}

func getOrder(ctx context.Context, db handlers.SQL, r *http.Request) (order, error) {
	o := order{ID: r.PathValue("id")}
	if err := handlers.CheckID("id", o.ID); err != nil {
		return o, handlers.Problem(http.StatusBadRequest, err.Error())
	}
	err := db.QueryRowContext(ctx, `SELECT wallet_id, amount, status FROM orders WHERE id = $1`, o.ID).
		Scan(&o.WalletID, &o.Amount, &o.Status)
	if errors.Is(err, sql.ErrNoRows) {
		return o, handlers.Problem(http.StatusNotFound, "There is no such order.")
	}
	return o, err
}
