package interop

import (
	"context"
	"errors"
	"testing"
	"testing/fstest"

	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/idempotency"
)

// Invoice is an event, and a row for GORM and sqlx.
type Invoice struct {
	ID    string `json:"id" db:"id"`
	Cents int64  `json:"cents" db:"cents"`
	Lines []Line `json:"lines" db:"-"`
}

// Line is a row that GORM saves with its invoice.
type Line struct {
	InvoiceID string `json:"-" gorm:"primaryKey"`
	Item      string `json:"item" gorm:"primaryKey"`
}

func (e Invoice) Validate() error { return handlers.CheckID("id", e.ID) }

func invoices(consumers ...handlers.Consumer) handlers.Module {
	return handlers.Module{Name: "invoices", Consumers: consumers, Migrations: fstest.MapFS{"migrations/001_invoices.sql": {Data: []byte(`-- +goose Up
		CREATE TABLE invoices (id text PRIMARY KEY, cents bigint NOT NULL CHECK (cents > 0));
		CREATE TABLE lines (invoice_id text REFERENCES invoices, item text, PRIMARY KEY (invoice_id, item));`)}}}
}

func onBothDrivers(t *testing.T, test func(t *testing.T, newKit func(testing.TB, ...handlers.Module) *handlertest.Kit)) {
	t.Parallel()
	t.Run("pq", func(t *testing.T) { test(t, handlertest.New) })
	t.Run("pgx", func(t *testing.T) { test(t, handlertest.NewOnPgx) })
}

const allInvoices = `SELECT coalesce(string_agg(id || '=' || cents, ' ' ORDER BY id), '') FROM invoices`

var errAfterwards = errors.New("the handler has failed after its writes")

func gormIn(ctx context.Context, db *gorm.DB, tx gorm.ConnPool) *gorm.DB {
	db = db.WithContext(ctx)
	db.Statement.ConnPool = tx
	return db
}

func TestGORMWorksInAHandlersTransaction(t *testing.T) {
	onBothDrivers(t, func(t *testing.T, newKit func(testing.TB, ...handlers.Module) *handlertest.Kit) {
		var db *gorm.DB
		save := func(ctx context.Context, tx *handlers.Tx, e Invoice) error {
			err := gormIn(ctx, db, tx).Session(&gorm.Session{PrepareStmt: e.Cents == 6}).Transaction(func(db *gorm.DB) error {
				// This one breaks a constraint, and is rolled back by itself.
				assert.Error(t, db.Transaction(func(db *gorm.DB) error {
					return errors.Join(db.Create(&Invoice{ID: "undone", Cents: 1}).Error, db.Create(&Invoice{ID: "free"}).Error)
				}))
				return db.Create(&e).Error
			})
			if e.ID == "failing" {
				return errors.Join(err, errAfterwards)
			}
			return errors.Join(err, tx.Emit("saved", e.ID, e))
		}
		saveAll := func(ctx context.Context, tx *handlers.BatchTx, all []Invoice) error {
			return gormIn(ctx, db, tx).Transaction(func(db *gorm.DB) error { return db.Create(&all).Error })
		}
		rollBack := func(ctx context.Context, tx *handlers.Tx, e Invoice) error {
			err := gormIn(ctx, db, tx).Create(&e).Error
			gormIn(ctx, db, tx).Rollback()
			return err
		}
		kit := newKit(t, invoices(handlers.Plain("save", "in", save), handlers.Batch("save-all", "in", saveAll), handlers.Plain("roll-back", "in", rollBack)))
		db, err := gorm.Open(postgres.New(postgres.Config{Conn: kit.DB}), &gorm.Config{Logger: logger.Discard})
		require.NoError(t, err)

		assert.Len(t, kit.CheckOnce("save", Invoice{ID: "a", Cents: 5, Lines: []Line{{Item: "tea"}, {Item: "jam"}}}), 1)
		for _, cents := range []int64{5, 6, 6} { // The last two run with GORM's prepared statements.
			assert.Equal(t, errAfterwards.Error(), kit.Parks("save", Invoice{ID: "failing", Cents: cents, Lines: []Line{{Item: "tea"}}}))
		}
		assert.Contains(t, kit.Parks("roll-back", Invoice{ID: "rolled back", Cents: 7}), "may not commit or roll back")
		kit.Deliver("save-all", Invoice{ID: "b", Cents: 8}, Invoice{ID: "c", Cents: 9})
		assert.Equal(t, "a=5 b=8 c=9", kit.Text(allInvoices))
		assert.EqualValues(t, 2, kit.Int(`SELECT count(*) FROM lines`))
	})
}

func init() { sqlx.BindDriver("", sqlx.DOLLAR) } // A sqlx.Tx that sqlx did not begin has no driver's name.

func sqlxIn(ctx context.Context, db *sqlx.DB) *sqlx.Tx {
	return &sqlx.Tx{Tx: idempotency.Tx(ctx), Mapper: db.Mapper}
}

func TestSqlxWorksInAHandlersTransaction(t *testing.T) {
	onBothDrivers(t, func(t *testing.T, newKit func(testing.TB, ...handlers.Module) *handlertest.Kit) {
		var db *sqlx.DB
		save := func(ctx context.Context, _ *handlers.Tx, e Invoice) error {
			tx := sqlxIn(ctx, db)
			if _, err := tx.NamedExecContext(ctx, `INSERT INTO invoices VALUES (:id, :cents)`, e); err != nil {
				return err
			}
			var saved Invoice
			if err := tx.GetContext(ctx, &saved, tx.Rebind(`SELECT * FROM invoices WHERE id = ?`), e.ID); err != nil {
				return err
			}
			assert.Equal(t, e, saved)
			switch e.ID {
			case "failing":
				return errAfterwards
			case "committing":
				assert.Error(t, tx.Commit())
			case "rolling back":
				return tx.Rollback()
			}
			return nil
		}
		kit := newKit(t, invoices(handlers.Plain("save", "in", save)))
		db = sqlx.NewDb(kit.DB, "postgres")

		kit.CheckOnce("save", Invoice{ID: "a", Cents: 5})
		assert.Contains(t, kit.Parks("save", Invoice{ID: "failing", Cents: 6}), errAfterwards.Error())
		kit.Parks("save", Invoice{ID: "committing", Cents: 7})
		kit.Parks("save", Invoice{ID: "rolling back", Cents: 8})
		assert.Equal(t, "a=5", kit.Text(allInvoices))
	})
}
