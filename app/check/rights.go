package check

import (
	"context"
	"database/sql"
	"fmt"
	"io/fs"
	"regexp"
	"strings"

	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
)

// lack is a right that the user does not have.
type lack struct {
	What string // such as "INSERT on the table millrace_outbox"

	// Needed is false of an object that no migration names, which may be another program's.
	// It is false too where a migration itself revokes rights on a table.
	Needed bool
}

// selectLacks selects each table, sequence and function that the user cannot use in full, in the current schema or
// named in $1. $2 names the tables on which a migration revokes rights.
const selectLacks = `
	WITH named AS (
		SELECT parts[cardinality(parts)] AS name, coalesce(parts[cardinality(parts) - 1], current_schema()) AS home, revoked
		FROM (SELECT unnest($1::text[]), false UNION SELECT unnest($2::text[]), true) AS given (identifier, revoked), parse_ident(identifier) parts),
	relations AS (
		SELECT c.oid, relkind, relrowsecurity, nspname, CASE WHEN nspname = current_schema() THEN relname ELSE nspname || '.' || relname END AS shown,
		       EXISTS (SELECT FROM named WHERE (name, home) = (relname, nspname))
		       OR nspname = current_schema() AND starts_with(relname, 'millrace_') AS ours,
		       EXISTS (SELECT FROM named WHERE (name, home) = (relname, nspname) AND revoked) AS revoked
		FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('r', 'p', 'v', 'm', 'S') AND NOT relispartition),
	seen AS (SELECT * FROM relations WHERE ours OR nspname = current_schema())

	SELECT string_agg(privilege, ', ' ORDER BY place) || ' on the table ' || shown, ours AND NOT (revoked AND min(place) > 2)
	FROM seen, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) WITH ORDINALITY AS p (privilege, place)
	WHERE (relkind IN ('r', 'p') OR relkind IN ('v', 'm') AND privilege = 'SELECT') AND shown <> ALL($3::text[])
	  AND NOT CASE privilege WHEN 'DELETE' THEN has_table_privilege(oid, privilege) ELSE has_any_column_privilege(oid, privilege) END
	GROUP BY shown, ours, revoked
	UNION ALL
	SELECT 'a row security policy on the table ' || shown, ours FROM seen
	WHERE relrowsecurity AND row_security_active(oid) AND NOT EXISTS (
		SELECT FROM pg_policy, unnest(polroles) AS role
		WHERE polrelid = seen.oid AND polpermissive AND CASE role WHEN 0 THEN true ELSE pg_has_role(role, 'USAGE') END)
	UNION ALL
	-- An identity column needs no right to its sequence. A serial column does.
	SELECT 'USAGE on the sequence ' || shown,
	       ours OR EXISTS (SELECT FROM pg_depend JOIN seen owner ON owner.oid = refobjid WHERE objid = s.oid AND deptype = 'a' AND owner.ours)
	FROM seen s
	WHERE CASE relkind WHEN 'S' THEN NOT has_sequence_privilege(oid, 'USAGE, UPDATE') END
	  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = s.oid AND deptype = 'i')
	UNION ALL
	SELECT 'EXECUTE on the function ' || proname, ours
	FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace,
	     LATERAL (SELECT EXISTS (SELECT FROM named WHERE (name, home) = (proname, nspname)) AS ours) o
	WHERE (ours OR nspname = current_schema()) AND prorettype <> 'trigger'::regtype AND NOT has_function_privilege(p.oid, 'EXECUTE')
	UNION ALL
	SELECT DISTINCT 'USAGE on the schema ' || nspname, true FROM seen WHERE NOT has_schema_privilege(nspname, 'USAGE')
	ORDER BY 1`

const identifier = `((?:"[^"]+"|[\pL_][\pL\d_$]*)(?:\.(?:"[^"]+"|[\pL_][\pL\d_$]*))?)`

var (
	comment = regexp.MustCompile(`--.*`)
	makes   = regexp.MustCompile(`(?i)\b(?:(?:CREATE|ALTER)\s+(?:OR\s+REPLACE\s+|UNLOGGED\s+|MATERIALIZED\s+)?` +
		`(?:TABLE|VIEW|SEQUENCE|FUNCTION|PROCEDURE)|RENAME\s+TO)\s+(?:IF\s+(?:NOT\s+)?EXISTS\s+)?(?:ONLY\s+)?` + identifier)
	revokes = regexp.MustCompile(`(?i)\bREVOKE\s[\w\s,]+?\sON\s+(?:TABLE\s+)?` + identifier)
)

// lackingRights lists all that the user may not use in the current schema, and of what the migrations have made elsewhere.
//
// PostgreSQL does not record which migration made what, so their texts say which objects are the service's.
// One that is missed there is still listed, though not as needed.
func lackingRights(ctx context.Context, db *sql.DB, schemas ...postgres.Schema) ([]lack, error) {
	made, revoked, versions := pq.StringArray{}, pq.StringArray{}, pq.StringArray{}
	for _, schema := range schemas {
		versions = append(versions, schema.VersionTable())    // The plan and its rehearsal try these.
		paths, _ := fs.Glob(schema.Files, "migrations/*.sql") // The pattern is valid.
		for _, path := range paths {
			source, err := fs.ReadFile(schema.Files, path)
			if err != nil {
				return nil, fmt.Errorf("read the migrations of %s: %w", schema.Name, err)
			}
			up, _, _ := strings.Cut(string(source), "+goose Down")
			up = comment.ReplaceAllString(up, "")
			for _, match := range makes.FindAllStringSubmatch(up, -1) {
				made = append(made, match[1])
			}
			for _, match := range revokes.FindAllStringSubmatch(up, -1) {
				revoked = append(revoked, match[1])
			}
		}
	}
	return postgres.Select(ctx, db, func(l *lack) []any { return []any{&l.What, &l.Needed} }, selectLacks, made, revoked, versions)
}
