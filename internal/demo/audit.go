package demo

import (
	"context"
	"fmt"
)

const pocketMoney = 1000_00

// What should have happened. No two checkouts share a wallet and an amount,
// which is how the audit finds their orders and charges.
const auditTables = `
	CREATE TABLE demo_wallets (id text PRIMARY KEY, opening bigint NOT NULL);
	CREATE TABLE demo_checkouts (wallet_id text, amount bigint, PRIMARY KEY (wallet_id, amount))`

func walletID(n int) string { return fmt.Sprint("wal_", n) }

func (s *stage) openWallets(ctx context.Context, n int, opening int64) error {
	_, err := s.db.ExecContext(ctx, `
		WITH opened AS (INSERT INTO demo_wallets
			SELECT 'wal_' || n, $2 FROM generate_series(0, $1 - 1) n RETURNING id, opening)
		INSERT INTO wallets (id, balance) TABLE opened`, n, opening)
	return err
}

func checkout(wallet int, amount int64) body {
	return body{
		EventID:  fmt.Sprintf("chk_%d_%d", wallet, amount),
		Type:     "CheckoutCompleted",
		WalletID: walletID(wallet),
		Amount:   amount,
	}
}

// expect records checkouts that must each end as one settled order.
func (s *stage) expect(ctx context.Context, checkouts ...body) error {
	wallets, amounts := columnsOf(checkouts)
	_, err := s.db.ExecContext(ctx,
		`INSERT INTO demo_checkouts SELECT * FROM unnest($1::text[], $2::bigint[])`, wallets, amounts)
	return err
}

func columnsOf(checkouts []body) (wallets []string, amounts []int64) {
	for _, c := range checkouts {
		wallets = append(wallets, c.WalletID)
		amounts = append(amounts, c.Amount)
	}
	return wallets, amounts
}

// books are read from the database. Money is in cents.
type books struct {
	Checkouts int64 `json:"checkouts"`
	Orders    int64 `json:"orders"`
	Charges   int64 `json:"charges"`
	Doubled   int64 `json:"doubled"` // surplus orders and charges
	Lost      int64 `json:"lost"`    // checkouts without a settled order
	Expected  int64 `json:"expected"`
	Taken     int64 `json:"taken"`
	Surplus   int64 `json:"wronglyTaken"`
	Balance   int64 `json:"balance"`
	Parked    int64 `json:"parked"`
	Unsent    int64 `json:"unsent"`
}

// audit covers one wallet, or all if wallet is empty.
func (s *stage) audit(ctx context.Context, wallet string) (b books, err error) {
	err = s.db.QueryRowContext(ctx, `
		WITH expected AS (SELECT wallet_id, amount, 1 AS due FROM demo_checkouts),
		placed AS MATERIALIZED (
			SELECT wallet_id, amount, count(*) AS orders, bool_or(status <> 'pending') AS settled
			FROM orders GROUP BY 1, 2),
		charged AS MATERIALIZED (
			SELECT wallet_id, amount, count(*) AS charges FROM payments WHERE status = 'charged' GROUP BY 1, 2),
		checkouts AS (
			SELECT amount, settled,
			       coalesce(due, 0) AS due, coalesce(orders, 0) AS orders, coalesce(charges, 0) AS charges
			FROM expected FULL JOIN placed USING (wallet_id, amount) FULL JOIN charged USING (wallet_id, amount)
			WHERE $1 IN ('', wallet_id)),
		money AS (
			SELECT sum(opening - balance) AS taken, sum(balance) AS balance
			FROM demo_wallets JOIN wallets USING (id) WHERE $1 IN ('', id))
		SELECT coalesce(sum(due), 0), coalesce(sum(orders), 0), coalesce(sum(charges), 0),
		       coalesce(sum(greatest(orders - due, 0) + greatest(charges - due, 0)), 0),
		       count(*) FILTER (WHERE due = 1 AND settled IS NOT TRUE),
		       coalesce(sum(due * amount), 0), (SELECT taken FROM money),
		       coalesce(sum(greatest(charges - due, 0) * amount), 0), (SELECT balance FROM money),
		       (SELECT count(*) FROM millrace_dead_letters), (SELECT count(*) FROM millrace_outbox)
		FROM checkouts`, wallet).Scan(
		&b.Checkouts, &b.Orders, &b.Charges,
		&b.Doubled,
		&b.Lost,
		&b.Expected, &b.Taken,
		&b.Surplus, &b.Balance,
		&b.Parked, &b.Unsent)
	return b, err
}

const correct = "correct"

func (b books) verdict() string {
	switch {
	case b.Doubled > 0 && b.Lost > 0:
		return "doubled and lost"
	case b.Doubled > 0:
		return "doubled"
	case b.Lost > 0:
		return "lost"
	case b.Taken != b.Expected || b.Parked > 0 || b.Unsent > 0:
		return "wrong"
	}
	return correct
}

// run is one mode under one fault.
type run struct {
	Mode    mode   `json:"mode"`
	Fault   fault  `json:"fault"`
	Verdict string `json:"verdict"`
	Why     string `json:"why,omitempty"`
	books
	Kills int `json:"kills"`
}

func (s *stage) conclude(ctx context.Context, f fault) (run, error) {
	if err := s.finish(ctx); err != nil {
		return run{}, err
	}
	b, err := s.audit(ctx, "")
	return run{Mode: s.job.Mode, Fault: f, Verdict: b.verdict(), books: b, Kills: s.kills}, err
}
