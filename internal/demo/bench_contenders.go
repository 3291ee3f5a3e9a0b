package demo

import (
	"context"
	"errors"
	"log/slog"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/payments"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/process"
)

type contender string

const (
	stock          contender = "stock"
	tunedStock     contender = "tuned stock"
	carefulStock   contender = "careful stock" // It is tuned, and inserts a marker in its transaction.
	plainHandler   contender = "plain handler"
	sharedHandler  contender = "shared handler"
	writingHandler contender = "writing handler" // It is the shared one, but asks for no statement's result.
	batchHandler   contender = "batch handler"
	sample         contender = "sample"

	// This is the plain handler with client=watermill.
	watermillClient contender = "watermill client"

	tunedWidth = 16 // partitions or subscriptions
)

func (c contender) isStock() bool { return c == stock || c.isTuned() }
func (c contender) isTuned() bool { return c == tunedStock || c == carefulStock }

// debit is the business work of every contender but the writing handler, and the batch handler, which is the sample's own.
func debit(ctx context.Context, tx handlers.SQL, o payments.OrderPlaced) error {
	result, err := tx.ExecContext(ctx,
		`UPDATE wallets SET balance = balance - $2 WHERE id = $1 AND balance >= $2`, o.WalletID, o.Amount)
	if err != nil {
		return err
	}
	status := "declined" // which the audit would catch
	if n, _ := result.RowsAffected(); n == 1 {
		status = "charged"
	}
	return recordPayment(ctx, tx, o, status)
}

func recordPayment(ctx context.Context, tx handlers.SQL, o payments.OrderPlaced, status string) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO payments (order_id, wallet_id, amount, status) VALUES ($1, $2, $3, $4)`,
		o.OrderID, o.WalletID, o.Amount, status)
	return err
}

// chargeUnasked leaves it to the table's constraint to refuse a wallet that cannot pay.
func chargeUnasked(ctx context.Context, tx *handlers.Tx, o payments.OrderPlaced) error {
	if _, err := tx.ExecContext(ctx, `UPDATE wallets SET balance = balance - $2 WHERE id = $1`, o.WalletID, o.Amount); err != nil {
		return err
	}
	if err := recordPayment(ctx, tx, o, "charged"); err != nil {
		return err
	}
	return tx.Emit("payments", o.WalletID, payments.PaymentCharged{OrderPlaced: o})
}

// badOrder begins the id of an order whose first attempt fails.
const badOrder = "bad_"

func chargeOne(ctx context.Context, tx *handlers.Tx, o payments.OrderPlaced) error {
	if err := debit(ctx, tx, o); err != nil {
		return err
	}
	if strings.HasPrefix(o.OrderID, badOrder) && handlers.MetaOf(ctx).Attempt == 1 {
		return errors.New("a failure that the benchmark injected")
	}
	return tx.Emit("payments", o.WalletID, payments.PaymentCharged{OrderPlaced: o})
}

func runContender(ctx context.Context, j job, p *parent) error {
	if j.Bench.isStock() {
		return runStock(ctx, j, p)
	}
	modules := j.modules()
	if j.Bench != batchHandler && j.Bench != sample {
		charge := chargeOne
		if j.Bench == writingHandler {
			charge = chargeUnasked
		}
		byOrder := handlers.KeyedBy(func(o payments.OrderPlaced) string { return o.OrderID })
		options := handlers.Options{SharedTx: j.Bench == sharedHandler || j.Bench == writingHandler}
		modules[1].Consumers = []handlers.Consumer{handlers.Plain(charger, "orders", charge, byOrder).With(options)}
	}
	s, err := process.New(j.Settings, modules, slog.Default())
	if err != nil {
		return err
	}
	defer s.Close()
	if j.Checkpoints {
		s.Runtime.Guard = func(_ handlers.Consumer, standard message.HandlerMiddleware) message.HandlerMiddleware {
			return func(handler message.HandlerFunc) message.HandlerFunc {
				next := standard(handler)
				return func(msg *message.Message) ([]*message.Message, error) {
					_, err := next(msg)
					if err == nil {
						p.report(step{Key: consume.MarkerOf(msg).ID}, committed)
					}
					return nil, err
				}
			}
		}
	}
	return s.Run(ctx, func() { p.report(step{}, ready) })
}
