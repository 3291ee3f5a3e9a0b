package app_test

import (
	"fmt"
	"net/url"
	"syscall"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/sr"
	"github.com/twmb/franz-go/pkg/sr/srfake"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

const notFound = "The text was not found."

// buy publishes one purchase of 10 for each customer.
func (s *shop) buy(customers ...string) {
	for _, customer := range customers {
		body := fmt.Appendf(nil, `{"type":"Purchased","customer":%q,"amount":10}`, customer)
		testenv.Await(s.t, func() error {
			return s.broker.Publish("purchases", message.NewMessage(fmt.Sprint("evt_", s.sent), body))
		})
		s.sent++
	}
}

// sum runs the service until it has read all purchases.
func (s *shop) sum() {
	running := s.serve()
	s.awaitDrained("spending.sum")
	_, err := running.stop(syscall.SIGTERM)
	require.NoError(s.t, err)
}

func (s *shop) blanked() int {
	return testenv.Value[int](s.t, s.db, `SELECT count(*) FROM millrace_broker_messages WHERE body = ''`)
}

func TestOnlyTheTextAsAWholeIsErased(t *testing.T) {
	t.Parallel()
	s := newShop(t, "sql://")
	s.buy("ann@example.com", "joann@example.com", "ann@example.com.au", "jo.ann@example.com", "o'ann@example.com", "cus_1", "cus_12")
	s.sum()

	report := s.run("", "erase", "ann@example.com")
	require.Equal(t, 1, s.blanked())
	assert.Regexp(t, `Unsure in consumed messages on sql://: 3 \(.*\*\.au.*jo\.\*.*o'\*\)`, report)
	assert.NotContains(t, s.run("", "erase", "ann@example.com"), notFound)

	s.run("", "erase", "cus_1")
	assert.Regexp(t, `(?s)longer word.*`+notFound, s.run("", "erase", "cus_1"))
	assert.Equal(t, 2, s.blanked())

	s.run("", "erase", "--also-unsure", "ann@example.com")
	assert.Equal(t, "cus_12 joann@example.com", testenv.Value[string](t, s.db, `
		SELECT string_agg(convert_from(body, 'UTF8')::json->>'customer', ' ' ORDER BY position DESC) FROM millrace_broker_messages WHERE body <> ''`))
}

func TestWhatAConsumerHasYetToReadIsNotErased(t *testing.T) {
	t.Parallel()
	s := newShop(t, "sql://")
	s.buy("ann@example.com", "ann@example.com")
	for _, flags := range [][]string{{}, {"--also-unread"}} {
		report := s.run("", append([]string{"erase", "ann@example.com"}, flags...)...)
		require.Zero(t, s.blanked(), "its consumer has never run")
		assert.Contains(t, report, "Left in unread messages on sql://: 2")
	}

	s.sum()
	report := s.with("TEST_LAUNCH=2020-01-01T00:00:00Z").run("", "erase", "ann@example.com")
	assert.Contains(t, report, "Left in unread messages on sql://: 2", "this build has a second consumer")

	s.run(`{"eventId":"1","type":"Purchased","customer":"bob@example.com"}`, "publish", "unread")
	assert.Contains(t, s.run("", "erase", "bob@example.com"), "Left in topics on sql:// that have no consumer: 1 (")
	require.Zero(t, s.blanked())
	s.run("", "erase", "--also-unread", "bob@example.com")
	assert.Equal(t, 1, s.blanked())
}

func TestAnEncodedTextIsErasedFromAnAnswer(t *testing.T) {
	t.Parallel()
	s := newShop(t, "sql://")
	for _, email := range []string{"ann@example.com", "joann@example.com"} {
		testenv.Exec(t, s.db, `INSERT INTO millrace_idempotency_keys (key, fingerprint, status, headers, body) VALUES (md5($1), '', 201, $1::text::json, '')`,
			`{"Location":["/users/`+url.QueryEscape(email)+`"]}`)
	}
	assert.Contains(t, s.run("", "erase", "ann@example.com"), "Erased from stored HTTP answers: 1.")
	assert.Contains(t, testenv.Value[string](t, s.db, `SELECT headers FROM millrace_idempotency_keys WHERE status = 201`), "joann")
}

func TestABinaryBodyIsErasedOnlyIfItsFormatOpensIt(t *testing.T) {
	t.Parallel()
	s := newShop(t, "sql://")
	registry := srfake.New()
	t.Cleanup(registry.Close)
	registry.SeedSchema(s.setting("TOPIC_PREFIX")+"purchases-value", 1, 1, sr.Schema{Schema: `{"type":"record","name":"Purchased",
		"fields":[{"name":"eventId","type":"string"},{"name":"customer","type":"string"},{"name":"amount","type":"long"}]}`})
	withoutFormat := s.shell
	s.shell = s.with("TOPIC_FORMATS=purchases=confluent", "SCHEMA_REGISTRY_URL="+registry.URL())
	// In Avro, the amount 25 follows the customer as the byte "2".
	s.run(`{"eventId":"1","type":"Purchased","customer":"cus_1","amount":25}
		{"eventId":"2","type":"Purchased","customer":"cus_12","amount":1}`, "publish", "purchases")
	s.sum()

	assert.Contains(t, withoutFormat.run("", "erase", "cus_1"), "Unsure in consumed messages on sql://: 2")
	require.Zero(t, s.blanked())
	report := withoutFormat.fail("", "erase", "nobody@example.com")
	assert.Contains(t, report, "Not searched in consumed messages on sql://: 2")
	assert.NotContains(t, report, notFound)

	assert.Contains(t, s.run("", "erase", "nobody@example.com"), notFound)
	s.run("", "erase", "cus_1")
	assert.Equal(t, "{1}", testenv.Value[string](t, s.db, `SELECT array_agg(position) FROM millrace_broker_messages WHERE body = ''`))
}

func TestErasingRefusesUnlessItCanSearch(t *testing.T) {
	t.Parallel()
	s := newShop(t, "sql://")
	s.buy("ann@example.com")
	s.sum()
	for setting, cause := range map[string]string{
		"PREVIOUS_BROKER_URL=kafka://" + embedded.FreeAddr(): "nothing was erased",
		"BROKER_URL=":         "BROKER_URL is not set",
		"TOPIC_PREFIX=other.": "belongs to the environment",
	} {
		assert.Contains(t, s.with(setting).fail("", "erase", "ann@example.com"), cause)
		require.Zero(t, s.blanked())
	}
}

func init() {
	programs["undeclared"] = func() handlers.Module {
		m := signUpsModule()
		m.Emits = nil
		return m
	}
}

func TestErasingSearchesWhereAModuleWithNoEmitsMayHaveSent(t *testing.T) {
	t.Parallel()
	s, db := newShell(t, testenv.URL(t, "kafka"))
	s = s.with("TEST_MODULE=undeclared")
	s.serve()
	s.run(`{"eventId":"1","type":"SignedUp","email":"ada@example.com"}`, "publish", "sign-ups")
	testenv.AwaitValue(t, db, true, `SELECT EXISTS (TABLE processed_messages)`)
	s.awaitDrained("take")
	assert.Contains(t, s.run("", "erase", "--dry-run", "ada@example.com"), "welcomes partition")
	assert.NotContains(t, s.run("", "erase", "--dry-run", "--topic", "sign-ups", "ada@example.com"), "welcomes partition")
	assert.Contains(t, s.run("", "erase", "bob@example.com"), notFound)
}

func TestErasingFailsWhileAQueueHoldsWhatItCannotSearch(t *testing.T) {
	t.Parallel()
	s := newShop(t, testenv.URL(t, "rabbitmq"))
	s.sum()
	s.buy("ann@example.com")
	s.awaitBacklog(1)
	assert.Contains(t, s.fail("", "erase", "ann@example.com"), "(spending.sum)")
}

func (s *shop) awaitBacklog(want int64) {
	testenv.Await(s.t, func() error {
		backlog, err := s.broker.Backlog(s.t.Context(), "purchases", s.setting("SERVICE_NAME")+".spending.sum")
		if err == nil && backlog != want {
			err = fmt.Errorf("the backlog is %d", backlog)
		}
		return err
	})
}

func TestAnErasedPersonStaysAwayAfterARebuild(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"sql", "apache-kafka"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newShop(t, testenv.URL(t, name))
			totals := func() string {
				return testenv.Value[string](t, s.db, `SELECT string_agg(customer || ' ' || total, ', ' ORDER BY customer) FROM spending`)
			}
			s.buy("ann@example.com", "joann@example.com", "ann@example.com", "joann@example.com")
			s.sum()
			s.run("", "erase", "--dry-run", "joann@example.com")

			testenv.Exec(t, s.db, `DELETE FROM spending WHERE customer = 'ann@example.com'`)
			report := s.run("", "erase", "ann@example.com")
			assert.Contains(t, s.fail("", "rebuild", "spending.sum"), "--without-erased")
			assert.Contains(t, report, "--without-erased")
			assert.Equal(t, "joann@example.com 20", totals())
			s.run("", "rebuild", "spending.sum", "--without-erased")
			assert.Equal(t, "joann@example.com 20", totals())

			s.buy("ann@example.com") // What she does afterwards counts.
			s.sum()
			s.run("", "rebuild", "spending.sum", "--without-erased")
			assert.Equal(t, "ann@example.com 10, joann@example.com 20", totals())
		})
	}
}
