package waiting_test

import (
	"io/fs"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/internal/store/waiting"
	"example.com/millrace/internal/testenv"
)

func TestAMessageThatAReleaseLeftWaitingAndParkedOnlyWaits(t *testing.T) {
	released := fstest.MapFS{}
	for _, name := range []string{"migrations/001_waiting.sql", "migrations/002_deploys.sql"} {
		source, err := fs.ReadFile(waiting.Schema.Files, name)
		require.NoError(t, err)
		released[name] = &fstest.MapFile{Data: source}
	}
	url, db := testenv.Database(t, postgres.Schema{Name: "idempotency", Files: idempotency.Migrations},
		deadletter.Schema, postgres.Schema{Name: waiting.Schema.Name, Files: released})
	testenv.Exec(t, db, `
		INSERT INTO millrace_dead_letters (consumer, message_id, digest, headers, reason, key, blocks)
		VALUES ('c', 'holder', 'a', '', 'a bug', 'k', true), ('c', 'both', 'b', '_key=k', 'a rebuild began', 'k', false);
		INSERT INTO millrace_waiting_keys (consumer, key, due_at, held_by) VALUES ('c', 'k', now(), 1);
		INSERT INTO millrace_waiting_messages (consumer, key, digest, event_id, headers, body) VALUES ('c', 'k', 'b', 'both', '_key=k&_millrace_finished=true', '')`)

	require.NoError(t, postgres.Migrate(t.Context(), url, false, waiting.Schema))
	assert.Equal(t, "holder", testenv.Value[string](t, db, `SELECT string_agg(message_id, ' ') FROM millrace_dead_letters`))
	assert.Equal(t, "_key=k", testenv.Value[string](t, db, `SELECT headers FROM millrace_waiting_messages`), "it was never applied, so it must emit")
}
