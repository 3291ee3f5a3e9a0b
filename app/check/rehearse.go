package check

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store"
)

// A rehearsal takes the locks that its migrations take, beside a running service. These bound how long that waits for it.
const (
	rehearsalTime     = 5 * time.Second
	rehearsalLockWait = "500ms"
)

// untried says why a rehearsal could not judge a migration, and so none of those after it.
type untried struct {
	From   planned
	Reason string
}

func (u untried) Error() string {
	return fmt.Sprintf("the migration %s, and any after it: %s", u.From, u.Reason)
}

// rehearse runs a plan in one transaction, and rolls that back. It returns the error that Migrate would meet, or else perhaps [untried].
// If the plan has migrations of the core, it calls withCoreTables as soon as those have run.
func rehearse(ctx context.Context, db *sql.DB, plan []planned, withCoreTables func(context.Context, *sql.Tx)) error {
	stopped, err := runAndRollBack(ctx, db, plan, withCoreTables)
	if reason := whyUntried(err); reason != "" {
		if err := mayMigrate(ctx, db, plan[stopped:]); err != nil {
			return err
		}
		return untried{plan[stopped], reason}
	}
	switch {
	case postgres.HasCode(err, "42501"):
		return fmt.Errorf("the migration %s is pending, and this user may not apply it (%w); %s", plan[stopped], err, migrateAdvice)
	case err != nil:
		return fmt.Errorf("the migration %s would fail: %w", plan[stopped], err)
	}
	return nil
}

const migrateAdvice = "first run migrate, as a user that owns the tables and has CREATE on the schema"

// runAndRollBack returns the place in the plan at which it met an error.
func runAndRollBack(ctx context.Context, db *sql.DB, plan []planned, withCoreTables func(context.Context, *sql.Tx)) (stopped int, err error) {
	ctx, cancel := context.WithTimeout(ctx, rehearsalTime)
	defer cancel()
	tx, err := db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
	if err != nil {
		return 0, err
	}
	defer tx.Rollback()
	// With the first of these, the core's files leave out building the markers' indexes, which may take minutes.
	if _, err := tx.ExecContext(ctx, `SET LOCAL millrace.rehearsal = on; SET LOCAL lock_timeout = '`+rehearsalLockWait+`'`); err != nil {
		return 0, err
	}
	var myTurn bool
	if err := tx.QueryRowContext(ctx, postgres.TryTurn).Scan(&myTurn); err != nil {
		return 0, err
	}
	if !myTurn {
		return 0, errMigrating
	}
	for i, p := range plan {
		if err := p.rehearse(ctx, tx); ctx.Err() != nil {
			return i, errTooSlow
		} else if err != nil {
			return i, err
		}
		if p.isOfCore() && !slices.ContainsFunc(plan[i+1:], planned.isOfCore) {
			withCoreTables(ctx, tx)
		}
	}
	return 0, nil
}

var (
	errMigrating  = errors.New("another process is migrating")
	errTooSlow    = fmt.Errorf("the trial was cut off after %s", rehearsalTime)
	errNoRollback = errors.New("it does what a rollback would not undo")
)

// outlivesRollback matches the calls that take effect outside the transaction.
var outlivesRollback = regexp.MustCompile(`(?i)\b(setval|dblink\w*|pg_terminate_backend|pg_cancel_backend|PROGRAM)\b`)

func (p planned) isOfCore() bool { return p.Schema.Name == store.Schema.Name }

func (p planned) rehearse(ctx context.Context, tx *sql.Tx) error {
	if !p.inTx || slices.ContainsFunc(p.statements, outlivesRollback.MatchString) {
		return errNoRollback
	}
	// This stands for goose's own row, which would use up a number of its table's sequence.
	versions := p.Schema.VersionTable()
	record := `DO $$ BEGIN IF to_regclass('` + versions + `') IS NULL THEN CREATE TABLE ` + versions + ` (version_id bigint); END IF; END $$;
		EXPLAIN INSERT INTO ` + versions + ` (version_id) VALUES (0)`
	if !p.Schema.IsOwn() {
		if _, err := tx.ExecContext(ctx, record); err != nil {
			return err
		}
	}
	for _, statement := range p.statements {
		// PL/pgSQL refuses a COMMIT anywhere in the text, which would make the rehearsal real.
		if _, err := tx.ExecContext(ctx, `DO `+pq.QuoteLiteral(`BEGIN EXECUTE `+pq.QuoteLiteral(statement)+`; END`)); err != nil {
			return err
		}
	}
	return nil
}

// whyUntried returns "" unless err comes from the way in which the migration was rehearsed, and so says nothing of it.
func whyUntried(err error) string {
	server := postgres.ServerErrorOf(err)
	switch {
	case errors.Is(err, errMigrating), errors.Is(err, errTooSlow), errors.Is(err, errNoRollback):
		return err.Error()
	case server.Code == "":
		return ""
	case server.Code == "55P03", server.Code == "40P01", server.Code == "57014":
		return "it could not get its locks, or end, in a moment: " + server.Message
	case server.Routine == "exec_stmt_dynexecute", // It has a statement such as COMMIT.
		server.Code == "55P04", server.Code == "55006", // It needs an earlier one to have committed: an enum's value, or a deferred trigger.
		server.Class() != "42" && strings.Contains(server.Hint, "transaction"): // An extension has rules for what may share one.
		return "it cannot be tried in one transaction: " + server.Message
	}
	return ""
}

// mayMigrate stands in for a rehearsal. It asks for what a migration ordinarily needs:
// to create in the schema, and to own what the earlier migrations have made.
func mayMigrate(ctx context.Context, db *sql.DB, plan []planned) error {
	for _, p := range plan {
		var may bool
		err := db.QueryRowContext(ctx, `
			SELECT has_schema_privilege(current_schema(), 'CREATE')
			   AND coalesce((SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = to_regclass($1)), true)`,
			p.Schema.VersionTable()).Scan(&may)
		if err != nil {
			return err
		}
		if !may {
			return fmt.Errorf("the migration %s is pending, and this user lacks the rights of the tables' owner; %s", p, migrateAdvice)
		}
	}
	return nil
}
