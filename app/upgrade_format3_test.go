package app_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
)

// takeOverFormat3 has a released program leave half done what only its data format can hold.
func takeOverFormat3(t *testing.T, program string) {
	for name, test := range map[string]func(*testing.T, string){
		"the ledger, and a key that waits for another version": takeOverWaitingForAVersion,
		"an interrupted rebuild, and an erased row":            takeOverARebuild,
		"a call in doubt": takeOverACallInDoubt,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, program)
		})
	}
}

// newReleasedShop returns a shop whose tables the released program has made, and that program.
func newReleasedShop(t *testing.T, program string) (current *shop, old shell) {
	s, db := newShellFor(t, "sql://", "TEST_PROGRAM="+program, "TEST_MODULE=spending")
	s = s.with("TEST_MODULE=spending")
	old = s.with("TEST_PROGRAM=" + program)
	old.run("", "migrate")
	return &shop{shell: s, db: db, broker: openBesideARelease(t, s, db)}, old
}

func takeOverWaitingForAVersion(t *testing.T, program string) {
	s, old := newReleasedShop(t, program)
	_, err := old.serve().stop(syscall.SIGTERM)
	require.NoError(t, err)
	rolledBack := old.with("TEST_WITHOUT_REFUNDS=1").serve()
	s.sell(10)
	old.run(`{"eventId":"r1","type":"Refunded","customer":"cus_9","amount":4}`, "publish", "purchases", "--key-field", "customer")
	testenv.AwaitValue(t, s.db, 1, `SELECT count(*) FROM waiting_keys WHERE needs = 'Refunded'`)
	s.awaitTotal()
	_, _ = rolledBack.stop(os.Kill)

	assert.Contains(t, s.with("SERVICE_NAME=other").fail("", "check"), "Set SERVICE_NAME=")
	assert.Contains(t, s.with("TOPIC_PREFIX=other.").fail("", "check"), "belongs to the environment")
	s.run("", "check")
	s.serve()
	s.total -= 4
	s.awaitTotal()
}

func takeOverARebuild(t *testing.T, program string) {
	s, old := newReleasedShop(t, program)
	replica := old.serve()
	s.sell(4000)
	old.run(`{"eventId":"p1","type":"Purchased","customer":"ada@example.com","amount":5}`, "publish", "purchases", "--key-field", "customer")
	old.awaitDrained("spending")
	old.run("", "erase", "ada@example.com")
	_, _ = replica.stop(os.Kill)
	rebuild := old.with("TEST_STALL=1").command("rebuild", "spending.sum")
	require.NoError(t, rebuild.Start())
	testenv.AwaitValue(t, s.db, true, `SELECT EXISTS (TABLE consumer_rebuilds) AND EXISTS (TABLE spending)`)
	require.NoError(t, rebuild.Process.Kill())
	require.Error(t, rebuild.Wait())

	running := s.serve()
	status, _ := call(t, "GET", running.url+"/total", "", "")
	assert.Equal(t, http.StatusServiceUnavailable, status)
	testenv.AwaitValue(t, s.db, true, `SELECT running_until < now() FROM millrace_consumer_rebuilds`)
	assert.Contains(t, s.fail("", "rebuild", "spending.sum"), "--without-erased")
	s.run("", "rebuild", "spending.sum", "--without-erased")
	s.awaitTotal()
}

func takeOverACallInDoubt(t *testing.T, program string) {
	var calls atomic.Int64
	called := make(chan struct{}, 10)
	provider := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		calls.Add(1)
		called <- struct{}{}
		<-r.Context().Done()
	}))
	t.Cleanup(provider.Close)
	s, db := newShellFor(t, "sql://", "TEST_PROGRAM="+program)
	s = s.with("RECEIPT_URL=" + provider.URL)
	old := s.with("TEST_PROGRAM=" + program)
	replica := old.serve()
	testenv.Exec(t, db, `INSERT INTO wallets VALUES ('w', 10)`)
	old.run(`{"eventId":"c1","type":"CheckoutCompleted","walletId":"w","amount":1}`, "publish", "checkouts", "--key-field", "walletId")
	testenv.Receive(t, called)
	_, _ = replica.stop(os.Kill)
	testenv.Exec(t, db, `UPDATE provider_calls SET first_at = first_at - interval '2 days'`)

	s.serve()
	testenv.AwaitValue(t, db, 1, `SELECT count(*) FROM millrace_dead_letters WHERE reason LIKE 'outcome unknown%'`)
	assert.EqualValues(t, 1, calls.Load())
}
