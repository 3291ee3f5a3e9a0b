package app_test

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub"
	"example.com/millrace/pubsub/event"
)

// Purchased is a customer's nth purchase.
type Purchased struct {
	Customer string `json:"customer"`
	N        int64  `json:"n"`
	Amount   int64  `json:"amount"`
}

func (e Purchased) Validate() error { return handlers.CheckID("customer", e.Customer) }

type Refunded struct{ Purchased }

// addPurchase also notes whether each purchase has come right after the one before.
func addPurchase(ctx context.Context, tx *handlers.Tx, e Purchased) error {
	if e.N == 3 && os.Getenv("TEST_STALL") != "" {
		return handlers.Outage(errors.New("it waits to be killed"))
	}
	_, err := tx.ExecContext(ctx, `
		INSERT INTO spending AS s VALUES ($1, $2, $3::bigint, $3 = 0) ON CONFLICT (customer)
		DO UPDATE SET total = s.total + $2, last = $3, in_order = s.in_order AND $3 = s.last + 1`, e.Customer, e.Amount, e.N)
	return err
}

func addRefund(ctx context.Context, tx *handlers.Tx, e Refunded) error {
	_, err := tx.ExecContext(ctx, `UPDATE spending SET total = total - $2 WHERE customer = $1`, e.Customer, e.Amount)
	return err
}

