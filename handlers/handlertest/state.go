package handlertest

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lib/pq"
	"github.com/stretchr/testify/require"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

// table holds quoted names. The lists of columns are comma-separated.
type table struct{ name, writable, compared string }

func (k *Kit) tables() []table {
	k.t.Helper()
	tables, err := postgres.Select(k.t.Context(), k.DB,
		func(t *table) []any { return []any{&t.name, &t.writable, &t.compared} }, `
		SELECT c.oid::regclass::text,
		       string_agg(quote_ident(attname), ',' ORDER BY attnum) FILTER (WHERE attgenerated = ''),
		       coalesce(string_agg(quote_ident(attname), ',' ORDER BY attnum)
		       	FILTER (WHERE atttypid NOT IN ('timestamp'::regtype, 'timestamptz'::regtype)), '')
		FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
		WHERE relnamespace = current_schema()::regnamespace AND relkind = 'r' AND relname NOT LIKE '%\_migrations'
		GROUP BY c.oid`)
	require.NoError(k.t, err)
	return tables
}

// snapshot returns a function that puts every table back as it is now. That
// takes one statement for all inserts, so foreign keys hold in any order.
func (k *Kit) snapshot() (restore func()) {
	k.t.Helper()
	var names, inserts []string
	var rows []any
	for i, t := range k.tables() {
		names = append(names, t.name)
		rows = append(rows, k.Text(`SELECT coalesce(array_agg((t.*)::`+t.name+`), '{}')::text FROM `+t.name+` t`))
		inserts = append(inserts, fmt.Sprintf(
			`t%[1]d AS (INSERT INTO %[2]s (%[3]s) OVERRIDING SYSTEM VALUE SELECT %[3]s FROM unnest($%[1]d::%[2]s[]))`,
			i+1, t.name, t.writable))
	}
	triggers := func(state string) string {
		return k.Text(`
			SELECT coalesce(string_agg(DISTINCT 'ALTER TABLE ' || tgrelid::regclass || $2, ';'), '')
			FROM pg_trigger WHERE tgrelid = ANY($1::regclass[]) AND NOT tgisinternal`, pq.Array(names), state)
	}
	return func() {
		k.t.Helper()
		testenv.Exec(k.t, k.DB, triggers(` DISABLE TRIGGER USER`))
		k.truncate(names)
		testenv.Exec(k.t, k.DB, `WITH `+strings.Join(inserts, ",")+` SELECT`, rows...)
		testenv.Exec(k.t, k.DB, triggers(` ENABLE TRIGGER USER`))
	}
}

// truncate empties tables. That makes new files for each, which is slow, so it leaves out those that nothing has
// written to. A table with a foreign key stays in, since the table that it refers to cannot be emptied without it.
func (k *Kit) truncate(names []string) {
	k.t.Helper()
	testenv.Exec(k.t, k.DB, k.Text(`
		SELECT coalesce('TRUNCATE ' || string_agg(name::text, ','), '') FROM unnest($1::regclass[]) name
		WHERE pg_relation_size(name) > 0 OR name IN (SELECT conrelid FROM pg_constraint WHERE contype = 'f') OR $2`,
		pq.Array(names), testenv.HasCitus(k.t, k.DB)))
}

// state holds each table's rows. Emitted events count as a table per type.
type state map[string][]row

type row map[string]json.RawMessage

func (k *Kit) state(emitted []Emitted) state {
	k.t.Helper()
	s := state{}
	for _, t := range k.tables() {
		var rows []row
		text := k.Text(`SELECT coalesce(jsonb_agg(to_jsonb(t.*)), '[]') FROM (SELECT ` + t.compared + ` FROM ` + t.name + `) t`)
		require.NoError(k.t, json.Unmarshal([]byte(text), &rows))
		s[t.name] = rows
	}
	for _, e := range emitted {
		fields := row{"(key)": []byte(e.Key)}
		require.NoError(k.t, json.Unmarshal([]byte(e.JSON), &fields))
		name := e.Type + " to " + e.Topic
		s[name] = append(s[name], fields)
	}
	return s
}

type column struct{ table, name string }

func (s state) columnsDifferingFrom(other state) map[column]bool {
	values := func(of state) map[column][]string {
		all := map[column][]string{}
		for table, rows := range of {
			for _, r := range rows {
				for name, value := range r {
					all[column{table, name}] = append(all[column{table, name}], string(value))
				}
			}
		}
		return all
	}
	differing, theirs := map[column]bool{}, values(other)
	for c, ours := range values(s) {
		slices.Sort(ours)
		slices.Sort(theirs[c])
		differing[c] = !slices.Equal(ours, theirs[c])
	}
	return differing
}

// lines lists the rows in an order of their own, without the columns in skip.
func (s state) lines(skip map[column]bool) (lines []string) {
	for table, rows := range s {
		for _, r := range rows {
			line := []byte(table + ":")
			for _, name := range slices.Sorted(maps.Keys(r)) {
				if !skip[column{table, name}] {
					line = fmt.Appendf(line, " %s=%s", name, r[name])
				}
			}
			lines = append(lines, string(line))
		}
	}
	slices.Sort(lines)
	return lines
}
