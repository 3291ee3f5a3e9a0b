package orders_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/handlers/orders"
)

type (
	PaymentCharged  struct{ orders.OrderPlaced }
	PaymentDeclined struct{ orders.OrderPlaced }
)

var checkout = orders.CheckoutCompleted{WalletID: "wal_1", Amount: 2500}

func TestACheckoutPlacesOneOrder(t *testing.T) {
	t.Parallel()
	kit := handlertest.New(t, orders.Module())
	emitted := kit.CheckRepeatable("orders.place", checkout)

	id := kit.Text(`SELECT id FROM orders WHERE status = 'pending'`)
	assert.Equal(t, []handlertest.Emitted{{
		Topic: "orders", Key: "wal_1", Type: "OrderPlaced", JSON: `{"amount":2500,"orderId":"` + id + `","walletId":"wal_1"}`,
	}}, emitted)
	assert.Contains(t, kit.Parks("orders.place", orders.CheckoutCompleted{WalletID: "wal_1"}), `"amount"`)
}

func TestTheFirstDecisionSettlesAnOrder(t *testing.T) {
	t.Parallel()
	kit := handlertest.New(t, orders.Module())
	kit.Deliver("orders.place", checkout, checkout)
	first, second := orders.OrderPlaced{OrderID: kit.Text(`SELECT min(id) FROM orders`)}, orders.OrderPlaced{OrderID: kit.Text(`SELECT max(id) FROM orders`)}

	kit.CheckRepeatable("orders.settle", PaymentCharged{first})
	kit.Deliver("orders.settle", PaymentDeclined{first}, PaymentDeclined{second}, PaymentCharged{orders.OrderPlaced{OrderID: "unknown"}})
	assert.Equal(t, "paid declined", kit.Text(`SELECT string_agg(status, ' ' ORDER BY id) FROM orders`))
}
