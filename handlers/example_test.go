package handlers_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/handlers/provider"
)

func subscribe(ctx context.Context, tx *handlers.Tx, e Subscribed) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO subscriptions VALUES ($1, 'active')`, e.Customer)
	return err
}

func cancel(ctx context.Context, tx *handlers.Tx, e Cancelled) error {
	_, err := tx.ExecContext(ctx, `UPDATE subscriptions SET state = 'cancelled' WHERE customer = $1`, e.Customer)
	return err
}

func ExamplePlain() {
	consumer := handlers.Plain("subscribe", "subscriptions", subscribe).With(handlers.Options{Ignore: []string{"Cancelled"}})
	kit, stop := start(consuming(consumer))
	defer stop()

	kit.CheckRepeatable("subscribe", Subscribed{"cus_1"})
	kit.Ignores("subscribe", Cancelled{Subscribed{"cus_1"}})
	fmt.Println(kit.Int(`SELECT count(*) FROM subscriptions`))
	// Output: 1
}

func openAccount(ctx context.Context, tx *handlers.Tx, e Subscribed) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO subscriptions VALUES ($1, 'active')`, e.Customer)
	if err != nil {
		return err
	}
	return tx.Emit("accounts", e.Customer, Welcomed{e})
}

func Example() {
	consumer := handlers.Plain("accounts.open", "subscriptions", openAccount)
	kit, stop := start(consuming(consumer))
	defer stop()

	emitted := kit.CheckRepeatable("accounts.open", Subscribed{"cus_1"})
	fmt.Println(kit.Int(`SELECT count(*) FROM subscriptions`), emitted[0].Topic)
	// Output: 1 accounts
}

func ExampleKeyedBy() {
	byCustomer := handlers.KeyedBy(func(e Subscribed) string { return e.Customer })
	consumer := handlers.Plain("subscribe", "subscriptions", subscribe, byCustomer)
	kit, stop := start(consuming(consumer))
	defer stop()

	kit.Deliver("subscribe", Subscribed{"cus_1"})
	kit.Deliver("subscribe", Subscribed{"cus_1"}) // The kit gives each delivery a new event id.
	fmt.Println(kit.Int(`SELECT count(*) FROM subscriptions`))
	// Output: 1
}

func ExampleBatch() {
	subscribeAll := func(ctx context.Context, tx *handlers.BatchTx, events []Subscribed) error {
		var customers []string
		for _, e := range events {
			customers = append(customers, e.Customer)
		}
		_, err := tx.ExecContext(ctx, `INSERT INTO subscriptions SELECT unnest($1::text[]), 'active'`, customers)
		return err
	}
	kit, stop := start(consuming(handlers.Batch("subscribe", "subscriptions", subscribeAll)))
	defer stop()

	kit.Deliver("subscribe", Subscribed{"cus_1"}, Subscribed{"cus_2"}, Subscribed{"cus_3"})
	fmt.Println(kit.Int(`SELECT count(*) FROM subscriptions`))
	// Output: 3
}

func ExampleExternal() {
	mail := func(_ context.Context, idempotencyKey string, e Subscribed) error {
		fmt.Println("mail to", e.Customer, "under a key of", len(idempotencyKey), "characters")
		return nil
	}
	kit, stop := start(consuming(handlers.External("mail", "subscriptions", mail)))
	defer stop()

	event := handlertest.Raw{Body: `{"eventId":"1","type":"Subscribed","customer":"cus_1"}`}
	kit.Deliver("mail", event)
	kit.Deliver("mail", event)
	// Output: mail to cus_1 under a key of 32 characters
}

// Each member has business keys of its own, so both can go by the customer.
func ExampleGroup() {
	consumer := handlers.Group("track", "subscriptions",
		handlers.On(subscribe, handlers.KeyedBy(func(e Subscribed) string { return e.Customer })),
		handlers.On(cancel, handlers.KeyedBy(func(e Cancelled) string { return e.Customer })),
	)
	kit, stop := start(consuming(consumer))
	defer stop()

	kit.Deliver("track", Subscribed{"cus_1"})
	kit.Deliver("track", Cancelled{Subscribed{"cus_1"}})
	kit.Deliver("track", Subscribed{"cus_1"})
	fmt.Println(kit.Text(`SELECT string_agg(state, ' ') FROM subscriptions`))
	// Output: cancelled
}

