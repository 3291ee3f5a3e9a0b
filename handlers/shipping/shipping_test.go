package shipping_test

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/handlers/shipping"
)

const secret = "a secret"

// newKit has a carrier that asks for the waits, one for each call, and then books.
func newKit(t *testing.T, waits ...string) *handlertest.Kit {
	var calls atomic.Int64
	carrier := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if n := int(calls.Add(1)); n <= len(waits) {
			w.Header().Set("Retry-After", waits[n-1])
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		fmt.Fprint(w, `{"tracking":"T1"}`)
	}))
	t.Cleanup(carrier.Close)
	t.Setenv("CARRIER_URL", carrier.URL)
	t.Setenv("CARRIER_SECRET", "whsec_"+base64.StdEncoding.EncodeToString([]byte(secret)))
	return handlertest.New(t, shipping.Module())
}

var paid = shipping.PaymentCharged{OrderID: "o1", WalletID: "w1"}

func status(kit *handlertest.Kit) string {
	return kit.Text(`SELECT coalesce(min(status), 'none') FROM shipments`)
}

func TestAShipmentIsOverdueAfterThreeDays(t *testing.T) {
	kit := newKit(t)
	assert.Equal(t, []handlertest.Emitted{
		{Topic: "shipments", Key: "o1", Type: "ShipmentBooked", JSON: `{"orderId":"o1","tracking":"T1"}`},
	}, kit.CheckRepeatable("shipping.book", paid))
	kit.Advance(71 * time.Hour)
	assert.Equal(t, "booked", status(kit))
	kit.Advance(time.Hour)
	assert.Equal(t, "overdue", status(kit))
}

func TestRetryAfterInSecondsOrAsADate(t *testing.T) {
	kit := newKit(t, "600", time.Now().Add(time.Hour).UTC().Format(http.TimeFormat))
	kit.Waits("shipping.book", paid)
	kit.Advance(69 * time.Minute)
	assert.Equal(t, "none", status(kit))
	kit.Advance(2 * time.Minute)
	assert.Equal(t, "booked", status(kit))
}

func webhook(kit *handlertest.Kit, key string, at time.Time) int {
	return webhookWith(kit, key, at, "1", `{ "orderId": "o1", "status": "delivered" }`)
}

func webhookWith(kit *handlertest.Kit, key string, at time.Time, id, body string) int {
	mac := hmac.New(sha256.New, []byte(key))
	fmt.Fprintf(mac, "%s.%d.%s", id, at.Unix(), body)
	return kit.Request("POST /webhooks/carrier", body, "webhook-id: "+id, fmt.Sprint("webhook-timestamp: ", at.Unix()),
		"webhook-signature: v1,b2xk v1,"+base64.StdEncoding.EncodeToString(mac.Sum(nil))).Status
}

func TestOnlyAGenuineWebhookAppliesAndOnlyOnce(t *testing.T) {
	kit := newKit(t)
	now := time.Now()
	assert.Equal(t, http.StatusNotFound, webhook(kit, secret, now), "before the booking")
	kit.Deliver("shipping.book", paid)
	assert.Equal(t, http.StatusUnauthorized, webhook(kit, "forged", now))
	assert.Equal(t, http.StatusUnauthorized, webhook(kit, secret, now.Add(-6*time.Minute)))
	assert.Equal(t, http.StatusUnauthorized, webhook(kit, secret, now.Add(6*time.Minute)))
	assert.Equal(t, "booked", status(kit))

	assert.Equal(t, http.StatusOK, webhook(kit, secret, now))
	assert.Empty(t, kit.Advance(100*time.Hour), "the timer was cancelled")
	assert.Equal(t, "delivered", status(kit))

	kit.Int(`UPDATE shipments SET status = 'booked' RETURNING 1`)
	assert.Equal(t, http.StatusOK, webhook(kit, secret, now))
	assert.Equal(t, "booked", status(kit), "a repeat was applied")
}

func TestWithoutASecretEveryWebhookIsRefused(t *testing.T) {
	t.Setenv("CARRIER_URL", "http://127.0.0.1:1")
	assert.Equal(t, http.StatusUnauthorized, webhook(handlertest.New(t, shipping.Module()), "", time.Now()))
}

func TestOtherNewsFromTheCarrierIsAcceptedAndChangesNothing(t *testing.T) {
	kit := newKit(t)
	kit.Deliver("shipping.book", paid)
	assert.Equal(t, http.StatusOK, webhookWith(kit, secret, time.Now(), "1", `{"orderId":"o1","status":"in_transit"}`))
	assert.Equal(t, http.StatusOK, webhookWith(kit, secret, time.Now(), "2", `{"type":"ping"}`))
	assert.Equal(t, http.StatusBadRequest, webhookWith(kit, secret, time.Now(), "3", `{"status":"delivered"}`))
	assert.Equal(t, "booked", status(kit))
}

func TestARefusalIsRecordedAndNotTriedAgain(t *testing.T) {
	carrier := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "Bearer token", r.Header.Get("Authorization"))
		http.Error(w, `{"reason":"the account is overdrawn"}`, http.StatusPaymentRequired)
	}))
	t.Cleanup(carrier.Close)
	t.Setenv("CARRIER_URL", carrier.URL)
	t.Setenv("CARRIER_TOKEN", "token")
	t.Setenv("CARRIER_RATE", "50")
	kit := handlertest.New(t, shipping.Module())
	assert.Equal(t, []handlertest.Emitted{
		{Topic: "shipments", Key: "o1", Type: "ShipmentFailed", JSON: `{"orderId":"o1","reason":"the account is overdrawn"}`},
	}, kit.CheckRepeatable("shipping.book", paid))
	assert.Equal(t, "the account is overdrawn", kit.Text(`SELECT reason FROM refused_shipments`))
	assert.Equal(t, "none", status(kit))
}
