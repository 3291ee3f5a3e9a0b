package payments

import (
	"context"
	"database/sql"
	"errors"
	"net/http"

	"example.com/millrace/handlers"
)

type wallet struct {
	ID      string `json:"id"`
	Balance int64  `json:"balance"`
}

type creditRequest struct {
	Amount int64 `json:"amount"`
}

func (in creditRequest) Validate() error { return checkAmount(in.Amount) }

func postCredit(ctx context.Context, tx *handlers.Tx, r *http.Request, in creditRequest) (wallet, error) {
	e := WalletCredited{r.PathValue("id"), in.Amount}
	if err := e.Validate(); err != nil {
		return wallet{}, handlers.Problem(http.StatusBadRequest, err.Error())
	}
	if err := credit(ctx, tx, e); err != nil {
		return wallet{}, err
	}
	return getWallet(ctx, tx, r)
}

func getWallet(ctx context.Context, db handlers.SQL, r *http.Request) (wallet, error) {
	w := wallet{ID: r.PathValue("id")}
	if err := handlers.CheckID("id", w.ID); err != nil {
		return w, handlers.Problem(http.StatusBadRequest, err.Error())
	}
	err := db.QueryRowContext(ctx, `SELECT balance FROM wallets WHERE id = $1`, w.ID).Scan(&w.Balance)
	if errors.Is(err, sql.ErrNoRows) {
		return w, handlers.Problem(http.StatusNotFound, "There is no such wallet.")
	}
	return w, err
}
