package handlers_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
)

// The cancellation waits behind the subscription, and another customer does not.
func ExampleRetryAfter() {
	verified := map[string]bool{"cus_2": true}
	subscribeIfVerified := func(ctx context.Context, tx *handlers.Tx, e Subscribed) error {
		if !verified[e.Customer] {
			return handlers.RetryAfter(time.Hour, errors.New("the customer is not verified yet"))
		}
		return subscribe(ctx, tx, e)
	}
	kit, stop := start(consuming(handlers.Group("track", "subscriptions",
		handlers.On(subscribeIfVerified, handlers.OrderedBy(func(e Subscribed) string { return e.Customer })),
		handlers.On(cancel, handlers.OrderedBy(func(e Cancelled) string { return e.Customer })),
	)))
	defer stop()
	show := func() {
		fmt.Println(kit.Text(`SELECT string_agg(customer || ' ' || state, ', ' ORDER BY customer) FROM subscriptions`))
	}

	kit.Waits("track", Subscribed{"cus_1"})
	kit.Waits("track", Cancelled{Subscribed{"cus_1"}})
	kit.Deliver("track", Subscribed{"cus_2"})
	show()
	verified["cus_1"] = true
	kit.Advance(time.Hour)
	show()
	// Output:
	// cus_2 active
	// cus_1 cancelled, cus_2 active
}

// The pauses are 1, 2, 4, 8, 12 and 12 hours and a little more, and then what is left of two days.
func ExampleRetry() {
	fail := func(ctx context.Context, _ *handlers.Tx, _ Subscribed) error {
		return fmt.Errorf("attempt %d failed", handlers.MetaOf(ctx).Attempt)
	}
	consumer := handlers.Plain("fail", "subscriptions", fail).With(handlers.Options{
		Retry: handlers.Retry{First: time.Hour, Longest: 12 * time.Hour, MaxAge: 48 * time.Hour},
	})
	kit, stop := start(consuming(consumer))
	defer stop()

	kit.Waits("fail", Subscribed{"cus_1"})
	kit.Advance(47 * time.Hour)
	fmt.Println(kit.ParksWithin(time.Hour))
	// Output: attempt 8 failed
}

func ExampleTx_Schedule() {
	startTrial := func(_ context.Context, tx *handlers.Tx, e Subscribed) error {
		return tx.Schedule("trial:"+e.Customer, tx.Now().Add(72*time.Hour), "trials", e.Customer, e)
	}
	endTrial := func(_ context.Context, tx *handlers.Tx, e Cancelled) error { return tx.Cancel("trial:" + e.Customer) }
	kit, stop := start(consuming(handlers.Group("trials", "subscriptions", handlers.On(startTrial), handlers.On(endTrial))))
	defer stop()
	show := func(fired []handlertest.Emitted) { fmt.Println(fired) }

	kit.Deliver("trials", Subscribed{"cus_1"}, Subscribed{"cus_2"}, Subscribed{"cus_3"})
	show(kit.Advance(24 * time.Hour))
	kit.Deliver("trials", Subscribed{"cus_2"}, Cancelled{Subscribed{"cus_3"}}) // One is moved, and one cancelled.
	show(kit.Advance(48 * time.Hour))
	show(kit.Advance(100 * time.Hour))
	// Output:
	// []
	// [{trials cus_1 Subscribed {"customer":"cus_1"}}]
	// [{trials cus_2 Subscribed {"customer":"cus_2"}}]
}

func ExampleCron() {
	report := func(_ context.Context, _ *handlers.Tx, tick time.Time) error {
		fmt.Println(tick.Format("15:04"), tick.Location())
		return nil
	}
	kit, stop := start(consuming(handlers.Cron("report", "CRON_TZ=Asia/Tokyo 0 2 * * *", report)))
	defer stop()

	kit.Advance(48 * time.Hour)
	// Output:
	// 02:00 Asia/Tokyo
	// 02:00 Asia/Tokyo
}
