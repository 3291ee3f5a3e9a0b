package payments

import (
	"context"
	"maps"
	"slices"

	"example.com/millrace/handlers"
)

// charge takes two statements for any number of orders: lock and read the
// wallets, decide in Go, write. The running balances make it right when a
// wallet occurs twice, which a bare UPDATE ... FROM would not be.
func charge(ctx context.Context, tx *handlers.BatchTx, orders []OrderPlaced) error {
	var orderIDs, walletIDs, statuses []string
	var amounts []int64
	for _, o := range orders {
		orderIDs = append(orderIDs, o.OrderID)
		walletIDs = append(walletIDs, o.WalletID)
		amounts = append(amounts, o.Amount)
	}
	balances, err := lockWallets(ctx, tx, walletIDs)
	if err != nil {
		return err
	}

	for i, o := range orders {
		var result handlers.Event
		status := "declined"
		switch balance, exists := balances[o.WalletID]; {
		case !exists:
			result = PaymentDeclined{o, "unknown wallet"}
		case balance < o.Amount:
			result = PaymentDeclined{o, "insufficient funds"}
		default:
			result, status = PaymentCharged{o}, "charged"
			balances[o.WalletID] -= o.Amount
		}
		statuses = append(statuses, status)
		if err := tx.Emit(i, "payments", o.WalletID, result); err != nil {
			return err
		}
	}

	locked := slices.Collect(maps.Keys(balances))
	left := make([]int64, len(locked))
	for i, id := range locked {
		left[i] = balances[id]
	}
	_, err = tx.ExecContext(ctx, `
		WITH debited AS (
			UPDATE wallets SET balance = w.balance
				FROM unnest($1::text[], $2::bigint[]) AS w (id, balance) WHERE wallets.id = w.id)
		INSERT INTO payments (order_id, wallet_id, amount, status)
		SELECT * FROM unnest($3::text[], $4::text[], $5::bigint[], $6::text[])`,
		locked, left, orderIDs, walletIDs, amounts, statuses)
	return err
}

// lockWallets locks in id order, so that two batches cannot deadlock.
func lockWallets(ctx context.Context, tx handlers.SQL, ids []string) (map[string]int64, error) {
	rows, err := tx.QueryContext(ctx, `SELECT id, balance FROM wallets WHERE id = ANY($1) ORDER BY id FOR UPDATE`, ids)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	balances := map[string]int64{}
	for rows.Next() {
		var w wallet
		if err := rows.Scan(&w.ID, &w.Balance); err != nil {
			return nil, err
		}
		balances[w.ID] = w.Balance
	}
	return balances, rows.Err()
}
