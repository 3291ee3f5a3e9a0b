package app_test

import (
	"database/sql"
	"net/http"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

// meetOldReplicas tries to upgrade beside a released program in each state that it can be in.
func meetOldReplicas(t *testing.T, release, program string) {
	tests := map[string]func(*testing.T, string){
		"a replica that runs is refused, and one that was killed is not": refuseARunningReplica,
	}
	if release == "500f22b" {
		tests["a replica without consumers is refused"] = refuseAReplicaOfTheAPI
		tests["a replica that was killed behind a pooler is not refused"] = passAReplicaKilledBehindAPooler
	}
	tests["a frozen replica does no harm"] = func(t *testing.T, program string) { meetAFrozenReplica(t, program, release != "80af29a") }
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, program)
		})
	}
}

const (
	stopThem  = "Stop every replica of the earlier release"
	oneCredit = `{"eventId":"e","type":"WalletCredited","walletId":"w","amount":7}`
	balance   = `SELECT balance FROM wallets`
)

func refuseARunningReplica(t *testing.T, program string) {
	s, db := newShellFor(t, "sql://", "TEST_PROGRAM="+program)
	s = s.with("HTTP_ADDR=127.0.0.1:0", "ADMIN_ADDR=127.0.0.1:0")
	old := s.with("TEST_PROGRAM=" + program)
	replica := old.serve()
	testenv.Exec(t, db, `INSERT INTO wallets VALUES ('w', 0)`)
	before := testenv.Describe(t, db)
	for _, command := range []string{"check", "migrate", "serve"} {
		assert.Contains(t, s.fail("", command), stopThem, command)
	}
	assert.Equal(t, before, testenv.Describe(t, db))
	old.run(oneCredit, "publish", "wallets", "--key-field", "walletId")
	testenv.AwaitValue(t, db, 7, balance)

	_, _ = replica.stop(os.Kill)
	s.run("", "migrate")

	// Started again, it stops at its first migration. All that it leaves is an empty table of versions.
	upgraded := testenv.Describe(t, db)
	assert.Contains(t, old.fail("", "serve"), `"processed_messages" already exists`)
	s.run("", "migrate")
	testenv.Exec(t, db, `DROP TABLE idempotency_migrations`)
	assert.Equal(t, upgraded, testenv.Describe(t, db))
}

func refuseAReplicaOfTheAPI(t *testing.T, program string) {
	s, db := newShellFor(t, "sql://", "TEST_PROGRAM="+program)
	s = s.with(asImporter)
	replica := s.with("TEST_PROGRAM=" + program).serve()
	assert.Contains(t, s.fail("", "migrate"), stopThem)
	require.Zero(t, testenv.Value[int](t, db, `SELECT count(*) FROM consumer_replicas`), "such a replica reports nothing")
	_, err := replica.stop(syscall.SIGTERM)
	require.NoError(t, err)
	s.run("", "migrate")
}

// onOwnServer keeps other tests' replicas out of pg_stat_activity.
func onOwnServer(t *testing.T) (s shell, url string, db *sql.DB) {
	s, _ = newShell(t, testenv.URL(t, "kafka"))
	url = testenv.Own(t, embedded.Postgres).URL
	return s.with("DATABASE_URL=" + url), url, testenv.Open(t, url)
}

func passAReplicaKilledBehindAPooler(t *testing.T, program string) {
	s, url, db := onOwnServer(t)
	s = s.with("DATABASE_URL=" + testenv.PgBouncer(t, url))
	replica := s.with("TEST_PROGRAM=" + program).serve()
	testenv.AwaitValue(t, db, true, `SELECT max(seen_at) > min(backend_start) + interval '2 seconds' FROM consumer_replicas, pg_stat_activity`)
	_, _ = replica.stop(os.Kill)
	s.run("", "migrate")
}

// meetAFrozenReplica expects the replica to be noticed only if its release made reports.
func meetAFrozenReplica(t *testing.T, program string, reports bool) {
	s, _, db := onOwnServer(t)
	replica := s.with("TEST_PROGRAM=" + program).serve()
	testenv.Exec(t, db, `INSERT INTO wallets VALUES ('w', 0)`)
	if reports {
		testenv.AwaitValue(t, db, true, `SELECT max(seen_at) > pg_postmaster_start_time() + interval '4 seconds' FROM consumer_replicas`)
	}
	require.NoError(t, replica.process.Signal(syscall.SIGSTOP))
	if reports {
		assert.Regexp(t, `Stop every (such )?replica`, s.fail("", "migrate"))
		testenv.Exec(t, db, `DELETE FROM consumer_replicas`) // An operator takes it for dead.
	}
	// It may have frozen in a transaction, which the server would end only after a while.
	testenv.Exec(t, db, `SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE state LIKE 'idle in transaction%'`)
	s.run("", "migrate")

	s.run(oneCredit, "publish", "wallets", "--key-field", "walletId")
	failures := testenv.Value[int](t, db, `SELECT sum(xact_rollback) FROM pg_stat_database`)
	require.NoError(t, replica.process.Signal(syscall.SIGCONT))
	status, _ := call(t, "POST", replica.url+"/orders", "k", `{"walletId":"w","amount":1}`)
	assert.GreaterOrEqual(t, status, http.StatusInternalServerError)
	testenv.AwaitValue(t, db, true, `SELECT sum(xact_rollback) > $1 + 10 FROM pg_stat_database`, failures) // It has tried for a while.
	_, _ = replica.stop(os.Kill)
	assert.Zero(t, testenv.Value[int](t, db, `SELECT count(*) + (`+balance+`) FROM orders`))

	s.serve()
	testenv.AwaitValue(t, db, 7, balance)
}
