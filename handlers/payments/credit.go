package payments

import (
	"context"
	"net/http"

	"example.com/millrace/handlers"
)

const outOfRange = "22003" // PostgreSQL's numeric_value_out_of_range

func credit(ctx context.Context, tx *handlers.Tx, e WalletCredited) error {
	_, err := tx.ExecContext(ctx, `
		INSERT INTO wallets (id, balance) VALUES ($1, $2)
		ON CONFLICT (id) DO UPDATE SET balance = wallets.balance + $2`, e.WalletID, e.Amount)
	if handlers.SQLState(err) == outOfRange {
		return handlers.Permanent(handlers.Problem(http.StatusUnprocessableEntity, "the wallet cannot hold that much"))
	}
	return err
}