func ExampleCall() {
	keys := map[string]int{}
	open := func(_ context.Context, idempotencyKey string, _ Subscribed) (state string, err error) {
		keys[idempotencyKey]++
		if keys[idempotencyKey] == 1 {
			return "", handlers.Outage(errors.New("the provider is down"))
		}
		return "trial", nil
	}
	record := func(ctx context.Context, tx *handlers.Tx, e Subscribed, state string) error {
		_, err := tx.ExecContext(ctx, `INSERT INTO subscriptions VALUES ($1, $2)`, e.Customer, state)
		return err
	}
	consumer := handlers.Call("open", "subscriptions", open, record)
	kit, stop := start(consuming(consumer))
	defer stop()

	event := handlertest.Raw{Body: `{"eventId":"1","type":"Subscribed","customer":"cus_1"}`}
	kit.Deliver("open", event)
	kit.Deliver("open", event)
	for _, calls := range keys {
		fmt.Println(calls, "calls under one key:", kit.Text(`SELECT string_agg(state, ' ') FROM subscriptions`))
	}
	// Output: 2 calls under one key: trial
}

func ExampleCall_declined() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Println(r.Method, r.URL, r.Header.Get("Authorization"))
		w.WriteHeader(http.StatusPaymentRequired)
	}))
	defer server.Close()
	bankURL, token := server.URL, "secret"

	bank := provider.Provider{Name: "the bank", URL: bankURL, Header: http.Header{"Authorization": {"Bearer " + token}}}
	open := func(ctx context.Context, idempotencyKey string, e Subscribed) (state string, err error) {
		request := provider.Request{Method: http.MethodPut, Path: []string{"customers", e.Customer, "plan"}, JSON: e}
		_, err = provider.Do(ctx, bank, idempotencyKey, request)
		if _, declined := provider.Answered(err, http.StatusPaymentRequired); declined {
			return "declined", nil
		}
		return "active", err
	}
	record := func(ctx context.Context, tx *handlers.Tx, e Subscribed, state string) error {
		_, err := tx.ExecContext(ctx, `INSERT INTO subscriptions VALUES ($1, $2)`, e.Customer, state)
		return err
	}
	consumer := handlers.Call("open", "subscriptions", open, record).
		With(handlers.Options{Rate: handlers.Rate{Name: "bank", PerSecond: 50}})
	kit, stop := start(consuming(consumer))
	defer stop()

	kit.Deliver("open", Subscribed{"cus_1"})
	fmt.Println(kit.Text(`SELECT state FROM subscriptions`))
	// Output:
	// PUT /customers/cus_1/plan Bearer secret
	// declined
}

func ExampleMetaOf() {
	show := func(ctx context.Context, _ *handlers.Tx, _ Subscribed) error {
		m := handlers.MetaOf(ctx)
		fmt.Println(m.ID, m.Type, m.OccurredAt.Year(), m.Key, m.Headers["region"], m.Attempt)
		return nil
	}
	kit, stop := start(consuming(handlers.Plain("show", "subscriptions", show)))
	defer stop()

	kit.Deliver("show", handlertest.Raw{
		Body:    `{"eventId":"evt_1","type":"Subscribed","occurredAt":"2026-01-02","customer":"cus_1"}`,
		Key:     "cus_1",
		Headers: map[string]string{"region": "eu"},
	})
	// Output: evt_1 Subscribed 2026 cus_1 eu 1
}

// The correlation id is passed on without being asked for.
func ExampleTx_EmitWith() {
	forward := func(_ context.Context, tx *handlers.Tx, e Subscribed) error {
		return tx.EmitWith("welcomes", e.Customer, e, handlers.EmitOptions{Headers: map[string]string{"priority": "high"}})
	}
	kit, stop := start(consuming(handlers.Plain("forward", "subscriptions", forward)))
	defer stop()

	emitted := kit.Deliver("forward", handlertest.Raw{
		Body:    `{"eventId":"evt_1","type":"Subscribed","customer":"cus_1"}`,
		Headers: map[string]string{"correlation_id": "visit-7"},
	})
	fmt.Println(kit.HeadersOf(emitted[0]))
	// Output: map[correlation_id:visit-7 priority:high]
}

func ExampleTx_NewID() {
	mint := func(_ context.Context, tx *handlers.Tx, _ Subscribed) error {
		fmt.Println(tx.NewID("sub_"))
		return nil
	}
	kit, stop := start(consuming(handlers.Plain("mint", "subscriptions", mint)))
	defer stop()

	kit.Deliver("mint", handlertest.Raw{Body: `{"eventId":"evt_1","type":"Subscribed","customer":"cus_1"}`})
	// Output: sub_4ootsvndqfib3nm3q2aj5uqvfi
}

