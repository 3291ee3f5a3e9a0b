package app_test

import (
	"database/sql"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/console"
	"example.com/millrace/app/crashwatch"
	"example.com/millrace/app/erase"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/rates"
	"example.com/millrace/internal/testenv"
)

// These tests apply a release's own files, and so need not build its program.

func releasedDatabase(t *testing.T, schemas ...postgres.Schema) *sql.DB {
	_, db := testenv.Database(t)
	require.NoError(t, postgres.Migrate(t.Context(), db, schemas...))
	return db
}

func upgradeTables(t *testing.T, db *sql.DB) {
	t.Helper()
	require.NoError(t, postgres.Migrate(t.Context(), db, modules.Schemas(console.Module(), crashwatch.Module(), erase.Module())...))
}

func newSchemaLines(t *testing.T) []string {
	db := releasedDatabase(t)
	upgradeTables(t, db)
	return testenv.Describe(t, db)
}

func TestEverythingOfOursHasThePrefixButTheMarkers(t *testing.T) {
	t.Parallel()
	for _, line := range newSchemaLines(t) {
		assert.Regexp(t, `^(millrace_|processed_messages)`, line)
	}
}

func TestAnUpgradedSchemaIsLikeANewOneAndTheOwnersTablesAreUntouched(t *testing.T) {
	t.Parallel()
	want := newSchemaLines(t)
	for name, c := range map[string]struct {
		release        string
		middlewareOnly bool
		owners         string // tables of the owner's that have a name which one of ours has had
	}{
		"new":                     {owners: "rates outbox timers dead_letters idempotency_keys prune_horizons outbox_migrations"},
		"80af29a":                 {release: "80af29a", owners: "rates timers suspects waiting_migrations"},
		"8a5f431":                 {release: "8a5f431", owners: "rates provider_calls rates_migrations"},
		"500f22b":                 {release: "500f22b", owners: "event_locks two_phases erased_records"},
		"62d8bf6":                 {release: "62d8bf6"},
		"the middleware, 80af29a": {release: "80af29a", middlewareOnly: true, owners: "rates outbox timers dead_letters"},
		"the middleware, 500f22b": {release: "500f22b", middlewareOnly: true, owners: "rates outbox timers dead_letters outbox_migrations"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var released []postgres.Schema
			if c.release != "" {
				released = testenv.ReleasedSchemas(t, c.release)
			}
			owners := strings.Fields(c.owners)
			if c.middlewareOnly {
				released = released[:1]
			}
			db := releasedDatabase(t, released...)
			for _, table := range owners {
				testenv.Exec(t, db, `CREATE TABLE `+table+` (version_id serial PRIMARY KEY); INSERT INTO `+table+` VALUES (7)`)
			}
			if c.middlewareOnly { // The owner's tool has made this one.
				owners = append(owners, "idempotency_migrations")
			}
			ofOwner := slices.DeleteFunc(testenv.Describe(t, db), func(line string) bool {
				name := strings.Fields(line + " .")[0]
				for _, suffix := range []string{"_pkey", "_version_id_seq", "_id_seq"} {
					name = strings.TrimSuffix(name, suffix)
				}
				return !slices.Contains(owners, name)
			})

			upgradeTables(t, db)
			assert.ElementsMatch(t, slices.Concat(want, ofOwner), testenv.Describe(t, db))
			for table := range strings.FieldsSeq(c.owners) {
				assert.Equal(t, 7, testenv.Value[int](t, db, `SELECT sum(version_id) FROM `+table))
			}
		})
	}
}

// 500f22b failed on an owner's table named rates, and so left such a database half way between two releases.
func TestADatabaseOnWhichAnEarlierUpgradeFailedIsTakenOver(t *testing.T) {
	t.Parallel()
	db := releasedDatabase(t, testenv.ReleasedSchemas(t, "8a5f431")...)
	testenv.Exec(t, db, `CREATE TABLE rates AS SELECT 7 AS percent`)
	require.ErrorContains(t, postgres.Migrate(t.Context(), db, testenv.ReleasedSchemas(t, "500f22b")...), "already exists")

	upgradeTables(t, db)
	assert.Equal(t, 7, testenv.Value[int](t, db, `TABLE rates`))
	testenv.Exec(t, db, `DROP TABLE rates`)
	assert.Equal(t, newSchemaLines(t), testenv.Describe(t, db))
}

func TestAnOwnersTableNamedLikeTheMarkersIsRefused(t *testing.T) {
	t.Parallel()
	db := releasedDatabase(t)
	testenv.Exec(t, db, `CREATE TABLE processed_messages (id uuid)`)
	before := testenv.Describe(t, db)
	assert.ErrorContains(t, postgres.Migrate(t.Context(), db, modules.Schemas()...), "rename it, or give Millrace a schema of its own")
	assert.Equal(t, before, testenv.Describe(t, db))
}

