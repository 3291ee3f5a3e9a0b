package app_test

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
)

type demoRun struct {
	Mode, Fault, Verdict          string
	Orders, Doubled, Lost, Faults int
}

func (s shell) demo(args ...string) []demoRun {
	s.t.Helper()
	var result struct{ Runs []demoRun }
	require.NoError(s.t, json.Unmarshal([]byte(s.run("", append([]string{"demo", "--json"}, args...)...)), &result))
	return result.Runs
}

var allBrokers = []string{"kafka", "apache-kafka", "rabbitmq", "sql"}

// eachBrokerInTurn is for tests that start many processes. It uses the named brokers, or in a long run all.
func eachBrokerInTurn(t *testing.T, names []string, test func(t *testing.T, name string)) {
	testenv.Slow(t)
	for _, name := range testenv.Long(names, allBrokers) {
		t.Run(name, func(t *testing.T) {
			testenv.URL(t, name) // skips if it is not installed
			test(t, name)
		})
	}
}

func TestTheDemoDoublesOneSideAndLeavesNothingOnGivenServers(t *testing.T) {
	eachBrokerInTurn(t, allBrokers, func(t *testing.T, name string) {
		s, db := newShell(t, "")
		runs := s.demo("--broker", testenv.URL(t, name))
		assert.Positive(t, runs[0].Doubled)
		assert.Equal(t, demoRun{Mode: "idempotent", Fault: "mixed", Verdict: "correct", Orders: 200}, runs[1])
		assert.Zero(t, testenv.Value[int](t, db, `SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'demo\_%'`))
	})
}

func TestTheDemoRunsOnWatermillsOwnClient(t *testing.T) {
	assert.Contains(t, shell{t: t}.fail("", "demo", "--broker", "sql", "--client", "watermill"), "--client is for Kafka and RabbitMQ")
	testenv.Slow(t)
	for _, name := range testenv.Long([]string{"kafka"}, []string{"kafka", "apache-kafka", "rabbitmq"}) {
		s, _ := newShell(t, "")
		runs := s.demo("--broker", testenv.URL(t, name), "--client", "watermill")
		assert.Positive(t, runs[0].Doubled, name)
		assert.Equal(t, demoRun{Mode: "idempotent", Fault: "mixed", Verdict: "correct", Orders: 200}, runs[1], name)
	}
}

func TestTheMatrix(t *testing.T) {
	eachBrokerInTurn(t, []string{"kafka"}, func(t *testing.T, name string) {
		s, _ := newShell(t, "")
		failures := map[string]string{}
		runs := s.demo("--all", "--broker", testenv.URL(t, name)) // it fails if a lesson does
		for _, r := range runs {
			if r.Verdict != "correct" {
				failures[r.Mode] += fmt.Sprintf("%s: %s; ", r.Fault, r.Verdict)
			}
		}
		assert.Len(t, runs, 30)
		assert.Equal(t, map[string]string{
			"at-most-once":   "producer-retry: doubled; crash-before-commit: lost; race: doubled; ",
			"at-least-once":  "producer-retry: doubled; crash-after-commit: doubled; race: doubled; ",
			"in-memory":      "crash-after-commit: doubled; race: doubled; ",
			"check-then-act": "crash-after-commit: doubled; race: doubled; ",
			"no-outbox":      "crash-after-commit: lost; ",
		}, failures)
	})
}

func TestChaos(t *testing.T) {
	eachBrokerInTurn(t, []string{"sql"}, func(t *testing.T, name string) {
		rate := testenv.Long(20, 50)
		run := shell{t: t}.demo("chaos", "--broker", name, "--seed", "3", "--duration", "20s", "--rate", fmt.Sprint(rate), "--no-baseline", "--carrier")[0]
		assert.Equal(t, "correct", run.Verdict)
		assert.Equal(t, 20*rate, run.Orders)
		assert.Positive(t, run.Faults)
	})
}

func TestChaosFailsWithoutTheMiddleware(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	assert.Contains(t, shell{t: t}.fail("", "demo", "chaos", "--broker", "sql", "--duration", "3s", "--mode", "at-least-once"), "the audit failed: doubled")
}

// It asserts no speed. Each trial audits itself.
func TestTheBenchmarkRuns(t *testing.T) {
	eachBrokerInTurn(t, []string{"kafka"}, func(t *testing.T, name string) {
		assert.Regexp(t, `drain +batch handler +1000 +\d+/s(?s:.*)latency +batch handler +100 +p50`, shell{t: t}.run("", "demo", "bench", "--broker", name, "--orders", "1000"))
	})
}
