package app_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

// kafkaTool returns a command for one of Apache Kafka's own scripts.
func kafkaTool(t *testing.T, url, script string, args ...string) *exec.Cmd {
	host, _, _ := strings.Cut(strings.TrimPrefix(url, "kafka://"), "?")
	path := filepath.Join(os.Getenv("KAFKA_HOME"), "bin", script)
	if _, err := os.Stat(path); err != nil {
		testenv.Need(t, fmt.Errorf("%s is %w in KAFKA_HOME", script, embedded.ErrNotInstalled))
	}
	return exec.CommandContext(t.Context(), path, append([]string{"--bootstrap-server", host}, args...)...)
}

func mustRun(t testing.TB, cmd *exec.Cmd) []byte {
	t.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	require.NoError(t, err, "%s%s", output, &stderr)
	return output
}

// awaitDrained waits until status shows no backlog for the consumers whose names match.
func (s shell) awaitDrained(consumers string) {
	behind := regexp.MustCompile(`(?m)^(` + consumers + `)\S* {2,}[^0 ]`)
	testenv.Await(s.t, func() error {
		if status := s.run("", "status"); behind.MatchString(status) || !strings.Contains(status, "outbox is empty") {
			return fmt.Errorf("not drained: %s", status)
		}
		return nil
	})
}

func TestTheRunbooksRestoreChargesOnce(t *testing.T) {
	t.Parallel()
	brokerURL := testenv.URL(t, "apache-kafka")
	lost, restored := testenv.Own(t, embedded.Postgres), testenv.Own(t, embedded.Postgres)
	bin, err := embedded.PostgresBin(t.Context())
	require.NoError(t, err)
	name := testenv.Name()
	s := shell{t, []string{"DATABASE_URL=" + lost.URL, "BROKER_URL=" + brokerURL, "SERVICE_NAME=" + name, "TOPIC_PREFIX=" + name + "."}}
	db := testenv.Open(t, lost.URL)
	checkOut := func(n int) {
		s.run(fmt.Sprintf(`{"eventId":"c%d","type":"CheckoutCompleted","walletId":"w","amount":10}`, n), "publish", "checkouts", "--key-field", "walletId")
		testenv.AwaitValue(t, db, n, `SELECT count(*) FROM orders WHERE status = 'paid'`)
	}
	running := s.serve()
	testenv.Exec(t, db, `INSERT INTO wallets VALUES ('w', 100)`)
	checkOut(1)
	backup := mustRun(t, exec.Command(filepath.Join(bin, "pg_dump"), lost.URL))
	checkOut(2)

	// These are the runbook's steps, in its order.
	_, err = running.stop(syscall.SIGTERM)
	require.NoError(t, err)
	restore := exec.Command(filepath.Join(bin, "psql"), "-v", "ON_ERROR_STOP=1", restored.URL)
	restore.Stdin = bytes.NewReader(backup)
	mustRun(t, restore)
	s = s.with("DATABASE_URL=" + restored.URL)
	s.followDocs("runbook.md", "After restoring the database")
	s.serve()
	s.awaitDrained("orders|payments")

	assert.Equal(t, "2 paid, 2 charges, 80 left, 0 parked", testenv.Value[string](t, testenv.Open(t, restored.URL), `
		SELECT format('%s paid, %s charges, %s left, %s parked', count(*), (SELECT count(*) FROM payments),
			(SELECT balance FROM wallets), (SELECT count(*) FROM millrace_dead_letters)) FROM orders WHERE status = 'paid'`))
}
