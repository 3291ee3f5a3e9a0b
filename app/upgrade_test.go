package app_test

import (
	"crypto/hmac"
	"crypto/sha256"
	"database/sql"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
)

func TestWorkThatAReleaseLeftHalfDoneIsTakenOver(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	for _, release := range []string{"80af29a", "8a5f431", "500f22b"} {
		t.Run(release, func(t *testing.T) {
			t.Parallel()
			if os.Getenv("TEST_CITUS") != "" && release != "500f22b" {
				t.Skip("that release does not run on Citus")
			}
			source := t.TempDir()
			testenv.Unpack(t, release, source)
			program := filepath.Join(source, "released")
			if release == "500f22b" { // The program of its tests is the sample, and has a read model too.
				mustRun(t, exec.CommandContext(t.Context(), "go", "test", "-C", source, "-c", "-o", program, "./app"))
				takeOverFormat3(t, program)
			} else {
				mustRun(t, exec.CommandContext(t.Context(), "go", "build", "-C", source, "-o", program))
			}
			meetOldReplicas(t, release, program)
			for _, broker := range []string{"apache-kafka", "rabbitmq", "sql"} {
				t.Run(broker, func(t *testing.T) {
					t.Parallel()
					u := newUpgrade(t, testenv.URL(t, broker), program, release != "80af29a")
					u.leaveWorkHalfDone()
					u.takeOver()
					u.sendEverythingAgain()
					u.audit()
				})
			}
		})
	}
}

// upgrade is the sample, run by a released program and then by this one.
type upgrade struct {
	t            *testing.T
	db           *sql.DB
	publisher    *pubsub.Broker
	old, current shell
	ships        bool // The release has shipping, with its waiting messages, timers and webhooks, and it remembers discards.
	provider     *keyLog

	replica   server            // of this program
	answers   map[string]string // by Idempotency-Key
	delivered string            // the order that the webhook is about
}

const (
	upgradeCheckouts = 120
	upgradeOrders    = upgradeCheckouts + 2 // Two more are posted.
)

func newUpgrade(t *testing.T, brokerURL, program string, ships bool) *upgrade {
	provider := &keyLog{keys: map[string]map[string]bool{}, accepted: map[string]bool{}}
	u := &upgrade{t: t, ships: ships, provider: provider, answers: map[string]string{}}
	endpoint := httptest.NewServer(u.provider)
	t.Cleanup(endpoint.Close)
	u.current, u.db = newShellFor(t, brokerURL, "TEST_PROGRAM="+program)
	u.current = u.current.with("RECEIPT_URL=" + endpoint.URL + "/receipts")
	if ships {
		u.current = u.current.with("CARRIER_URL="+endpoint.URL+"/shipments", "CARRIER_SECRET=whsec_"+base64.StdEncoding.EncodeToString([]byte("secret")))
	}
	u.old = u.current.with("TEST_PROGRAM=" + program)
	return u
}

func (u *upgrade) leaveWorkHalfDone() {
	t, old := u.t, u.old.serve()
	u.publisher = openBesideARelease(t, u.old, u.db)
	testenv.Exec(t, u.db, `INSERT INTO wallets SELECT 'w' || n, 1000 FROM generate_series(0, 9) n`)
	testenv.Exec(t, u.db, `INSERT INTO wallets VALUES ('full', 9223372036854775807)`)
	u.credit(u.old, "pruned", "w1")
	u.credit(u.old, "applied", "w1")
	u.creditByCloudEvent()
	u.credit(u.old, "parked", "full")
	testenv.AwaitValue(t, u.db, 1, `SELECT count(*) FROM dead_letters`)
	u.answers["answered"] = u.order(old, "answered")
	u.checkOut(u.old, 40)
	testenv.AwaitValue(t, u.db, 41, `SELECT count(*) FROM orders WHERE status = 'paid'`)
	if u.ships {
		u.credit(u.old, "discarded", "full")
		testenv.AwaitValue(t, u.db, 2, `SELECT count(*) FROM dead_letters`)
		u.old.run("", "dead-letters", "discard", testenv.Value[string](t, u.db, `SELECT id FROM dead_letters WHERE message_id = 'discarded'`))
		testenv.AwaitValue(t, u.db, 41, `SELECT count(*) FROM timers`)
		u.delivered = testenv.Value[string](t, u.db, `SELECT min(order_id) FROM shipments`)
		u.webhook(old)
	}
	u.old.awaitDrained("payments.credit")

	// The kill comes in the middle of calls to the providers, which now refuse one wallet.
	u.provider.refuse("w0")
	u.checkOut(u.old, 80)
	testenv.Await(t, u.provider.hasRefused)
	if u.ships {
		testenv.AwaitValue(t, u.db, true, `SELECT EXISTS (TABLE waiting_messages)`)
	}
	_, _ = old.stop(os.Kill)

	u.checkOut(u.old, upgradeCheckouts)
	cutOff := u.old.with("BROKER_URL=kafka://"+embedded.FreeAddr()).start("/healthz", "serve")
	u.answers["unsent"] = u.order(cutOff, "unsent")
	_, _ = cutOff.stop(os.Kill)
	require.Positive(t, testenv.Value[int](t, u.db, `SELECT count(*) FROM outbox`))

	// Without its marker, only the group's position keeps this credit from being applied again.
	require.Equal(t, 1, testenv.Value[int](t, u.db, `
		WITH pruned AS (DELETE FROM processed_messages WHERE message_id = 'pruned' RETURNING 1) SELECT count(*) FROM pruned`))
}