func thankCustomer(ctx context.Context, tx *handlers.Tx, e Purchased) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO thanks VALUES ($1)`, e.Customer)
	return err
}

func getTotal(ctx context.Context, db handlers.SQL, _ *http.Request) (total int64, err error) {
	if err := db.QueryRowContext(ctx, `SELECT coalesce(sum(total), 0) FROM spending`).Scan(&total); err != nil {
		return 0, err
	}
	if caughtUp, err := handlers.CaughtUp(ctx, db, "spending.sum"); err != nil || !caughtUp {
		return 0, cmp.Or(err, handlers.Problem(http.StatusServiceUnavailable, "The totals are being rebuilt."))
	}
	return total, nil
}

// spendingModule is the read model of docs/history.md.
func spendingModule() handlers.Module {
	reset := func(ctx context.Context, tx *handlers.Tx) error {
		_, err := tx.ExecContext(ctx, `TRUNCATE spending`)
		return err
	}
	sum := handlers.Group("spending.sum", "purchases", handlers.On(addPurchase), handlers.On(addRefund)).
		With(handlers.Options{Reset: reset, SharedTx: true})
	if os.Getenv("TEST_WITHOUT_REFUNDS") != "" {
		sum = handlers.Group("spending.sum", "purchases", handlers.On(addPurchase)).With(handlers.Options{IgnoreOthers: true})
	}
	m := handlers.Module{
		Name: "spending",
		Migrations: fstest.MapFS{"migrations/001_spending.sql": {Data: []byte(`-- +goose Up
			CREATE TABLE spending (customer text PRIMARY KEY, total bigint, last bigint, in_order boolean);
			CREATE TABLE thanks (customer text);`)}},
		Consumers: []handlers.Consumer{sum},
		Routes:    []handlers.Route{handlers.Get("/total", getTotal)},
	}
	if launch, err := time.Parse(time.RFC3339, os.Getenv("TEST_LAUNCH")); err == nil {
		thank := handlers.Plain("thanks.send", "purchases", thankCustomer).With(handlers.Options{StartAt: launch, IgnoreOthers: true})
		m.Consumers = append(m.Consumers, thank)
	}
	return m
}

func init() { programs["spending"] = spendingModule }

// shop publishes purchases, and keeps their sum by itself.
type shop struct {
	shell
	db          *sql.DB
	broker      *pubsub.Broker
	sent, total int64
}

func newShop(t testing.TB, brokerURL string) *shop {
	s, db := newShell(t, brokerURL)
	broker, err := pubsub.Open(pubsub.Config{URL: brokerURL, TopicPrefix: s.setting("TOPIC_PREFIX"), DB: db})
	require.NoError(t, err)
	t.Cleanup(func() { broker.Close() })
	s = s.with("TEST_MODULE=spending")
	s.run("", "migrate")
	require.NoError(t, broker.Declare(t.Context(), "purchases", ""))
	return &shop{shell: s, db: db, broker: broker}
}

// sell publishes purchases of a thousand customers. Every hundredth is sent twice.
func (s *shop) sell(count int64) {
	for end := s.sent + count; s.sent < end; {
		var msgs []*message.Message
		for ; s.sent < end && len(msgs) < 900; s.sent++ {
			customer, amount := fmt.Sprint("cus_", s.sent%1000), 1+s.sent%97
			msg := message.NewMessage(fmt.Sprint("evt_", s.sent),
				fmt.Appendf(nil, `{"type":"Purchased","customer":%q,"n":%d,"amount":%d}`, customer, s.sent/1000, amount))
			msg.Metadata[event.Key] = customer
			if msgs = append(msgs, msg); s.sent%100 == 0 {
				msgs = append(msgs, msg.Copy())
			}
			s.total += amount
		}
		testenv.Await(s.t, func() error { return s.broker.Publish("purchases", msgs...) })
	}
}

func (s *shop) awaitTotal() {
	s.t.Helper()
	testenv.AwaitValue(s.t, s.db, fmt.Sprint(s.total, " in order"), `
		SELECT coalesce(sum(total) || CASE WHEN bool_and(in_order) THEN ' in order' END, '') FROM spending`)
}

func (s *shop) pruneMarkers() {
	_, err := idempotency.Prune(s.t.Context(), s.db, 0)
	require.NoError(s.t, err)
	require.Zero(s.t, testenv.Value[int](s.t, s.db, `SELECT count(*) FROM processed_messages`))
}

func TestTheStepsForReadingATopicAgain(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s := newShop(t, "sql://")
	earlier := s.with("TEST_WITHOUT_REFUNDS=1").serve()
	s.sell(10)
	s.run(`{"eventId":"r1","type":"Refunded","customer":"cus_9","amount":4}`, "publish", "purchases", "--key-field", "customer")
	s.awaitDrained("spending")
	s.awaitTotal()
	_, err := earlier.stop(syscall.SIGTERM)
	require.NoError(t, err)

	s.shell = s.with("TEST_LAUNCH=" + time.Now().Format(time.RFC3339Nano))
	running := s.serve()
	s.sell(3)
	s.awaitTotal()
	s.awaitDrained("spending")
	testenv.AwaitValue(t, s.db, "cus_10 cus_11 cus_12", `SELECT coalesce(string_agg(customer, ' ' ORDER BY customer), '') FROM thanks`)

	assert.Contains(t, s.followDocs("history.md", "Apply what was missed"), "1 applied, 14 applied already.")
	s.total -= 4
	s.awaitTotal()

	testenv.Exec(t, s.db, `UPDATE spending SET total = 0`)
	assert.Contains(t, s.followDocs("history.md", "Rebuild a read model"), "Rebuilt the consumer spending.sum: 14 applied, 1 applied already.")
	_, answer := call(t, "GET", running.url+"/total", "", "")
	assert.Equal(t, fmt.Sprintln(s.total), answer)

	for arguments, cause := range map[string]string{
		"reprocess spending.sum --since yesterday":            "neither a time",
		"reprocess spending.sum --since 2999-01-01T00:00:00Z": "in the future",
		"reprocess spending.sum":                              "--since",
		"rebuild nobody":                                      "no consumer",
	} {
		assert.Contains(t, s.fail("", strings.Fields(arguments)...), cause)
	}
}

func TestARebuildUnderLoadThroughKillsEqualsAnIndependentSum(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	for _, name := range []string{"apache-kafka", "sql"} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, testenv.URL(t, name))
			replicas := []server{s.serve(), s.serve()}
			s.sell(testenv.Long[int64](6000, 200_000))
			s.awaitTotal()
			s.awaitDrained("spending")
			s.pruneMarkers()
			testenv.Exec(t, s.db, `UPDATE spending SET total = total + 1`)

			selling, stopSelling := context.WithCancel(t.Context())
			var load sync.WaitGroup
			defer load.Wait()
			defer stopSelling()
			load.Go(func() {
				for pause.For(selling, 100*time.Millisecond) {
					s.sell(testenv.Long[int64](3, 30))
				}
			})
			const underWay = `SELECT EXISTS (SELECT 1 FROM processed_messages, millrace_consumer_rebuilds WHERE processed_at > reset_at AND reset_at > $1)`
			killed := s.with("TEST_STALL=1").command("rebuild", "spending.sum")
			require.NoError(t, killed.Start())
			testenv.AwaitValue(t, s.db, true, underWay, time.Time{})
			require.NoError(t, killed.Process.Kill())
			require.Error(t, killed.Wait())
			status, _ := call(t, "GET", replicas[0].url+"/total", "", "")
			assert.Equal(t, http.StatusServiceUnavailable, status)

			again, since := s.command("rebuild", "spending.sum"), time.Now()
			require.NoError(t, again.Start())
			testenv.AwaitValue(t, s.db, true, underWay, since)
			_, _ = replicas[1].stop(os.Kill)
			s.serve()
			require.NoError(t, again.Wait())
			status, _ = call(t, "GET", replicas[0].url+"/total", "", "")
			assert.Equal(t, http.StatusOK, status)

			stopSelling()
			load.Wait()
			s.awaitDrained("spending")
			s.awaitTotal()
			assert.Zero(t, testenv.Value[int](t, s.db, `SELECT count(*) FROM millrace_dead_letters`))
		})
	}
}

// BenchmarkRebuild drains a topic, and then rebuilds from it: with the markers, and with them pruned.
func BenchmarkRebuild(b *testing.B) {
	for _, name := range []string{"apache-kafka", "sql"} {
		for _, events := range []int64{20_000, 200_000} {
			b.Run(fmt.Sprint(name, "/", events), func(b *testing.B) {
				s := newShop(b, testenv.URL(b, name))
				s.sell(events)
				// Both are timed by their markers, from the first to the last.
				report := func(unit string) {
					s.awaitTotal()
					b.ReportMetric(testenv.Value[float64](b, s.db, `
						SELECT count(*) / extract(epoch FROM max(processed_at) - min(processed_at)) FROM processed_messages`), unit)
				}
				running := s.serve()
				report("drained/s")
				s.awaitDrained("spending")
				b.ReportMetric(peakMemory(b, s.command("rebuild", "spending.sum")), "peak-MB")
				report("rebuilt/s")
				s.pruneMarkers()
				s.run("", "rebuild", "spending.sum")
				report("rebuilt-pruned/s")
				_, err := running.stop(syscall.SIGTERM)
				require.NoError(b, err)
			})
		}
	}
}

// peakMemory runs a command, and returns its largest resident set in MB. The figure that wait gives may be its parent's.
func peakMemory(b *testing.B, cmd *exec.Cmd) (peak float64) {
	require.NoError(b, cmd.Start())
	for pause.For(b.Context(), 50*time.Millisecond) {
		status, _ := os.ReadFile(fmt.Sprint("/proc/", cmd.Process.Pid, "/status"))
		_, rest, running := strings.Cut(string(status), "VmHWM:")
		if !running {
			break
		}
		_, _ = fmt.Sscan(rest, &peak)
	}
	require.NoError(b, cmd.Wait())
	return peak / 1024
}
