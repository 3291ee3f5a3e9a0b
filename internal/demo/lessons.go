package demo

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync"
)

type lesson struct {
	Claim    string `json:"claim"`
	Measured string `json:"measured"`
	Held     bool   `json:"held"`
}

var lessons = []func(context.Context, *servers) (lesson, error){
	rebalanceLesson, statusLesson, businessKeyLesson, receiptLesson,
}

// rebalanceLesson holds a charge between commit and ack, as a slow worker
// would, while a second worker joins.
func rebalanceLesson(ctx context.Context, on *servers) (l lesson, err error) {
	if !on.isKafka() {
		if on, err = startServers(ctx, on.settings, Command{Broker: "kafka"}); err != nil {
			return l, err
		}
		defer on.stop()
	}
	var runs [2]run
	for i, m := range []mode{atLeastOnce, idempotent} {
		err := perform(ctx, on, job{Mode: m}, 1, func(ctx context.Context, s *stage) (err error) {
			c := checkout(0, 25_00)
			caught, release := s.trap(ctx, charger, committed, 1)
			defer release()
			if err := errors.Join(s.expect(ctx, c), s.send(ctx, "checkouts", c)); err != nil {
				return err
			}
			if err := s.main.await(ctx, caught); err != nil {
				return err
			}
			j := s.job
			j.Settings.Consumers = []string{charger}
			if _, err := s.launch(ctx, "B", j); err != nil {
				return err
			}
			// The backlog empties only when the order is acked, which the held copy cannot be.
			if err := s.settle(ctx, 1, ""); err != nil {
				return err
			}
			release()
			runs[i], err = s.conclude(ctx, none)
			return err
		})
		if err != nil {
			return l, err
		}
	}
	return lesson{
		"A Kafka rebalance delivers again, with no crash at all.",
		fmt.Sprintf("A second worker joined before an ack. Workers killed: %d. "+
			"Charges for one checkout: at-least-once %d, idempotent %d.",
			runs[0].Kills+runs[1].Kills, runs[0].Charges, runs[1].Charges),
		runs[0].Charges == 2 && runs[1].Verdict == correct,
	}, nil
}

func statusLesson(ctx context.Context, on *servers) (l lesson, err error) {
	err = perform(ctx, on, job{Mode: atLeastOnce}, 1, func(ctx context.Context, s *stage) error {
		paid := body{EventID: "paid", Type: "PaymentCharged", OrderID: "ord_1", WalletID: walletID(0), Amount: 25_00}
		credited := body{EventID: "credited", Type: "WalletCredited", WalletID: walletID(0), Amount: 10_00}
		_, err := s.db.ExecContext(ctx, `INSERT INTO orders (id, wallet_id, amount) VALUES ($1, $2, $3)`,
			paid.OrderID, paid.WalletID, paid.Amount)
		err = errors.Join(err, s.send(ctx, "payments", paid, paid), s.send(ctx, "wallets", credited, credited))
		if err := errors.Join(err, s.finish(ctx)); err != nil {
			return err
		}
		var status string
		var gained int64
		err = s.db.QueryRowContext(ctx, `SELECT status, balance - $1 FROM orders, wallets`, pocketMoney).
			Scan(&status, &gained)
		l = lesson{
			"Setting a status survives duplicates unguarded. Adding to a balance does not.",
			fmt.Sprintf("Each event was sent twice. The order is %s, and a credit of %s added %s.",
				status, money(credited.Amount), money(gained)),
			status == "paid" && gained == 2*credited.Amount,
		}
		return err
	})
	return l, err
}

func businessKeyLesson(ctx context.Context, on *servers) (l lesson, err error) {
	err = perform(ctx, on, job{Mode: idempotent}, 2, func(ctx context.Context, s *stage) error {
		c := checkout(0, 25_00)
		o := body{EventID: "placed", Type: "OrderPlaced", OrderID: "ord_1", WalletID: walletID(1), Amount: 25_00}
		retry := func(b body) body { b.EventID += "_retry"; return b }
		err := errors.Join(s.send(ctx, "checkouts", c, retry(c)), s.send(ctx, "orders", o, retry(o)), s.finish(ctx))
		if err != nil {
			return err
		}
		byEvent, eventErr := s.audit(ctx, c.WalletID)
		byOrder, orderErr := s.audit(ctx, o.WalletID)
		l = lesson{
			"A producer that mints a new id for each retry beats an event-id key, but not a business key.",
			fmt.Sprintf("Orders from orders.place, keyed by event id: %d. "+
				"Charges from payments.charge, keyed by order id: %d.",
				byEvent.Orders, byOrder.Charges),
			byEvent.Orders == 2 && byOrder.Charges == 1,
		}
		return errors.Join(eventErr, orderErr)
	})
	return l, err
}

func receiptLesson(ctx context.Context, on *servers) (l lesson, err error) {
	var mu sync.Mutex
	calls, receipts := 0, map[string]bool{}
	provider := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		calls++
		receipts[r.Header.Get("Idempotency-Key")] = true
	}))
	defer provider.Close()
	err = perform(ctx, on, job{Mode: idempotent, ReceiptURL: provider.URL}, 1, func(ctx context.Context, s *stage) error {
		if err := s.crashAt(ctx, "payments.receipt", handled, "checkouts", checkout(0, 25_00)); err != nil {
			return err
		}
		return s.finish(ctx)
	})
	mu.Lock()
	defer mu.Unlock()
	return lesson{
		"No transaction undoes an HTTP call. After a crash it is made again, and the provider must honour its key.",
		fmt.Sprintf("The worker was killed after the receipt call. Calls: %d. Keys, and so receipts: %d.",
			calls, len(receipts)),
		calls == 2 && len(receipts) == 1,
	}, err
}