func (u *upgrade) takeOver() {
	t := u.t
	u.provider.refuse("")
	u.replica = u.current.serve()
	testenv.AwaitValue(t, u.db, true, `SELECT count(*) >= $1 FROM orders WHERE status = 'paid'`, upgradeOrders)
	testenv.Exec(t, u.db, `UPDATE wallets SET balance = 0 WHERE id = 'full'`)
	assert.Contains(t, u.current.run("", "dead-letters", "replay", "--consumer", "payments.credit"), "applied")
	if u.ships {
		testenv.AwaitValue(t, u.db, true, `SELECT count(*) >= $1 FROM shipments`, upgradeOrders)
		testenv.Exec(t, u.db, `UPDATE millrace_timers SET due_at = now()`)
		testenv.AwaitValue(t, u.db, upgradeOrders-1, `SELECT count(*) FROM shipments WHERE status = 'overdue'`)
	}
}

func (u *upgrade) sendEverythingAgain() {
	u.checkOut(u.current, upgradeCheckouts)
	u.credit(u.current, "applied", "w1")
	u.creditByCloudEvent()
	u.credit(u.current, "parked", "full")
	for key, answer := range u.answers {
		assert.Equal(u.t, answer, u.order(u.replica, key))
	}
	if u.ships {
		u.credit(u.current, "discarded", "full")
		testenv.Exec(u.t, u.db, `UPDATE shipments SET status = 'booked' WHERE status = 'delivered'`) // A second effect would undo this.
		u.webhook(u.replica)
	}
	u.current.awaitDrained("orders|payments|shipping")
}

func (u *upgrade) audit() {
	t := u.t
	testenv.AwaitValue(t, u.db, false, `SELECT EXISTS (TABLE millrace_waiting_messages)`)
	const credits = 4 * 7 // pruned, applied, the CloudEvent and parked
	assert.Equal(t, fmt.Sprintf("%d orders, %[1]d paid, %[1]d charges, %d left, 0 parked", upgradeOrders, 10000+credits-upgradeOrders),
		testenv.Value[string](t, u.db, `
			SELECT format('%s orders, %s paid, %s charges, %s left, %s parked', (SELECT count(*) FROM orders), (SELECT count(*) FROM orders WHERE status = 'paid'),
				(SELECT count(*) FROM payments), (SELECT sum(balance) FROM wallets), (SELECT count(*) FROM millrace_dead_letters))`))
	calls := upgradeOrders
	if u.ships {
		calls *= 2
		assert.Equal(t, u.delivered, testenv.Value[string](t, u.db, `SELECT string_agg(order_id, ' ') FROM shipments WHERE status = 'booked'`))
	}
	u.provider.Lock()
	defer u.provider.Unlock()
	assert.Len(t, u.provider.accepted, calls)
	for call, keys := range u.provider.keys {
		assert.Len(t, keys, 1, call)
	}
}

