package handlers_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
)

// service is a bank or a host. It acts once for each key, and its errors say whether to wait or to give up.
type service func(ctx context.Context, idempotencyKey string, e Subscribed) error

func signUp(charge, provision, refund service) handlers.Module {
	reserve := func(ctx context.Context, tx *handlers.Tx, e Subscribed) error {
		if _, err := tx.ExecContext(ctx, `INSERT INTO subscriptions VALUES ($1, 'reserved')`, e.Customer); err != nil {
			return err
		}
		return tx.Emit("charges", e.Customer, e)
	}
	isReserved := func(ctx context.Context, db handlers.SQL, e Subscribed) (yes bool, err error) {
		err = db.QueryRowContext(ctx, `SELECT state = 'reserved' FROM subscriptions WHERE customer = $1`, e.Customer).Scan(&yes)
		return yes, err
	}
	inADay := handlers.Options{Retry: handlers.Retry{MaxAge: 24 * time.Hour}}

	return handlers.Module{Name: "signup", Migrations: tables, Consumers: []handlers.Consumer{
		handlers.Plain("reserve", "signups", reserve),
		handlers.Call("charge", "charges", charge.call, become[done]("charged", "provisions"),
			handlers.OnlyIf(isReserved),
			handlers.OnGiveUp(become[error]("cancelled", ""))).With(inADay),
		handlers.Call("provision", "provisions", provision.call, become[done]("active", ""),
			handlers.OnGiveUp(become[error]("failed", "refunds"))).With(inADay),
		handlers.Call("refund", "refunds", refund.call, become[done]("refunded", "")), // It waits for as long as it takes.
	}}
}

type done struct{}

func (s service) call(ctx context.Context, idempotencyKey string, e Subscribed) (done, error) {
	return done{}, s(ctx, idempotencyKey, e)
}

// become sets the state after an answer or after a failure, and begins the next step if there is one.
func become[Result any](state, nextTopic string) func(context.Context, *handlers.Tx, Subscribed, Result) error {
	return func(ctx context.Context, tx *handlers.Tx, e Subscribed, _ Result) error {
		_, err := tx.ExecContext(ctx, `UPDATE subscriptions SET state = $2 WHERE customer = $1`, e.Customer, state)
		if err != nil || nextTopic == "" {
			return err
		}
		return tx.Emit(nextTopic, e.Customer, e)
	}
}

func TestASignUpEndsDoneOrUndone(t *testing.T) {
	calls := map[string]string{} // by key, as a provider keeps them
	mock := func(name string) service {
		return func(_ context.Context, idempotencyKey string, _ Subscribed) error {
			calls[idempotencyKey] = name
			return nil
		}
	}
	kit := handlertest.New(t, signUp(mock("charge"), mock("provision"), mock("refund")))

	start := func() {
		clear(calls)
		kit.Publish("signups", Subscribed{"cus_1"})
	}
	check := func() {
		state := kit.Text(`SELECT coalesce(min(state), 'none') FROM subscriptions`)
		end := fmt.Sprint(state, slices.Sorted(maps.Values(calls)))
		assert.Contains(t, []string{"active[charge provision]", "refunded[charge refund]", "cancelled[]", "none[]"}, end)
	}
	kit.CheckProcess(48*time.Hour, start, check)
}
