package app_test

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/testenv"
)

func TestALookupFindsWhatIsStoredAndNamesWhatItDidNotSearch(t *testing.T) {
	t.Parallel()
	s, db := newShell(t, "sql://")
	s = s.with("TEST_MODULE=sign-ups")
	running := s.serve()
	s.run(`{"eventId":"1","type":"SignedUp","email":"ada@example.com","do":"remind"}`, "publish", "sign-ups")
	call(t, "POST", running.url+"/sign-ups", "first-try", `{"email":"bob@example.com"}`)
	testenv.AwaitValue(t, db, 2, `SELECT count(*) FROM processed_messages`)
	s.awaitDrained("take")
	_, err := running.stop(syscall.SIGTERM)
	require.NoError(t, err)

	assert.Regexp(t, `(?s)^answered .*201.*\napplied +take`, s.run("", "lookup", "first-try"))

	testenv.Exec(t, db, `INSERT INTO millrace_idempotency_keys (key, fingerprint, status, headers, body)
		VALUES (E'a caller\nsecond-try', '', 202, '{"X-Correlation-Id":["flow-2"]}', '{"orderId":"ord_2"}')`)
	for _, id := range []string{"second-try", "flow-2", "ord_2"} {
		assert.Regexp(t, `^answered .*202.*flow-2`, s.run("", "lookup", id))
	}

	testenv.Exec(t, db, `INSERT INTO millrace_outbox (topic, headers, payload) VALUES ('welcomes', 'correlation_id=flow-3', '{}')`)
	assert.Regexp(t, `^unsent +welcomes`, s.run("", "lookup", "flow-3"))

	s.run(`{"eventId":"4","type":"SignedUp","email":"eve@example.com"}`, "publish", "sign-ups")
	assert.Regexp(t, `^sent +\S*sign-ups`, s.run("", "lookup", "eve@example.com"))

	s.run("", "timers", "cancel", "reminder")
	assert.Regexp(t, `^cancelled .*the timer reminder`, s.run("", "lookup", "reminder"))

	nothing := s.run("", "lookup", "nobody")
	assert.NotContains(t, nothing, "Nothing is known")
	assert.Regexp(t, `Not searched: .*Kafka`, nothing)
}
