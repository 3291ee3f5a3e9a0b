package payments

import (
	"context"
	"database/sql"
	"errors"

	"example.com/millrace/handlers"
)

// charge takes two statements for any number of orders, as long as their wallets can pay.
// A wallet that cannot pay for all of its orders is then charged one order at a time.
func charge(ctx context.Context, tx *handlers.BatchTx, orders []OrderPlaced) error {
	var orderIDs, walletIDs, statuses []string
	var amounts []int64
	for _, o := range orders {
		orderIDs = append(orderIDs, o.OrderID)
		walletIDs = append(walletIDs, o.WalletID)
		amounts = append(amounts, o.Amount)
	}
	paid, err := debitAll(ctx, tx, walletIDs, amounts)
	if err != nil {
		return err
	}

	for i, o := range orders {
		var refusal string
		if !paid[o.WalletID] {
			if refusal, err = debitOne(ctx, tx, o); err != nil {
				return err
			}
		}
		var result handlers.Event = PaymentCharged{o}
		status := "charged"
		if refusal != "" {
			result, status = PaymentDeclined{o, refusal}, "declined"
		}
		statuses = append(statuses, status)
		if err := tx.Emit(i, "payments", o.WalletID, result); err != nil {
			return err
		}
	}
	_, err = tx.ExecContext(ctx, `
		INSERT INTO payments (order_id, wallet_id, amount, status)
		SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[], $4::text[])`, orderIDs, walletIDs, amounts, statuses)
	return err
}

// debitAll returns the wallets that have paid for all of their orders. It adds
// those up first, because UPDATE ... FROM would take only one amount from a wallet that occurs twice.
func debitAll(ctx context.Context, tx handlers.SQL, walletIDs []string, amounts []int64) (paid map[string]bool, err error) {
	rows, err := tx.QueryContext(ctx, `
		UPDATE wallets SET balance = balance - total
		FROM (SELECT id, sum(amount) AS total FROM unnest($1::text[], $2::bigint[]) AS o (id, amount) GROUP BY id ORDER BY id) due
		WHERE wallets.id = due.id AND balance >= total RETURNING wallets.id`, walletIDs, amounts)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	paid = map[string]bool{}
	for rows.Next() {
		var id string
		if err := rows.Scan(&id); err != nil {
			return nil, err
		}
		paid[id] = true
	}
	return paid, rows.Err()
}

// debitOne returns why the wallet has not paid, or "".
func debitOne(ctx context.Context, tx handlers.SQL, o OrderPlaced) (refusal string, err error) {
	var balance int64
	err = tx.QueryRowContext(ctx, `SELECT balance FROM wallets WHERE id = $1 FOR UPDATE`, o.WalletID).Scan(&balance)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return "unknown wallet", nil
	case err != nil:
		return "", err
	case balance < o.Amount:
		return "insufficient funds", nil
	}
	_, err = tx.ExecContext(ctx, `UPDATE wallets SET balance = balance - $2 WHERE id = $1`, o.WalletID, o.Amount)
	return "", err
}
