package app_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers/shipping"
	"example.com/millrace/internal/testenv"
)

func init() { programs["shipping"] = shipping.Module }

func TestRetryAfterIsHonouredAcrossAKill(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		type call struct {
			key string
			at  time.Time
		}
		calls := make(chan call, 100)
		var answered atomic.Bool
		carrier := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			calls <- call{r.Header.Get("Idempotency-Key"), time.Now()}
			if !answered.Swap(true) {
				w.Header().Set("Retry-After", "20")
				w.WriteHeader(http.StatusTooManyRequests)
			}
			fmt.Fprint(w, `{"tracking":"T1"}`)
		}))
		defer carrier.Close()
		s, db := newShell(t, url)
		s = s.with("TEST_MODULE=shipping", "CARRIER_URL="+carrier.URL, "DELIVERY_DEADLINE=1s")
		const paid = `{"eventId":"1","type":"PaymentCharged","orderId":"o1","walletId":"w1"}`

		first := s.serve()
		s.run(paid, "publish", "payments", "--key-field", "walletId")
		testenv.AwaitValue(t, db, 1, `SELECT count(*) FROM millrace_waiting_messages`)
		_, _ = first.stop(os.Kill)
		s.serve()
		s.run(paid, "publish", "payments", "--key-field", "walletId")
		assert.Contains(t, s.run("", "lookup", "o1"), "the carrier answered 429")
		testenv.AwaitValue(t, db, "T1 overdue", `SELECT coalesce(min(tracking || ' ' || status), '') FROM shipments`)

		require.Len(t, calls, 2)
		refused, accepted := <-calls, <-calls
		assert.Equal(t, refused.key, accepted.key)
		assert.GreaterOrEqual(t, accepted.at.Sub(refused.at), 20*time.Second)
	})
}
