package process_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/provider"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

// bank takes 300 ms for a call, and refuses one if it has accepted 50 in the last second.
type bank struct {
	*fleet
	mu       sync.Mutex
	accepted []time.Time
	topics   []string // of those calls
	refused  int
}

func newBank(t testing.TB, brokerURL string, rate handlers.Rate) *bank {
	b := &bank{fleet: newFleet(t, brokerURL)}
	server := httptest.NewServer(b)
	t.Cleanup(server.Close)
	b.settings.DatabasePool = 28
	for _, topic := range []string{"refunds", "charges"} {
		b.extra.Consumers = append(b.extra.Consumers, handlers.External(topic, topic, func(ctx context.Context, key string, e Counted) error {
			_, err := provider.Post(ctx, provider.Provider{Name: "the bank", URL: server.URL + "/" + topic}, key, e)
			return err
		}).With(handlers.Options{Rate: rate}))
	}
	return b
}

func (b *bank) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	b.mu.Lock()
	if n := len(b.accepted); n >= 50 && time.Since(b.accepted[n-50]) < time.Second {
		b.refused++
		b.mu.Unlock()
		w.WriteHeader(http.StatusTooManyRequests)
		return
	}
	b.accepted = append(b.accepted, time.Now())
	b.topics = append(b.topics, r.URL.Path[1:])
	b.mu.Unlock()
	time.Sleep(300 * time.Millisecond)
}

func (b *bank) publish(topic string, n int) {
	msgs := make([]*message.Message, n)
	for i := range msgs {
		msgs[i] = message.NewMessage(fmt.Sprint(topic, i), []byte(`{"type":"Counted","key":"k"}`))
		msgs[i].Metadata[event.Key] = fmt.Sprint(i)
	}
	require.NoError(b.t, b.broker.Publish(topic, msgs...))
}

func (b *bank) awaitDone(consumer string, n int) {
	testenv.AwaitValue(b.t, b.db, true, `SELECT count(*) >= $2 FROM processed_messages WHERE consumer = $1`, consumer, n)
}

func TestReplicasAndConsumersShareARateInTurns(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	b := newBank(t, "sql://", handlers.Rate{Name: "bank", PerSecond: 40})
	testenv.Exec(t, b.db, `
		CREATE SEQUENCE turns;
		CREATE FUNCTION count_turn() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM nextval(''turns''); RETURN NULL; END';
		CREATE TRIGGER count_turn AFTER UPDATE ON millrace_rates FOR EACH ROW EXECUTE FUNCTION count_turn()`)
	for _, consumer := range []string{"refunds", "charges"} {
		b.settings.Consumers = []string{consumer}
		b.start()
	}
	started := time.Now()
	b.publish("refunds", 300)
	b.awaitDone("refunds", 20)
	b.publish("charges", 60)
	b.awaitDone("charges", 60)
	b.awaitDone("refunds", 300)

	assert.GreaterOrEqual(t, time.Since(started), 360*time.Second/40)
	assert.Less(t, testenv.Value[int](t, b.db, `SELECT last_value FROM turns`), 360/4, "there is no write for each call")
	b.mu.Lock()
	defer b.mu.Unlock()
	fromFirstCharge := b.topics[slices.Index(b.topics, "charges"):]
	assert.NotContains(t, fromFirstCharge[min(200, len(fromFirstCharge)):], "charges", "they waited behind the refunds")
}

func TestCallsThatWaitForTheirRateDoNotHoldUpAShutdown(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	b := newBank(t, "sql://", handlers.Rate{Name: "bank", PerSecond: 1.0 / 3600})
	r := b.start()
	b.publish("charges", 5)
	b.awaitDone("charges", 1)
	r.stop()
	assert.Equal(t, 1, testenv.Value[int](t, b.db, `SELECT count(*) FROM processed_messages`))
	assert.Zero(t, testenv.Value[int](t, b.db, `SELECT (SELECT count(*) FROM millrace_dead_letters) + (SELECT count(*) FROM millrace_provider_calls)`))
}

// BenchmarkProvider has two replicas work through 1,500 refunds, and 100 live charges that come meanwhile.
func BenchmarkProvider(b *testing.B) {
	for _, broker := range []string{"apache-kafka", "rabbitmq"} {
		for name, rate := range map[string]handlers.Rate{"rate": {Name: "bank", PerSecond: 50}, "none": {}} {
			b.Run(broker+"/"+name, func(b *testing.B) {
				bank := newBank(b, testenv.URL(b, broker), rate)
				bank.start()
				bank.start()
				bank.publish("refunds", 1500)
				bank.awaitDone("refunds", 500)
				started := time.Now()
				bank.publish("charges", 100)
				bank.awaitDone("charges", 100)
				b.ReportMetric(time.Since(started).Seconds(), "s/charges")
				bank.awaitDone("refunds", 1500)
				bank.mu.Lock()
				defer bank.mu.Unlock()
				calls := float64(len(bank.accepted))
				b.ReportMetric(calls/bank.accepted[len(bank.accepted)-1].Sub(bank.accepted[0]).Seconds(), "calls/s")
				b.ReportMetric(100*float64(bank.refused)/calls, "%refused")
			})
		}
	}
}
