package app_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/protobuf/proto"

	"example.com/millrace/app"
	"example.com/millrace/handlers"
	"example.com/millrace/handlers/orders"
	"example.com/millrace/handlers/payments"
	"example.com/millrace/handlers/shipping"
	"example.com/millrace/internal/demo"
	"example.com/millrace/internal/testenv"
)

// sample has the modules and commands of main.go, which no test can import.
func sample() app.Config {
	return app.Config{
		Modules:  []handlers.Module{orders.Module(), payments.Configured(), shipping.Module()},
		Commands: []app.Command{{Name: "demo", Grammar: &demo.Command{}}},
	}
}

func call(t *testing.T, method, url, key, body string) (status int, answer string) {
	request, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	if !assert.NoError(t, err) {
		return 0, ""
	}
	request.Header.Set("Idempotency-Key", key)
	response, err := http.DefaultClient.Do(request)
	if !assert.NoError(t, err) {
		return 0, ""
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(text)
}

func TestTwentyRacingPostsMakeOneOrder(t *testing.T) {
	testenv.Slow(t)
	testenv.EachBroker(t, func(t *testing.T, url string) {
		s, db := newShell(t, url)
		replicas := []server{s.serve(), s.serve()}
		status, _ := call(t, "POST", replicas[0].url+"/wallets/wal_1/credits", "credit", `{"amount":10000}`)
		require.Equal(t, http.StatusCreated, status)

		var racers sync.WaitGroup
		answers := make([]string, 20)
		for i := range answers {
			racers.Go(func() {
				// Both of these answers tell a client to ask again.
				for status := http.StatusConflict; status == http.StatusConflict || status == http.StatusServiceUnavailable; {
					status, answers[i] = call(t, "POST", replicas[i%2].url+"/orders", "order", `{"walletId":"wal_1","amount":2500}`)
				}
			})
		}
		racers.Wait()
		testenv.AwaitValue(t, db, "paid", `SELECT string_agg(status, ' ') FROM orders`)
		id := testenv.Value[string](t, db, `SELECT id FROM orders`)
		for _, answer := range answers {
			assert.JSONEq(t, `{"id":"`+id+`","walletId":"wal_1","amount":2500,"status":"pending"}`, answer)
		}
		for path, want := range map[string]string{"/orders/" + id: `"paid"`, "/wallets/wal_1": `"balance":7500`, "/orders/x": "404", "/wallets/%00": "400"} {
			_, answer := call(t, "GET", replicas[1].url+path, "", "")
			assert.Contains(t, answer, want)
		}
		log, err := replicas[0].stop(syscall.SIGTERM)
		require.NoError(t, err)
		assert.NotRegexp(t, `wal_1|postgres://|guest`, log)
	})
}

func TestOrdersSentTwiceAreChargedOnceThroughThreeKills(t *testing.T) {
	testenv.Slow(t)
	testenv.EachClient(t, func(t *testing.T, url string) {
		if strings.HasPrefix(url, "kafka") && !strings.Contains(url, "instance_id") {
			url = testenv.WithOption(url, "instance_id=only") // or each restart waits for the last session to time out
		}
		s, db := newShell(t, url)
		s.run("", "migrate")
		testenv.Exec(t, db, `INSERT INTO wallets SELECT 'wal_' || n, 1000 FROM generate_series(0, 99) n`)
		running := s.serve()
		apache := strings.HasSuffix(t.Name(), "apache-kafka") // There, Apache's console producer sends the orders.
		perRound := testenv.Long(200, 1000)
		orders := 3 * perRound
		for round := range 3 {
			var lines strings.Builder
			for n := round * perRound; n < (round+1)*perRound; n++ {
				for _, id := range []string{"", []string{"", "", "_retry"}[n%3]} {
					if apache {
						fmt.Fprintf(&lines, "wal_%d\t", n%100)
					}
					fmt.Fprintf(&lines, `{"eventId":"evt_%d%s","type":"OrderPlaced","orderId":"ord_%[1]d","walletId":"wal_%[3]d","amount":7}`+"\n", n, id, n%100)
				}
			}
			var sending sync.WaitGroup
			publish := s.command("publish", "orders", "--key-field", "walletId")
			if apache {
				topic := strings.TrimPrefix(s.env[3], "TOPIC_PREFIX=") + "orders"
				publish = kafkaTool(t, url, "kafka-console-producer.sh", "--topic", topic, "--property", "parse.key=true")
			}
			publish.Stdin = strings.NewReader(lines.String())
			sending.Go(func() { assert.NoError(t, publish.Run()) })
			testenv.AwaitValue(t, db, true, `SELECT count(*) > $1 FROM payments`, round*perRound)
			_, _ = running.stop(os.Kill)
			running = s.serve()
			sending.Wait()
		}

		// orders.settle has a marker for each PaymentCharged id that reached the broker.
		const settled = `SELECT count(*) FROM processed_messages WHERE consumer = 'orders.settle'`
		testenv.AwaitValue(t, db, true, `SELECT (`+settled+`) >= $1 AND NOT EXISTS (TABLE millrace_outbox)`, orders)
		testenv.Await(t, func() error {
			if status := s.run("", "status", "--json"); regexp.MustCompile(`"messages":[^0]`).MatchString(status) {
				return fmt.Errorf("not drained: %s", status)
			}
			return nil
		})
		want := fmt.Sprintf("%d payments, %[1]d orders, %[1]d events, balances {%d}, 0 parked", orders, 1000-7*orders/100)
		assert.Equal(t, want, testenv.Value[string](t, db, `
			SELECT format('%s payments, %s orders, %s events, balances %s, %s parked', payments, orders, (`+settled+`),
				(SELECT array_agg(DISTINCT balance) FROM wallets), (SELECT count(*) FROM millrace_dead_letters))
			FROM (SELECT count(*) AS payments, count(DISTINCT order_id) AS orders FROM payments) counted`))
	})
}

func TestAnOperatorInATerminal(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s, db := newShell(t, "sql://")
	assert.Contains(t, s.fail("", "status"), "run migrate")
	s.run(`{"eventId":"full","type":"WalletCredited","walletId":"w","amount":9223372036854775807}
		{"eventId":"more","type":"WalletCredited","walletId":"w","amount":1}
		{"eventId":"\u001b[2J","type":"WalletCredited","walletId":"w","amount":-1}`, "publish", "wallets", "--key-field", "walletId")
	assert.Regexp(t, `payments.credit +3 +0 `, s.run("", "status"))
	s.serve()
	testenv.AwaitValue(t, db, 2, `SELECT count(*) FROM millrace_dead_letters`)

	assert.Regexp(t, `^applied +payments.credit`, s.run("", "lookup", "full"))
	assert.Regexp(t, `^parked +payments.credit.*cannot hold`, s.run("", "lookup", "more"))
	assert.Contains(t, s.run("", "dead-letters", "list"), `\x1b[2J`)
	assert.NotContains(t, s.run("", "dead-letters", "show", "2"), "\x1b")
	var letters []struct{ MessageID string }
	require.NoError(t, json.Unmarshal([]byte(s.run("", "dead-letters", "list", "--json")), &letters))
	assert.Equal(t, "more", letters[0].MessageID)

	testenv.Exec(t, db, `UPDATE wallets SET balance = 0`)
	assert.Regexp(t, `1 +applied.*\n2 +failed.*amount`, s.fail("", "dead-letters", "replay", "--consumer", "payments.credit"))
	assert.Contains(t, s.fail("", "dead-letters", "replay", "1"), "no such dead letter")
	assert.Regexp(t, `\n1 +payments.credit .*amount`, s.run("", "dead-letters", "causes"))
	assert.Contains(t, s.run("", "dead-letters", "list", "--cause", "amount"), "payments.credit")
	assert.JSONEq(t, `[]`, s.run("", "dead-letters", "discard", "--cause", "another", "--json"))
	assert.JSONEq(t, `[{"id":2,"outcome":"discarded"}]`, s.run("", "dead-letters", "discard", "--cause", "amount", "--json"))
	assert.Contains(t, s.fail("", "dead-letters", "discard", "2"), "2 was discarded at")
	assert.Regexp(t, `discard +all dead letters with the cause “amount” +finished, 1 discarded`, s.run("", "actions"))
	assert.Equal(t, 1, testenv.Value[int](t, db, `SELECT balance + (SELECT count(*) FROM millrace_dead_letters) FROM wallets`))
}

// Orders and payments run as two services here. One publishes to Kafka, the other to RabbitMQ.
func TestOneTraceCrossesBothBrokers(t *testing.T) {
	t.Parallel()
	kafka, rabbit := testenv.URL(t, "kafka"), testenv.URL(t, "rabbitmq")
	var traces sync.Map // span name to trace id, and "span attribute" to its value
	endpoint := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var export collector.ExportTraceServiceRequest
		body, _ := io.ReadAll(r.Body)
		assert.NoError(t, proto.Unmarshal(body, &export))
		for _, span := range export.GetResourceSpans()[0].GetScopeSpans()[0].GetSpans() {
			traces.Store(span.GetName(), string(span.GetTraceId()))
			for _, attribute := range span.GetAttributes() {
				traces.Store(span.GetName()+" "+attribute.GetKey(), attribute.GetValue().GetStringValue())
			}
		}
	}))
	defer endpoint.Close()

	common := []string{"OTEL_EXPORTER_OTLP_ENDPOINT=" + endpoint.URL, "TOPIC_PREFIX=" + testenv.Name() + "."}
	orders, db := newShell(t, kafka)
	payments, _ := newShell(t, rabbit)
	orders.with(append(common, "BROKER_URL="+rabbit)...).run("", "publish", "payments") // which makes its queue there
	servers := []server{
		orders.with(append(common, "PREVIOUS_BROKER_URL="+rabbit, "CONSUMERS=orders.settle")...).serve(),
		payments.with(append(common, "PREVIOUS_BROKER_URL="+kafka, "CONSUMERS=payments.charge")...).serve(),
	}
	call(t, "POST", servers[0].url+"/orders", "order", `{"walletId":"wal_1","amount":1}`)
	testenv.AwaitValue(t, db, "declined", `SELECT status FROM orders`)
	for _, s := range servers {
		_, err := s.stop(syscall.SIGTERM) // which exports the last spans
		require.NoError(t, err)
	}

	first, found := traces.Load("POST /orders")
	require.True(t, found)
	flow, _ := traces.Load("POST /orders messaging.message.conversation_id")
	assert.Regexp(t, "^cor_", flow)
	for _, name := range []string{"payments.charge", "orders.settle"} {
		id, _ := traces.Load(name)
		assert.Equal(t, first, id, name)
		got, _ := traces.Load(name + " messaging.message.conversation_id")
		assert.Equal(t, flow, got, name)
	}
	for name, want := range map[string]string{
		"POST /orders http.route": "/orders", "payments.charge messaging.destination.name": "orders",
	} {
		got, _ := traces.Load(name)
		assert.Equal(t, want, got, name)
	}
}

func TestTheRunbookFollowsOneOrder(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s, db := newShell(t, "sql://")
	running := s.serve()
	order := func(key, correlationID string) string {
		request, err := http.NewRequestWithContext(t.Context(), "POST", running.url+"/orders", strings.NewReader(`{"walletId":"wal_1","amount":1}`))
		require.NoError(t, err)
		request.Header = http.Header{"Idempotency-Key": {key}, "X-Correlation-Id": {correlationID}}
		response, err := http.DefaultClient.Do(request)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		testenv.AwaitValue(t, db, false, `SELECT bool_or(status = 'pending') FROM orders`)
		return response.Header.Get("X-Correlation-ID")
	}
	assert.Equal(t, "ticket-7", order("first", "ticket-7"))
	given := order("second", "")
	assert.Regexp(t, `^cor_\w{32}$`, given)
	assert.Equal(t, given, order("second", ""))

	flow := func(id string) string {
		return fmt.Sprintf(`applied +payments.charge .*key wal_1, correlation id %s\napplied +orders.settle .*correlation id %[1]s\n`, id)
	}
	assert.Regexp(t, "^"+flow("ticket-7")+flow(given)+flow("ticket-7")+"$", s.followDocs("runbook.md", "What became of this event?"))
}
