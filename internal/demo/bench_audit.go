package demo

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"example.com/millrace/pubsub/backend"
)

const benchTables = `
	CREATE TABLE bench_markers (id text, consumer text, PRIMARY KEY (id, consumer));
	ALTER TABLE payments ADD place bigserial`

// audit checks that each order was charged once, and each wallet's in their order. It returns
// when the first transaction began, which leaves the start of the process out of the rate.
func (t *trial) audit(ctx context.Context, s *stage) (first time.Time, err error) {
	var payments, orders int
	var taken int64
	err = s.db.QueryRowContext(ctx, `
		WITH p AS MATERIALIZED (
			SELECT *, lag(amount) OVER (PARTITION BY wallet_id ORDER BY place) AS previous FROM payments)
		SELECT least(min(created_at), (SELECT min(created_at) FROM orders)),
		       count(*), count(DISTINCT order_id), count(*) FILTER (WHERE amount < previous),
		       (SELECT sum(opening - balance) FROM demo_wallets JOIN wallets USING (id))
		FROM p WHERE status = 'charged'`).Scan(&first, &payments, &orders, &t.OutOfOrder, &taken)
	if err != nil {
		return first, err
	}
	if due := int64(t.Orders) * int64(t.Orders+1) / 2; payments != t.Orders || orders != t.Orders || taken != due {
		return first, fmt.Errorf("the audit failed: %d payments for %d of %d orders took %s",
			payments, orders, t.Orders, money(taken))
	}
	if t.load == "hot-key" {
		if err := t.auditPublished(ctx, s); err != nil {
			return first, err
		}
	}
	if t.OutOfOrder > 0 && !t.Contender.isStock() {
		return first, fmt.Errorf("the audit failed: %d charges are out of order", t.OutOfOrder)
	}
	return first, nil
}

// auditPublished reads the one wallet's events back from the broker.
func (t *trial) auditPublished(ctx context.Context, s *stage) error {
	reading, stop := context.WithCancel(ctx)
	defer stop()
	var read int64
	var err error
	s.broker.Consume(reading, "payments", s.job.Settings.ServiceName+"."+settler, func(d backend.Delivery) {
		var b body
		err = errors.Join(err, json.Unmarshal(d.Message.Payload, &b))
		if read++; b.Amount != read {
			t.OutOfOrder++
		}
		d.Ack()
		if read == int64(t.Orders) {
			stop()
		}
	})
	return cmp.Or(err, ctx.Err())
}
