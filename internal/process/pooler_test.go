package process_test

import (
	"context"
	"fmt"
	"testing"
	"testing/fstest"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

func TestCreditsAndDebitsAddUpBehindAPoolerThatRefusesNothing(t *testing.T) {
	t.Parallel()
	const each = 1000
	direct, db := testenv.Database(t)
	pooled := testenv.PgBouncer(t, direct, testenv.RefuseNothing, "default_pool_size = 8", "server_round_robin = 1")
	changeBy := func(sign string) func(context.Context, *handlers.Tx, Counted) error {
		return func(ctx context.Context, tx *handlers.Tx, e Counted) error {
			_, err := tx.ExecContext(ctx, `UPDATE account SET changes = changes + 1, balance = balance `+sign+` $1`, e.N)
			return err
		}
	}
	f := newFleetOn(t, pooled, "sql://", testenv.Name())
	f.extra = handlers.Module{
		Name: "account",
		Migrations: fstest.MapFS{"migrations/001_account.sql": {Data: []byte(`-- +goose Up
			CREATE TABLE account AS SELECT 0 AS balance, 0 AS changes;`)}},
		Consumers: []handlers.Consumer{handlers.Plain("credit", "credits", changeBy("+")), handlers.Plain("debit", "debits", changeBy("-"))},
	}
	f.start()
	for topic, amount := range map[string]int{"credits": 7, "debits": 3} {
		msgs := make([]*message.Message, each)
		for i := range msgs {
			msgs[i] = message.NewMessage(fmt.Sprint(topic, i), fmt.Appendf(nil, `{"type":"Counted","key":"k","n":%d}`, amount))
			msgs[i].Metadata[event.Key] = fmt.Sprint(i % 50)
		}
		testenv.Await(t, func() error { return f.broker.Publish(topic, msgs...) })
	}
	f.send(50)

	testenv.AwaitValue(t, db, 2*each, `SELECT changes FROM account`)
	f.awaitOnceInOrder()
	assert.Equal(t, each*(7-3), testenv.Value[int](t, db, `SELECT balance FROM account`))
}
