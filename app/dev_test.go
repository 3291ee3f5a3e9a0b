package app_test

import (
	"bufio"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
)

// runOnce starts a command that serves, and stops it when it is ready.
func (s shell) runOnce(args ...string) {
	s.t.Helper()
	output, err := s.start("/readyz", args...).stop(syscall.SIGTERM)
	require.NoError(s.t, err, output)
}

func TestDevRefusesARealBrokerBesideAThrowawayServer(t *testing.T) {
	t.Parallel()
	broker := testenv.URL(t, "kafka")
	database, _ := testenv.Database(t)
	s := shell{t, []string{"HTTP_ADDR=127.0.0.1:0", "ADMIN_ADDR=127.0.0.1:0"}}
	assert.Contains(t, s.with("BROKER_URL="+broker).fail("", "dev"), "Set DATABASE_URL too")
	assert.Contains(t, s.with("BROKER="+broker).fail("", "dev", "--data", t.TempDir()), "Set DATABASE_URL too")
	for _, other := range []string{"BROKER_URL=", "BROKER_URL=sql://", "DATABASE_URL=" + database} {
		assert.Contains(t, s.with("PREVIOUS_BROKER_URL="+broker, other).fail("", "dev"), "or unset it")
	}
}

func TestDevLeavesARealServicesOutboxAlone(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	served, db := newShell(t, "sql://")
	dev := served.with("BROKER_URL=", "HTTP_ADDR=127.0.0.1:0", "ADMIN_ADDR=127.0.0.1:0")
	dev.runOnce("dev", "--broker", "sql") // The database began as a developer's.

	running := served.serve()
	call(t, "POST", running.url+"/orders", "order", `{"walletId":"w","amount":1}`)
	assert.Contains(t, dev.fail("", "dev"), "Set BROKER_URL too")
	_, err := running.stop(syscall.SIGTERM)
	require.NoError(t, err)
	assert.Contains(t, dev.fail("", "dev", "--broker", "sql"), "Set BROKER_URL too")
	assert.Zero(t, testenv.Value[int](t, db, `SELECT count(*) FROM millrace_dev_broker`))

	served.runOnce("dev")
	dev.runOnce("dev", "--own-database")
	dev.runOnce("dev")
}

func TestDevRunsOnADevelopersDatabaseAgainAndAgain(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	s, db := newShell(t, "")
	s.run("", "migrate")
	s.with("BROKER_URL=sql://").runOnce("dev")
	for round, key := range []string{"first", "second", "third"} {
		running := s.start("/readyz", "dev")
		call(t, "POST", running.url+"/orders", key, `{"walletId":"w","amount":1}`)
		testenv.AwaitValue(t, db, round+1, `SELECT count(*) FROM orders WHERE status = 'declined'`)
		s.with("BROKER_URL=" + testenv.Value[string](t, db, `TABLE millrace_dev_broker`)).runOnce("serve") // a second replica
		log, err := running.stop(syscall.SIGTERM)
		require.NoError(t, err)
		assert.NotContains(t, log, "were lost")
		s.with("BROKER_URL=sql://").runOnce("dev")
	}
}

func TestTheLibraryImportsNeitherTheSampleNorTheDemo(t *testing.T) {
	t.Parallel()
	imports := string(mustRun(t, exec.Command("go", "list", "-deps", ".", "../handlers/handlertest")))
	require.Contains(t, imports, "millrace/internal/process")
	assert.Empty(t, regexp.MustCompile(`millrace/(handlers/(orders|payments|shipping)|internal/demo)`).FindAllString(imports, -1))
}

func TestAProductionBuildHasNoDemoAndNoEmbeddedServers(t *testing.T) {
	t.Parallel()
	imports := string(mustRun(t, exec.Command("go", "list", "-tags", "production", "-deps", "..")))
	require.Contains(t, imports, "millrace/handlers/orders")
	assert.Empty(t, regexp.MustCompile(`millrace/internal/(demo|embedded)|kfake`).FindAllString(imports, -1))
}

func TestServeWaitsForADevThatWouldRelayItsEvents(t *testing.T) {
	testenv.Slow(t)
	t.Parallel()
	served, db := newShell(t, "sql://")
	dev := served.with("BROKER_URL=").start("/readyz", "dev")
	testenv.AwaitValue(t, db, true, `SELECT EXISTS (TABLE millrace_consumer_replicas)`)

	cmd := served.with("HTTP_ADDR=127.0.0.1:0", "ADMIN_ADDR=127.0.0.1:0").command("serve")
	stderr, err := cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // The end of the test kills it.
	log := bufio.NewScanner(stderr)
	log.Scan()
	require.Contains(t, log.Text(), "stop dev")

	_, err = dev.stop(syscall.SIGTERM)
	require.NoError(t, err)
	for !strings.Contains(log.Text(), `"msg":"ready"`) {
		require.True(t, log.Scan())
	}
}
