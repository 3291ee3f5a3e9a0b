package sqlbroker_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/sqlbroker"
)

func TestOnlyOldMessagesThatEveryGroupConsumedArePruned(t *testing.T) {
	_, db := testenv.Database(t, store.Schema, sqlbroker.Schema)
	testenv.Exec(t, db, `
		INSERT INTO millrace_broker_messages SELECT topic, n, '', '', now() - interval '1 day' * (topic <> 'recent')::int
		FROM unnest(ARRAY['old', 'recent', 'unread']) topic, generate_series(1, 5000) n;
		INSERT INTO millrace_broker_offsets VALUES ('old', 'fast', 5000), ('old', 'slow', 4500), ('recent', 'fast', 5000)`)
	require.NoError(t, sqlbroker.Prune(t.Context(), postgres.New(db), time.Hour))
	assert.Equal(t, "old 4501, recent 1, unread 1", testenv.Value[string](t, db, `
		SELECT string_agg(topic || ' ' || first, ', ' ORDER BY topic) FROM (SELECT topic, min(position) AS first FROM millrace_broker_messages GROUP BY 1) t`))
}
