package testenv

import (
	"database/sql"
	"strings"
	"testing"
)

// Describe returns a sorted line for each relation, column, constraint, index, trigger and function of the current schema.
// Two schemas that are alike have the same lines. Columns are numbered, since some statements go by their order.
func Describe(t testing.TB, db *sql.DB) []string {
	t.Helper()
	return strings.Split(Value[string](t, db, `
		WITH own AS (SELECT * FROM pg_class WHERE relnamespace = current_schema()::regnamespace)
		SELECT coalesce(string_agg(replace(line, current_schema() || '.', ''), E'\n' ORDER BY line COLLATE "C"), '') FROM (
			SELECT concat_ws(' ', relname, relkind, relpersistence, reloptions) COLLATE "C" FROM own
			UNION ALL
			SELECT concat_ws(' ', relname, row_number() OVER (PARTITION BY relname ORDER BY attnum), attname, format_type(atttypid, atttypmod),
				attcollation, attnotnull, attidentity, pg_get_expr(adbin, adrelid))
			FROM own JOIN pg_attribute ON attrelid = own.oid LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
			WHERE relkind = 'r' AND attnum > 0 AND NOT attisdropped
			UNION ALL
			SELECT concat_ws(' ', relname, conname, pg_get_constraintdef(c.oid)) FROM own JOIN pg_constraint c ON conrelid = own.oid WHERE contype <> 'n'
			UNION ALL
			SELECT concat_ws(' ', relname, pg_get_indexdef(oid)) FROM own WHERE relkind = 'i'
			UNION ALL
			SELECT concat_ws(' ', tgname, pg_get_triggerdef(t.oid)) FROM own JOIN pg_trigger t ON tgrelid = own.oid WHERE NOT tgisinternal
			UNION ALL
			SELECT concat_ws(' ', proname, md5(prosrc), proconfig) FROM pg_proc WHERE pronamespace = current_schema()::regnamespace
		) AS lines (line)`), "\n")
}
