package handlertest_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"

	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
)

type Visited struct {
	Page string `json:"page"`
}

func (Visited) Validate() error { return nil }

// The schema has what makes tables hard to compare or to put back.
var migrations = fstest.MapFS{"migrations/001_visits.sql": {Data: []byte(`-- +goose Up
	CREATE TABLE "Pages" (id text PRIMARY KEY, t int NOT NULL, twice int GENERATED ALWAYS AS (t * 2) STORED, extra jsonb DEFAULT 'null');
	CREATE TABLE visits (id int GENERATED ALWAYS AS IDENTITY, page text REFERENCES "Pages", token uuid DEFAULT gen_random_uuid(), at timestamptz(0) DEFAULT now());
	CREATE TABLE never_written (page text REFERENCES "Pages");
	INSERT INTO "Pages" VALUES ('home', 0);
	INSERT INTO visits (page) VALUES ('home');`)}}

func count(ctx context.Context, db handlers.SQL, e Visited) error {
	_, err := db.ExecContext(ctx, `WITH counted AS (UPDATE "Pages" SET t = t + 1 WHERE id = $1) INSERT INTO visits (page) VALUES ($1)`, e.Page)
	return err
}

func newKit(t testing.TB, handle func(context.Context, *handlers.Tx, Visited) error) *handlertest.Kit {
	return handlertest.New(t, handlers.Module{Name: "visits", Migrations: migrations, Consumers: []handlers.Consumer{handlers.Plain("count", "visits", handle)}})
}

func TestCheckOncePassesAHandlerWithGeneratedValues(t *testing.T) {
	t.Parallel()
	kit := newKit(t, func(ctx context.Context, tx *handlers.Tx, e Visited) error {
		if err := count(ctx, tx, e); err != nil {
			return err
		}
		return tx.Emit("echoes", rand.Text(), Visited{rand.Text()})
	})
	assert.Len(t, kit.CheckOnce("count", Visited{"home"}), 1)
	assert.Equal(t, "(home,1,2,null)", kit.Text(`SELECT p::text FROM "Pages" p`))
	assert.EqualValues(t, 2, kit.Int(`SELECT count(*) FROM visits`))
}

// failing records the kit's verdict in place of failing the test.
type failing struct {
	testing.TB
	report string
}

func (f *failing) Errorf(format string, args ...any) { f.report += fmt.Sprintf(format, args...) }
func (f *failing) Failed() bool                      { return f.report != "" }
func (f *failing) FailNow()                          { runtime.Goexit() }

func TestCheckOnceCatchesAWriteOutsideTheTransaction(t *testing.T) {
	t.Parallel()
	verdict := &failing{TB: t}
	var kit *handlertest.Kit
	kit = newKit(verdict, func(ctx context.Context, _ *handlers.Tx, e Visited) error { return count(ctx, kit.DB, e) })

	judge(func() { kit.CheckOnce("count", Visited{"home"}) })
	assert.Contains(t, verdict.report, "a failure before the commit did not end as a single delivery does")
	assert.Contains(t, verdict.report, `t=2 twice=4`)
}

// judge runs a check that may end its goroutine.
func judge(check func()) {
	var running sync.WaitGroup
	running.Go(check)
	running.Wait()
}

type Tracked struct {
	ID     string    `json:"id"`
	Visits []Visited `json:"visits"`
}

func (Tracked) Validate() error { return nil }

func TestCheckRepeatableCatchesARandomValueUnlessItIsNamed(t *testing.T) {
	t.Parallel()
	verdict := &failing{TB: t}
	kit := newKit(verdict, func(_ context.Context, tx *handlers.Tx, _ Visited) error {
		return tx.Emit("echoes", "", Tracked{tx.NewID("id_"), []Visited{{rand.Text()}}})
	})
	judge(func() { kit.CheckRepeatable("count", Visited{"home"}, "visits.page") })
	assert.Empty(t, verdict.report)
	judge(func() { kit.CheckRepeatable("count", Visited{"home"}, "id") })
	assert.Regexp(t, `(?s)visits.page.*Mint ids with tx.NewID`, verdict.report)
}

func TestTheKitFailsATestWhoseHandlerNeverRan(t *testing.T) {
	t.Parallel()
	verdict := &failing{TB: t}
	kit := newKit(verdict, func(context.Context, *handlers.Tx, Visited) error { return nil })
	for _, check := range []func(){
		func() { kit.Deliver("count", Tracked{}) },
		func() { kit.CheckOnce("count", Tracked{}) },
		func() { kit.Publish("visits", Tracked{}) },
		func() { kit.Ignores("count", Visited{}) },
	} {
		verdict.report = ""
		judge(check)
		assert.Regexp(t, "does not handle the type Tracked|was not ignored", verdict.report)
	}
}

func TestTheKitCatchesAHandlerThatCannotShareATransaction(t *testing.T) {
	t.Parallel()
	for statement, want := range map[string]string{
		`UPDATE "Pages" SET t = t + 1`:                                                      "^$",
		`CREATE TEMPORARY TABLE scratch (n int) ON COMMIT DROP`:                             "fail in one transaction",
		`UPDATE "Pages" SET t = t + 1, extra = to_jsonb(xmin <> xid(pg_current_xact_id()))`: "one transaction did not end as",
	} {
		verdict := &failing{TB: t}
		run := func(ctx context.Context, tx *handlers.Tx, _ Visited) error {
			_, err := tx.ExecContext(ctx, statement)
			return err
		}
		kit := handlertest.New(verdict, handlers.Module{Name: "visits", Migrations: migrations, Consumers: []handlers.Consumer{
			handlers.Plain("count", "visits", run).With(handlers.Options{SharedTx: true}),
		}})
		judge(func() { kit.CheckOnce("count", Visited{"home"}) })
		assert.Regexp(t, want, verdict.report, statement)
	}
}