// openBesideARelease returns this build's client of the shell's broker. On sql:// it reaches
// the release's tables through views in a schema of its own, which follow them when they are renamed.
func openBesideARelease(t *testing.T, s shell, db *sql.DB) *pubsub.Broker {
	_, beside := testenv.Database(t)
	schema := testenv.Value[string](t, db, `SELECT current_schema()`)
	for _, table := range []string{"broker_topics", "broker_messages", "broker_offsets"} {
		testenv.Exec(t, beside, fmt.Sprintf(`CREATE VIEW millrace_%s AS TABLE %s.%[1]s`, table, schema))
	}
	broker, err := pubsub.Open(pubsub.Config{URL: s.setting("BROKER_URL"), TopicPrefix: s.setting("TOPIC_PREFIX"), DB: beside})
	require.NoError(t, err)
	t.Cleanup(func() { broker.Close() })
	return broker
}

// checkOut sends the first so many checkouts.
func (u *upgrade) checkOut(s shell, count int) {
	var lines strings.Builder
	for n := range count {
		fmt.Fprintf(&lines, `{"eventId":"c%d","type":"CheckoutCompleted","walletId":"w%d","amount":1}`+"\n", n, n%10)
	}
	s.run(lines.String(), "publish", "checkouts", "--key-field", "walletId")
}

func (u *upgrade) credit(s shell, id, wallet string) {
	s.run(fmt.Sprintf(`{"eventId":%q,"type":"WalletCredited","walletId":%q,"amount":7}`, id, wallet), "publish", "wallets", "--key-field", "walletId")
}

// creditByCloudEvent sends an event that 80af29a knew by the id in its data, and later programs by the one in its headers.
func (u *upgrade) creditByCloudEvent() {
	msg := message.NewMessage("", []byte(`{"eventId":"inner","type":"WalletCredited","walletId":"w1","amount":7}`))
	msg.Metadata = message.Metadata{"ce_specversion": "1.0", "ce_id": "outer", "ce_source": "/a", "ce_type": "WalletCredited"}
	require.NoError(u.t, u.publisher.Publish("wallets", msg))
}

func (u *upgrade) order(s server, key string) (answer string) {
	testenv.Await(u.t, func() error {
		var status int
		if status, answer = call(u.t, "POST", s.url+"/orders", key, `{"walletId":"w1","amount":1}`); status != http.StatusCreated {
			return fmt.Errorf("%d: %s", status, answer)
		}
		return nil
	})
	return answer
}

func (u *upgrade) webhook(s server) {
	body, now := fmt.Sprintf(`{"orderId":%q,"status":"delivered"}`, u.delivered), fmt.Sprint(time.Now().Unix())
	signature := hmac.New(sha256.New, []byte("secret"))
	fmt.Fprintf(signature, "hook.%s.%s", now, body)
	request, err := http.NewRequestWithContext(u.t.Context(), "POST", s.url+"/webhooks/carrier", strings.NewReader(body))
	require.NoError(u.t, err)
	request.Header.Set("Webhook-Id", "hook")
	request.Header.Set("Webhook-Timestamp", now)
	request.Header.Set("Webhook-Signature", "v1,"+base64.StdEncoding.EncodeToString(signature.Sum(nil)))
	response, err := http.DefaultClient.Do(request)
	require.NoError(u.t, err)
	require.NoError(u.t, response.Body.Close())
	require.Equal(u.t, http.StatusOK, response.StatusCode)
}

// keyLog is the receipt provider and the carrier. It names a call by its path and its order.
type keyLog struct {
	sync.Mutex
	refused  string // a wallet
	refusals int
	keys     map[string]map[string]bool // by call
	accepted map[string]bool            // by call
}

func (l *keyLog) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var about struct{ OrderID, WalletID string }
	if json.NewDecoder(r.Body).Decode(&about) != nil { // The caller was killed.
		return
	}
	l.Lock()
	defer l.Unlock()
	call := r.URL.Path + " " + about.OrderID
	if l.keys[call] == nil {
		l.keys[call] = map[string]bool{}
	}
	l.keys[call][r.Header.Get("Idempotency-Key")] = true
	if about.WalletID == l.refused {
		w.Header().Set("Retry-After", "2")
		w.WriteHeader(http.StatusTooManyRequests)
		l.refusals++
		return
	}
	l.accepted[call] = true
	fmt.Fprint(w, `{"tracking":"T1"}`)
}

func (l *keyLog) refuse(wallet string) {
	l.Lock()
	defer l.Unlock()
	l.refused = wallet
}

func (l *keyLog) hasRefused() error {
	l.Lock()
	defer l.Unlock()
	if l.refusals == 0 {
		return errors.New("no call has been refused")
	}
	return nil
}
