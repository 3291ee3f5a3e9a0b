package shipping_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/handlers/orders"
	"example.com/millrace/handlers/payments"
	"example.com/millrace/handlers/shipping"
)

// newShop has all three modules, and a wallet with 100 in it.
func newShop(t *testing.T, carriersStatus int) (kit *handlertest.Kit, order func(), booked *atomic.Bool) {
	booked = new(atomic.Bool)
	carrier := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		booked.Store(carriersStatus == http.StatusOK)
		w.WriteHeader(carriersStatus)
		fmt.Fprint(w, `{"tracking":"T1"}`)
	}))
	t.Cleanup(carrier.Close)
	t.Setenv("CARRIER_URL", carrier.URL)
	kit = handlertest.New(t, orders.Module(), payments.Module(""), shipping.Module())
	kit.Request("POST /wallets/w1/credits", `{"amount":100}`)
	return kit, func() {
		booked.Store(false)
		kit.Follow(kit.Request("POST /orders", `{"walletId":"w1","amount":30}`).Emitted...)
	}, booked
}

func end(kit *handlertest.Kit) string {
	return kit.Text(`SELECT (SELECT status FROM orders) || ', ' || (SELECT balance FROM wallets) || ' left'`)
}

func TestAnOrderThatIsRefusedOrNotBookedInTimeIsRefunded(t *testing.T) {
	for status, takes := range map[int]time.Duration{402: 0, 422: 0, 429: 12 * time.Hour} {
		kit, order, _ := newShop(t, status)
		order()
		kit.Advance(takes)
		assert.Equal(t, "refunded, 100 left", end(kit), status)
	}
}

func TestAnOrderEndsShippedOrRefundedWhicheverStepFails(t *testing.T) {
	kit, order, booked := newShop(t, http.StatusOK)
	check := func() {
		assert.Equal(t, map[bool]string{true: "paid, 70 left", false: "refunded, 100 left"}[booked.Load()], end(kit))
	}
	kit.CheckProcess(24*time.Hour, order, check, "payments.charge", "orders.settle")
}