// Welcomed keeps its name on the wire, whatever the Go type is called.
type Welcomed struct{ Subscribed }

func (Welcomed) EventType() string { return "customer.welcomed.v2" }

// The kit's Publish follows an event through every consumer that it reaches.
func ExampleTypes() {
	welcome := func(_ context.Context, tx *handlers.Tx, e Subscribed) error {
		return tx.Emit("welcomes", "", Welcomed{e})
	}
	greet := func(ctx context.Context, _ *handlers.Tx, e Welcomed) error {
		fmt.Println(handlers.MetaOf(ctx).Type, e.Customer)
		return nil
	}
	kit, stop := start(consuming(
		handlers.Plain("welcome", "subscriptions", welcome),
		handlers.Plain("greet", "welcomes", greet, handlers.Types[Welcomed]("customer.welcomed.v2", "Welcomed")),
	))
	defer stop()

	kit.Publish("subscriptions", Subscribed{"cus_1"})
	kit.Publish("welcomes", handlertest.Raw{Body: `{"eventId":"1","type":"Welcomed","customer":"cus_2"}`})
	// Output:
	// customer.welcomed.v2 cus_1
	// Welcomed cus_2
}

func ExampleOptions() {
	announce := func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			fmt.Println("attempt", handlers.MetaOf(msg.Context()).Attempt)
			return next(msg)
		}
	}
	hang := func(ctx context.Context, _ *handlers.Tx, _ Subscribed) error {
		<-ctx.Done()
		return nil
	}
	consumer := handlers.Plain("hang", "subscriptions", hang).With(handlers.Options{
		Timeout:     50 * time.Millisecond,
		MaxAttempts: 2,
		Middleware:  []message.HandlerMiddleware{announce},
	})
	kit, stop := start(consuming(consumer))
	defer stop()

	fmt.Println(kit.Parks("hang", Subscribed{"cus_1"}))
	// Output:
	// attempt 1
	// attempt 2
	// timed out after 50ms
}

// DBTX is the interface that sqlc generates for database/sql.
type DBTX interface {
	ExecContext(context.Context, string, ...any) (sql.Result, error)
	PrepareContext(context.Context, string) (*sql.Stmt, error)
	QueryContext(context.Context, string, ...any) (*sql.Rows, error)
	QueryRowContext(context.Context, string, ...any) *sql.Row
}

// With sqlc, this would be New(tx).
func ExampleTx_sqlc() {
	generated := func(ctx context.Context, db DBTX) error {
		statement, err := db.PrepareContext(ctx, `INSERT INTO subscriptions VALUES ($1, 'active')`)
		if err == nil {
			_, err = statement.ExecContext(ctx, "cus_1")
		}
		return err
	}
	handle := func(ctx context.Context, tx *handlers.Tx, _ Subscribed) error { return generated(ctx, tx) }
	kit, stop := start(consuming(handlers.Plain("subscribe", "subscriptions", handle)))
	defer stop()

	kit.CheckOnce("subscribe", Subscribed{"cus_1"})
	fmt.Println(kit.Int(`SELECT count(*) FROM subscriptions`))
	// Output: 1
}

func ExampleWithSettings() {
	type settings struct {
		Plan string `env:"EXAMPLE_PLAN" default:"basic" help:"The plan that a new customer gets."`
	}
	kit, stop := start(handlers.WithSettings("billing", func(s settings) (handlers.Module, error) {
		show := func(_ context.Context, _ *handlers.Tx, e Subscribed) error {
			fmt.Println(e.Customer, "gets", s.Plan)
			return nil
		}
		return consuming(handlers.Plain("show", "subscriptions", show)), nil
	}))
	defer stop()

	kit.Deliver("show", Subscribed{"cus_1"})
	// Output: cus_1 gets basic
}

func ExampleOptions_sharedTx() {
	consumer := handlers.Plain("subscribe", "subscriptions", subscribe).With(handlers.Options{SharedTx: true})
	kit, stop := start(consuming(consumer))
	defer stop()

	kit.CheckShared("subscribe", Subscribed{"cus_1"}, Subscribed{"cus_2"}, Subscribed{"cus_3"})
	fmt.Println(kit.Text(`SELECT count(*) || ' rows in ' || count(DISTINCT xmin::text) || ' transaction' FROM subscriptions`))
	// Output: 3 rows in 1 transaction
}
