package demo

import (
	"context"
	"embed"
	"errors"
	"hash/crc32"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/payments"
)

//go:embed migrations
var migrations embed.FS

// reminders is a module that puts waits and timers in the way of the faults.
var reminders = handlers.Module{
	Name:       "reminders",
	Migrations: migrations,
	Consumers: []handlers.Consumer{
		handlers.Plain("reminders.set", "orders", setReminder),
		handlers.Plain("reminders.fire", "reminders", fireReminder),
	},
}

// setReminder makes a tenth of the orders wait until they are 20 s old, which is long enough for their wallets'
// later orders to queue behind them. It sets one timer to fire, and one to be cancelled.
func setReminder(ctx context.Context, tx *handlers.Tx, o payments.OrderPlaced) error {
	meta := handlers.MetaOf(ctx)
	if crc32.ChecksumIEEE([]byte(o.OrderID))%10 == 0 && time.Since(meta.OccurredAt) < 20*time.Second {
		return handlers.RetryAfter(3*time.Second, errors.New("the order is too young"))
	}
	_, err := tx.ExecContext(ctx, `
		INSERT INTO reminders (order_id, step, waited)
		VALUES ($1, 'set', EXISTS (SELECT FROM millrace_waiting_messages WHERE event_id = $2))`, o.OrderID, meta.ID)
	return errors.Join(err,
		tx.Schedule("soon "+o.OrderID, tx.Now().Add(2*time.Second), "reminders", o.WalletID, o),
		tx.Schedule("never "+o.OrderID, tx.Now().Add(24*time.Hour), "reminders", o.WalletID, o))
}

func fireReminder(ctx context.Context, tx *handlers.Tx, o payments.OrderPlaced) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO reminders (order_id, step) VALUES ($1, 'fired')`, o.OrderID)
	return errors.Join(err, tx.Cancel("never "+o.OrderID))
}

// timeBooks audit the reminders.
type timeBooks struct {
	Waited     int64 `json:"waited"` // messages that were stored to wait
	Fired      int64 `json:"timersFired"`
	NotOnce    int64 `json:"remindersNotOnce"` // orders whose reminder was not set and fired exactly once
	OutOfOrder int64 `json:"remindersOutOfOrder"`
	Left       int64 `json:"waitsAndTimersLeft"`
}

// auditTime takes a wallet's payments for the true order of its orders, since both consumers read one topic.
func (s *stage) auditTime(ctx context.Context) (b timeBooks, err error) {
	err = s.db.QueryRowContext(ctx, `
		SELECT (SELECT count(*) FROM reminders WHERE waited),
		       (SELECT count(*) FROM reminders WHERE step = 'fired'),
		       (SELECT count(*) FROM orders LEFT JOIN (
		            SELECT order_id AS id, string_agg(step, ' ' ORDER BY reminders.id) AS steps
		            FROM reminders GROUP BY 1) r USING (id)
		        WHERE steps IS DISTINCT FROM 'set fired'),
		       (SELECT count(*) FROM (
		            SELECT id < lag(id) OVER (PARTITION BY wallet_id ORDER BY place) AS early
		            FROM reminders JOIN payments USING (order_id) WHERE step = 'set') r WHERE early),
		       (SELECT count(*) FROM millrace_timers) + (SELECT count(*) FROM millrace_waiting_messages WHERE key <> 'ticks')`).
		Scan(&b.Waited, &b.Fired, &b.NotOnce, &b.OutOfOrder, &b.Left)
	return b, err
}
