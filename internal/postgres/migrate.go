package postgres

import (
	"context"
	"database/sql"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"testing/fstest"
	"time"

	"github.com/lib/pq"
	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/database"

	"example.com/millrace/internal/pause"
)

// limits are set in each transaction of a migration. It soon gives up on a lock, since consumers queue behind it
// and it can be tried again. A statement outside a transaction waits, since giving up would leave it half done.
const limits = "SET LOCAL lock_timeout = '5s';\nSET LOCAL statement_timeout = '1h';\nSET LOCAL idle_in_transaction_session_timeout = '1h';\n"

// Migrate applies what is missing: Millrace's own files in one transaction, and then the others with goose.
// Replicas that start together take turns. It leaves nothing in a session, so the pool may be anyone's.
func Migrate(ctx context.Context, db *sql.DB, schemas ...Schema) error {
	ctx = Migrating(ctx)
	pending, err := Pending(ctx, db, schemas...)
	if err != nil {
		return err
	}
	others := slices.DeleteFunc(slices.Clone(pending), func(m Migration) bool { return m.Schema.IsOwn() })
	own := slices.DeleteFunc(pending, func(m Migration) bool { return !m.Schema.IsOwn() })
	if len(own) > 0 {
		if err := applyOwn(ctx, db, own); err != nil {
			return err
		}
	}
	if len(others) > 0 {
		return applyWithGoose(ctx, db, others)
	}
	return nil
}

// applyOwn need not ask again what is pending once its turn has come, since each file does.
func applyOwn(ctx context.Context, db *sql.DB, pending []Migration) error {
	turn, err := awaitTurn(ctx, db)
	if err != nil {
		return err
	}
	defer turn.Rollback()
	for _, m := range pending {
		source, err := m.Source()
		if err != nil {
			return err
		}
		if _, err := turn.ExecContext(ctx, source); err != nil {
			return fmt.Errorf("migrate %s: %w", m.File, err)
		}
	}
	return turn.Commit()
}

// applyWithGoose needs two connections: one holds the lock while goose works on the other.
func applyWithGoose(ctx context.Context, db *sql.DB, pending []Migration) error {
	turn, err := awaitTurn(ctx, db)
	if err != nil {
		return err
	}
	defer turn.Rollback()
	for _, m := range pending {
		if err := dropHalfBuiltIndexes(ctx, db, m); err != nil {
			return fmt.Errorf("migrate %s: %w", m.Schema.Name, err)
		}
	}
	for _, m := range slices.CompactFunc(pending, func(a, b Migration) bool { return a.Schema.Name == b.Schema.Name }) {
		if err := up(ctx, db, m.Schema); err != nil {
			return fmt.Errorf("migrate %s: %w", m.Schema.Name, err)
		}
	}
	return nil
}

// TryTurn takes the lock under which migrations run, if it is free.
const TryTurn = `SELECT pg_try_advisory_xact_lock(hashtextextended(coalesce(current_schema(), '') || ' migrations', 0))`

// awaitTurn returns a transaction that holds the lock. It polls, since a statement that waited
// would hold a snapshot, which CREATE INDEX CONCURRENTLY on the other replica would wait for in its turn.
// Between tries it leaves a pooler's sessions to that replica.
func awaitTurn(ctx context.Context, db *sql.DB) (*sql.Tx, error) {
	for {
		tx, err := db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
		if err != nil {
			return nil, err
		}
		var myTurn bool
		err = tx.QueryRowContext(ctx, TryTurn).Scan(&myTurn)
		if myTurn {
			// This comes second because, on pgx, a query keeps its snapshot until the next statement.
			if _, err = tx.ExecContext(ctx, limits); err == nil {
				return tx, nil
			}
		}
		tx.Rollback()
		if err != nil {
			return nil, fmt.Errorf("take the lock for migrations: %w", err)
		}
		if !pause.For(ctx, 50*time.Millisecond) {
			return nil, fmt.Errorf("wait for another replica's migrations: %w", ctx.Err())
		}
	}
}

var (
	upLine        = regexp.MustCompile(`(?im)^--\s*\+goose\s+Up\s*\n`)
	noTransaction = regexp.MustCompile(`(?im)^--\s*\+goose\s+NO TRANSACTION`)
)

// up runs goose. That has no hook at the start of its transactions, so it gets files that begin with the limits.
func up(ctx context.Context, db *sql.DB, schema Schema) error {
	limited := fstest.MapFS{}
	for _, path := range schema.paths() {
		source, err := fs.ReadFile(schema.Files, path)
		if err != nil {
			return err
		}
		if !noTransaction.Match(source) {
			source = upLine.ReplaceAll(source, []byte("${0}"+limits))
		}
		limited[path] = &fstest.MapFile{Data: source}
	}
	store, err := database.NewStore(goose.DialectPostgres, schema.VersionTable())
	if err != nil {
		return err
	}
	provider, err := Schema{Files: limited}.Provider(goose.DialectCustom, db, goose.WithStore(versions{store.(database.StoreExtender)}))
	if err != nil {
		return err
	}
	_, err = provider.Up(ctx)
	return err
}

// versions records a version with no arguments. After a migration outside any transaction,
// a pooler could give the two steps in which lib/pq sends them to different sessions.
type versions struct{ database.StoreExtender }

func (v versions) Insert(ctx context.Context, db database.DBTxConn, r database.InsertRequest) error {
	_, err := db.ExecContext(ctx, fmt.Sprintf(`INSERT INTO %s (version_id, is_applied) VALUES (%d, true)`, v.Tablename(), r.Version))
	return err
}

var concurrentIndex = regexp.MustCompile(
	`(?i)CREATE\s+(?:UNIQUE\s+)?INDEX\s+CONCURRENTLY\s+IF\s+NOT\s+EXISTS\s+("[^"]+"|\w+)`)

// dropHalfBuiltIndexes removes what an interrupted run of a migration left. Otherwise
// IF NOT EXISTS would accept the invalid index, and the migration would count as applied.
func dropHalfBuiltIndexes(ctx context.Context, db *sql.DB, m Migration) error {
	source, err := m.Source()
	if err != nil {
		return err
	}
	for _, match := range concurrentIndex.FindAllStringSubmatch(source, -1) {
		index := match[1]
		var invalid bool
		err := db.QueryRowContext(ctx,
			`SELECT EXISTS (SELECT FROM pg_index WHERE indexrelid = to_regclass(`+pq.QuoteLiteral(index)+`) AND NOT indisvalid)`).Scan(&invalid)
		if err == nil && invalid {
			_, err = db.ExecContext(ctx, `DROP INDEX CONCURRENTLY `+index)
		}
		if err != nil {
			return fmt.Errorf("drop the half-built index %s: %w", index, err)
		}
	}
	return nil
}
