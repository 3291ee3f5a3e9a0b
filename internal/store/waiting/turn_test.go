package waiting_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/waiting"
	"example.com/millrace/internal/testenv"
)

func TestWakingAKeyReadsAFewRowsWhateverElseIsStored(t *testing.T) {
	t.Parallel()
	for name, analyse := range map[string]string{"before ANALYZE": `SELECT`, "after it": `ANALYZE millrace_waiting_keys, millrace_waiting_messages`} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, db := testenv.Database(t, modules.Schemas()...)
			db.SetMaxOpenConns(1) // Its counts of rows read are then complete when it asks.
			wake := func(keys int) {
				for range keys {
					turns, err := waiting.Claim(t.Context(), postgres.New(db), "c", []string{}, 1, time.Minute)
					require.NoError(t, err)
					page, err := turns[0].Page(t.Context(), postgres.New(db))
					require.NoError(t, err)
					require.Len(t, page, 1)
					require.NoError(t, turns[0].Finish(t.Context(), postgres.New(db), []int64{page[0].ID}, 0, waiting.Wait{}))
				}
			}
			store := func(key string, messages int) {
				testenv.Exec(t, db, `
					WITH m AS (
						INSERT INTO millrace_waiting_messages (consumer, key, digest, event_id, headers, body)
						SELECT 'c', `+key+`, uuid_send(gen_random_uuid()), n, '', '' FROM generate_series(1, $1::int) n RETURNING key)
					INSERT INTO millrace_waiting_keys (consumer, key, due_at)
					SELECT DISTINCT 'c', key, CASE key WHEN 'hot' THEN now() + interval '1 day' ELSE now() END FROM m`, messages)
			}
			rowsRead := func() int {
				testenv.Exec(t, db, `SELECT pg_stat_force_next_flush()`)
				return testenv.Value[int](t, db, `
					SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables WHERE schemaname = current_schema()) +
					       (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE schemaname = current_schema())`)
			}

			// The plans are made, and kept, while the tables are known to be empty.
			testenv.Exec(t, db, `VACUUM ANALYZE millrace_waiting_keys, millrace_waiting_messages`)
			store(`'early' || n`, 10)
			wake(10)
			store(`'hot'`, 20_000)
			store(`'key' || n`, 3000)
			testenv.Exec(t, db, analyse)
			before := rowsRead()
			wake(50)
			assert.Less(t, (rowsRead()-before)/50, 100)
		})
	}
}
