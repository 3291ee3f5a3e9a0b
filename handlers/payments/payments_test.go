package payments_test

import (
	"fmt"
	"math"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/handlers/payments"
)

func withWallet(t *testing.T, balance int64) *handlertest.Kit {
	t.Parallel()
	kit := handlertest.New(t, payments.Module(""))
	kit.Deliver("payments.credit", payments.WalletCredited{WalletID: "wal_1", Amount: balance})
	return kit
}

func TestACreditIsAddedOnce(t *testing.T) {
	kit := withWallet(t, 100)
	kit.CheckRepeatable("payments.credit", payments.WalletCredited{WalletID: "wal_1", Amount: 50})
	assert.Contains(t, kit.Parks("payments.credit", payments.WalletCredited{WalletID: "wal_1", Amount: math.MaxInt64}), "cannot hold")
	assert.EqualValues(t, 150, kit.Int(`SELECT balance FROM wallets`))
}

func TestAnOrderIsChargedOnceUnderAnyEventID(t *testing.T) {
	kit := withWallet(t, 100)
	order := payments.OrderPlaced{OrderID: "ord_1", WalletID: "wal_1", Amount: 30}
	assert.Equal(t, []handlertest.Emitted{{
		Topic: "payments", Key: "wal_1", Type: "PaymentCharged", JSON: `{"amount":30,"orderId":"ord_1","walletId":"wal_1"}`,
	}}, kit.CheckRepeatable("payments.charge", order))

	assert.Empty(t, kit.Deliver("payments.charge", order))
	order.Amount++
	assert.Contains(t, kit.Parks("payments.charge", order), "conflict")
	assert.EqualValues(t, 70, kit.Int(`SELECT balance FROM wallets`))
}

func TestADeclineSaysWhy(t *testing.T) {
	kit := withWallet(t, 100)
	for wallet, reason := range map[string]string{"wal_1": "insufficient funds", "wal_2": "unknown wallet"} {
		emitted := kit.CheckRepeatable("payments.charge", payments.OrderPlaced{OrderID: wallet, WalletID: wallet, Amount: 101})
		require.Len(t, emitted, 1)
		assert.Equal(t, "PaymentDeclined", emitted[0].Type)
		assert.Contains(t, emitted[0].JSON, reason)
	}
	assert.EqualValues(t, 100, kit.Int(`SELECT balance FROM wallets`))
}

func TestOneWalletManyTimesInABatch(t *testing.T) {
	kit := withWallet(t, 1005)
	var orders []handlers.Event
	for n := range 300 {
		orders = append(orders, payments.OrderPlaced{OrderID: fmt.Sprint(n % 150), WalletID: "wal_1", Amount: 10})
	}
	assert.Len(t, kit.Deliver("payments.charge", orders...), 150)
	assert.Less(t, kit.Int(`SELECT count(DISTINCT xmin::text) FROM payments`), int64(150), "no two orders shared a transaction")
	assert.Equal(t, "100 charged, 50 declined, 5 left", kit.Text(`
		SELECT format('%s charged, %s declined, %s left', count(*) FILTER (WHERE status = 'charged'), count(*) FILTER (WHERE status = 'declined'),
		min(balance)) FROM payments JOIN wallets ON id = wallet_id`))
}

func TestAReceiptIsRetriedUnderOneKey(t *testing.T) {
	t.Parallel()
	answers, keys := make(chan int, 4), make(chan string, 4)
	for _, status := range []int{http.StatusServiceUnavailable, http.StatusTooManyRequests, http.StatusOK, http.StatusBadRequest} {
		answers <- status
	}
	provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		keys <- r.Header.Get("Idempotency-Key")
		w.WriteHeader(<-answers)
	}))
	defer provider.Close()
	kit := handlertest.New(t, payments.Module(provider.URL))
	charged := payments.PaymentCharged{OrderPlaced: payments.OrderPlaced{OrderID: "ord_1", WalletID: "wal_1", Amount: 30}}

	kit.Deliver("payments.receipt", charged)
	key := <-keys
	assert.Equal(t, []string{key, key}, []string{<-keys, <-keys})
	assert.Contains(t, kit.Parks("payments.receipt", charged), "answered 400")
	assert.NotEqual(t, key, <-keys, "another event has the same key")
}