func TestAnotherServicesSchemaOnThePathIsLeftAlone(t *testing.T) {
	t.Parallel()
	other := releasedDatabase(t, testenv.ReleasedSchemas(t, "500f22b")...)
	before := testenv.Describe(t, other)
	url, own := testenv.Database(t)
	const schema = `SELECT current_schema()`
	name := testenv.Value[string](t, own, schema)
	both := testenv.Open(t, strings.Replace(url, name, name+","+testenv.Value[string](t, other, schema), 1))

	upgradeTables(t, both)
	assert.Equal(t, before, testenv.Describe(t, other))
	assert.Equal(t, newSchemaLines(t), testenv.Describe(t, own))
}

func TestAnUpgradeFrom8a5f431MendsItsRows(t *testing.T) {
	t.Parallel()
	db := releasedDatabase(t, testenv.ReleasedSchemas(t, "8a5f431")...)
	testenv.Exec(t, db, `
		INSERT INTO processed_messages (consumer, message_id, processed_at, stand_in)
		VALUES ('POST /hook', 'hook', '2020-01-01', false), ('c', 'old', '2020-01-01', false), ('c', 'marked', now(), false), ('c', 'stand-in', now(), true);
		INSERT INTO prune_horizons VALUES ('pruned', '2019-01-01');
		INSERT INTO waiting_keys (consumer, key, due_at, outage) VALUES ('c', 'k', now(), true);
		INSERT INTO waiting_messages (consumer, key, digest, event_id, headers, body, failing_since)
		VALUES ('c', 'k', 'a', 'called', '', '', now()), ('c', 'k', 'b', 'marked', '', '', NULL)`)

	upgradeTables(t, db)
	_, err := idempotency.Prune(t.Context(), db, time.Hour)
	require.NoError(t, err)
	for query, want := range map[string]string{
		`SELECT message_id FROM processed_messages`:                                "hook marked",
		`SELECT message_id FROM millrace_provider_calls`:                           "called",
		`SELECT event_id FROM millrace_waiting_messages WHERE horizon IS NOT NULL`: "called",
		`SELECT consumer FROM millrace_consumer_versions`:                          "c pruned",
	} {
		assert.Equal(t, want, testenv.Value[string](t, db, `SELECT string_agg(one, ' ' ORDER BY one) FROM (`+query+`) AS rows (one)`), query)
	}
}

func TestAnUpgradeFrom500f22bMendsItsRowsAndKeepsItsGrants(t *testing.T) {
	t.Parallel()
	db := releasedDatabase(t, testenv.ReleasedSchemas(t, "500f22b")...)
	testenv.Exec(t, db, `
		GRANT SELECT ON outbox TO PUBLIC;
		INSERT INTO rates VALUES ('bank', now() + interval '20 minutes');
		INSERT INTO consumer_versions (consumer, retired) VALUES ('over', true), ('c', false);
		INSERT INTO dead_letters (consumer, message_id, digest, headers, reason, key, blocks)
		VALUES ('c', 'holder', 'a', '', 'a bug', 'k', true), ('c', 'both', 'b', '_key=k', 'a rebuild began', 'k', false);
		INSERT INTO waiting_keys (consumer, key, due_at, held_by, outage) VALUES ('c', 'k', now(), 1, true);
		INSERT INTO waiting_messages (consumer, key, digest, event_id, headers, body, failing_since)
		VALUES ('c', 'k', 'b', 'both', '_key=k&_millrace_finished=true', '', now())`)

	upgradeTables(t, db)
	assert.True(t, testenv.Value[bool](t, db, `SELECT has_table_privilege('public', 'millrace_outbox', 'SELECT')`))
	assert.Equal(t, "holder", testenv.Value[string](t, db, `SELECT string_agg(message_id, ' ') FROM millrace_dead_letters`))
	assert.Equal(t, "_key=k", testenv.Value[string](t, db, `SELECT headers FROM millrace_waiting_messages`), "it was never applied, so it must emit")
	assert.Equal(t, "over", testenv.Value[string](t, db, `SELECT string_agg(consumer, ' ') FROM millrace_consumer_versions WHERE forgotten`))
	assert.Zero(t, testenv.Value[int](t, db, `SELECT count(*) FROM millrace_provider_calls`), "its call was refused, and is not in doubt")
	wait, _, err := rates.Take(t.Context(), postgres.New(db), rates.Request{Name: "bank", Interval: time.Millisecond, Wanted: 1, Most: 1})
	require.NoError(t, err)
	assert.Less(t, wait, time.Second, "what a slow rate had booked holds up a fast one")
}
