package process_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/demo/edits"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

// sendOrders publishes n more orders, over fifteen wallets.
func (f *fleet) sendOrders(n int) {
	msgs := make([]*message.Message, n)
	for i := range msgs {
		wallet := fmt.Sprint("wal_", f.sent%15)
		msgs[i] = message.NewMessage(fmt.Sprint("evt_", f.sent),
			fmt.Appendf(nil, `{"type":"OrderPlaced","orderId":"ord_%d","walletId":%q,"amount":100}`, f.sent, wallet))
		msgs[i].Metadata[event.Key] = wallet
		f.sent++
	}
	testenv.Await(f.t, func() error { return f.broker.Publish("orders", msgs...) })
}

// rollOutAndBack replaces two replicas in turn, under load: with the edited build, the first one, and the edited one again.
func rollOutAndBack(t *testing.T, url string, edited edits.Build) {
	f := newFleet(t, url)
	f.alone = true
	f.extra = edits.Build{}.Module()
	replicas := []replica{f.start(), f.start()}
	for _, build := range []edits.Build{edited, nil, edited} {
		f.extra = build.Module()
		for i := range replicas {
			f.sendOrders(20)
			replicas[i].stop()
			replicas[i] = f.start()
			f.sendOrders(30)
			testenv.AwaitValue(t, f.db, f.sent, `SELECT count(DISTINCT subject) FROM entries WHERE consumer = 'write'`)
		}
	}
	testenv.Await(t, func() error {
		left := testenv.Value[string](t, f.db, `SELECT concat_ws(', ',
			(SELECT nullif(count(*), 0) || ' timers' FROM millrace_timers),
			(SELECT nullif(count(*), 0) || ' in the outbox' FROM millrace_outbox),
			(SELECT nullif(count(*), 0) || ' waiting' FROM millrace_waiting_messages WHERE key <> 'ticks'))`)
		books, err := edits.Audit(t.Context(), f.db)
		require.NoError(t, err)
		if left != "" || books != (edits.Books{Orders: int64(f.sent)}) {
			return fmt.Errorf("the books are %+v, and these are left: %s", books, left)
		}
		return nil
	})
	replicas[0].awaitStatusOf(t, 1, isDrained) // The copies have been through entries.post.
	for edit, work := range map[edits.Edit]string{
		edits.AddType:     `SELECT count(*) >= 100 FROM entries WHERE consumer = 'post' AND kind = 'rewarded'`,
		edits.AddConsumer: `SELECT count(*) >= 30 FROM entries WHERE consumer = 'count'`,
		edits.AddTopic:    `SELECT count(*) >= 30 FROM entries WHERE consumer = 'post' AND kind = 'rebated'`,
		edits.AddSchedule: `SELECT count(*) > 0 FROM entries WHERE consumer = 'sum'`,
	} {
		if edited[0] == edit {
			testenv.AwaitValue(t, f.db, true, work)
		}
	}
	books, err := edits.Audit(t.Context(), f.db)
	require.NoError(t, err)
	assert.Equal(t, edits.Books{Orders: int64(f.sent)}, books)
	assert.Empty(t, testenv.Value[string](t, f.db, `SELECT coalesce(string_agg(reason, '; '), '') FROM millrace_dead_letters`))
}

// Without TEST_LONG, the brokers other than sql:// get the edits all at once.
func TestEveryEditKeepsThePromiseThroughARolloutAndARollback(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	page, err := os.ReadFile("../../docs/changes.md")
	require.NoError(t, err)
	for _, broker := range []string{"sql", "apache-kafka", "rabbitmq"} {
		builds := map[string]edits.Build{"all": append(edits.Build{edits.AddType}, edits.All...)}
		for _, edit := range edits.All {
			require.Contains(t, strings.ToLower(string(page)), "| "+string(edit))
			if testenv.Long(broker == "sql", true) {
				builds[string(edit)] = edits.Build{edit}
			}
		}
		for name, build := range builds {
			t.Run(broker+"/"+name, func(t *testing.T) {
				t.Parallel()
				rollOutAndBack(t, testenv.URL(t, broker), build)
			})
		}
	}
}
