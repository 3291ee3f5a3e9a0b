package service_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/fstest"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/pgxdb"
	"example.com/millrace/app/pqdb"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

// poolKinds open a pool of four, the smallest that a service takes.
var poolKinds = map[string]func(t *testing.T, url string) (*sql.DB, error){
	"pqdb":        func(_ *testing.T, url string) (*sql.DB, error) { return pqdb.Open(url, pqdb.Options{Size: 4}) },
	"pgxdb":       func(_ *testing.T, url string) (*sql.DB, error) { return pgxdb.Open(url, pgxdb.Options{Size: 4}) },
	"owner's pq":  func(_ *testing.T, url string) (*sql.DB, error) { return plainPool("postgres", url) },
	"owner's pgx": func(_ *testing.T, url string) (*sql.DB, error) { return plainPool("pgx", url) },
	"owner's pgxpool": func(t *testing.T, url string) (*sql.DB, error) {
		pool, err := pgxpool.New(t.Context(), url+"&pool_max_conns=4")
		if err != nil {
			return nil, err
		}
		t.Cleanup(pool.Close)
		return stdlib.OpenDBFromPool(pool), nil
	},
}

func plainPool(driver, url string) (*sql.DB, error) {
	db, err := sql.Open(driver, url)
	if err == nil {
		db.SetMaxOpenConns(4)
		db.SetMaxIdleConns(4)
	}
	return db, err
}

// shop is a running service whose consumer and whose route both run one function on each order.
type shop struct {
	*service.Service
	t     *testing.T
	admin *sql.DB // is not the service's pool
}

type orderFunc = func(ctx context.Context, tx *handlers.Tx, orderID string) error

// onEachPool gives test a way to start a shop, which has the table shop (order_id text) and gives a message one attempt.
func onEachPool(t *testing.T, test func(t *testing.T, start func(orderFunc) shop)) {
	t.Parallel()
	for kind, open := range poolKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			test(t, func(handle orderFunc) shop {
				database := testenv.Database
				if strings.Contains(t.Name(), "owner's") { // A pooler would refuse its search_path.
					database = testenv.DirectDatabase
				}
				url, admin := database(t)
				db, err := open(t, url)
				require.NoError(t, err)
				t.Cleanup(func() { db.Close() })
				return startShop(t, config(t, db, "shop"), admin, handle)
			})
		})
	}
}

func startShop(t *testing.T, c service.Config, admin *sql.DB, handle orderFunc) shop {
	c.MaxAttempts = 1
	c.Modules[0].Consumers = []handlers.Consumer{handlers.Plain("c", "orders", func(ctx context.Context, tx *handlers.Tx, e OrderPlaced) error {
		return handle(ctx, tx, e.OrderID)
	})}
	c.Modules[0].Routes = []handlers.Route{
		handlers.Post("/orders", func(ctx context.Context, tx *handlers.Tx, _ *http.Request, e OrderPlaced) (OrderPlaced, error) {
			return e, handle(ctx, tx, e.OrderID)
		}),
		handlers.Get("/uuid/{id}", func(ctx context.Context, db handlers.SQL, r *http.Request) (id string, err error) {
			return id, db.QueryRowContext(ctx, `SELECT $1::text::uuid::text`, r.PathValue("id")).Scan(&id)
		}),
	}
	svc := migrated(t, c)
	run(t, svc)
	return shop{svc, t, admin}
}

// order sends each order as a message, and waits until all have been applied or parked.
func (s shop) order(orderIDs ...string) {
	s.t.Helper()
	const ended = `SELECT (SELECT count(*) FROM processed_messages) + (SELECT count(*) FROM millrace_dead_letters)`
	before := testenv.Value[int](s.t, s.admin, ended)
	tx, err := s.admin.BeginTx(s.t.Context(), nil)
	require.NoError(s.t, err)
	for _, id := range orderIDs {
		require.NoError(s.t, s.Emit(s.t.Context(), tx, "orders", id, OrderPlaced{id}))
	}
	require.NoError(s.t, tx.Commit())
	testenv.AwaitValue(s.t, s.admin, before+len(orderIDs), ended)
}

func (s shop) post(orderID string) int { return post(s.Handler(), "/orders", orderID) }

func (s shop) value(query string) string {
	return testenv.Value[string](s.t, s.admin, `SELECT coalesce((`+query+`)::text, '')`)
}

func (s shop) rows() string {
	return s.value(`SELECT string_agg(order_id::text, ' ' ORDER BY order_id) FROM shop`)
}

func (s shop) causes() string {
	return s.value(`SELECT string_agg(reason, '; ') FROM millrace_dead_letters`)
}

func insert(ctx context.Context, tx handlers.SQL, value any) error {
	_, err := tx.ExecContext(ctx, `INSERT INTO shop VALUES ($1)`, value)
	return err
}

func TestAHandlerCannotEndItsTransaction(t *testing.T) {
	ends := map[string]func(context.Context, *handlers.Tx) error{
		"query": func(ctx context.Context, tx *handlers.Tx) error {
			return tx.QueryRowContext(ctx, `SELECT 1; END`).Err()
		},
		"commit-call": func(ctx context.Context, _ *handlers.Tx) error { return idempotency.Tx(ctx).Commit() },
	}
	for i, text := range []string{`BEGIN; SELECT 1; COMMIT;`, `SELECT 1; ROLLBACK`, `/**/ COMMIT AND CHAIN`, `ROLLBACK; BEGIN`, `SELECT; PREPARE TRANSACTION 'p'`} {
		ends[fmt.Sprint("handle", i)] = func(ctx context.Context, tx *handlers.Tx) error {
			_, err := tx.ExecContext(ctx, text)
			return err
		}
		ends[fmt.Sprint("raw", i)] = func(ctx context.Context, _ *handlers.Tx) error {
			_, err := idempotency.Tx(ctx).ExecContext(ctx, text)
			return err
		}
	}
	onEachPool(t, func(t *testing.T, start func(orderFunc) shop) {
		s := start(func(ctx context.Context, tx *handlers.Tx, id string) error {
			if err := insert(ctx, tx, id); err != nil || ends[id] == nil {
				return err
			}
			if err := ends[id](ctx, tx); err != nil {
				return err
			}
			return tx.Emit("out", "", OrderPlaced{id})
		})
		for id := range ends {
			assert.Equal(t, http.StatusInternalServerError, s.post(id), id)
			s.order(id, "good-"+id) // Failures alone would be taken for a bad build.
		}
		assert.Empty(t, s.value(`SELECT string_agg(order_id, ' ') FROM shop WHERE order_id NOT LIKE 'good%'`))
		assert.Equal(t, fmt.Sprint(len(ends), " 0 0"), s.value(`SELECT concat_ws(' ', (SELECT count(*) FROM processed_messages), (SELECT count(*) FROM millrace_idempotency_keys),
			(SELECT count(*) FROM millrace_outbox WHERE topic = 'out') + (SELECT count(*) FROM millrace_broker_messages WHERE topic = 'out'))`))
	})
}

func TestAnOversizedErrorSpoilsNoLaterWork(t *testing.T) {
	long := strings.Repeat("x", 31_000)
	onEachPool(t, func(t *testing.T, start func(orderFunc) shop) {
		s := start(func(ctx context.Context, tx *handlers.Tx, id string) error {
			if strings.HasPrefix(id, "long") {
				through := handlers.SQL(tx)
				if strings.HasSuffix(id, "1") {
					through = idempotency.Tx(ctx)
				}
				_, err := through.ExecContext(ctx, `SELECT $1::text::uuid`, long)
				return err
			}
			return insert(ctx, tx, id)
		})
		began := time.Now()
		for i := range 5 { // That is more than the pool has connections.
			assert.Equal(t, http.StatusInternalServerError, s.post(fmt.Sprint("long", i)))
			answer := httptest.NewRecorder()
			s.Handler().ServeHTTP(answer, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/uuid/"+long, nil))
			assert.Equal(t, http.StatusInternalServerError, answer.Code)
		}
		assert.Equal(t, http.StatusCreated, s.post("a"))
		s.order("long", "long1", "b")
		assert.Equal(t, "a b", s.rows())
		assert.Regexp(t, `over 30,000 bytes|invalid input syntax`, s.causes())
		assert.Less(t, time.Since(began), 30*time.Second, "something waited for a deadline")
	})
}

func TestAColumnCanBeWidenedUnderARunningService(t *testing.T) {
	onEachPool(t, func(t *testing.T, start func(orderFunc) shop) {
		var value atomic.Pointer[any]
		s := start(func(ctx context.Context, tx *handlers.Tx, _ string) error { return insert(ctx, tx, *value.Load()) })
		round := 0
		write := func(column string, v any) {
			testenv.Exec(t, s.admin, `TRUNCATE shop; ALTER TABLE shop ALTER order_id TYPE `+column+` USING NULL`)
			value.Store(&v)
			round++
			assert.Equal(t, http.StatusCreated, s.post(fmt.Sprint(round)), column)
			s.order("a", "b", "c", "d", "e")
			assert.Empty(t, s.causes(), column)
		}
		write("int", 1)
		write("bigint", 5_000_000_000)
		write("text", "words")
		write("smallint", 1)
		value.Store(new(any(100_000)))
		assert.Equal(t, http.StatusBadRequest, s.post("too-large"), "a value that does not fit is still refused")
	})
}

func TestAHandlerThatDeallocatesEveryStatementFailsNoOther(t *testing.T) {
	onEachPool(t, func(t *testing.T, start func(orderFunc) shop) {
		texts := map[string]string{"plain": `DEALLOCATE ALL`, "hidden": `DO $$ BEGIN EXECUTE 'DEALLOCATE ALL'; END $$`}
		s := start(func(ctx context.Context, tx *handlers.Tx, id string) error {
			if text, ok := texts[id]; ok {
				if _, err := tx.ExecContext(ctx, text); err != nil {
					return err
				}
			}
			return errors.Join(insert(ctx, tx, id), tx.Emit("out", "", OrderPlaced{id}))
		})
		for id := range texts {
			for i := range 10 {
				assert.Equal(t, http.StatusCreated, s.post(fmt.Sprint(id, i)))
				if i == 4 {
					s.order(id)
				}
			}
		}
		s.order("a", "b", "c")
		assert.Equal(t, "23", s.value(`SELECT count(*) FROM shop WHERE order_id NOT IN ('plain', 'hidden')`), s.causes())
	})
}

func TestOneHandlerSetsThreeHundredThousandTimers(t *testing.T) {
	t.Parallel()
	timers := testenv.Long(30_000, 300_000)
	_, db := testenv.Database(t)
	c := config(t, db, "shop")
	c.HandlerTimeout = testenv.Patience
	s := startShop(t, c, db, func(_ context.Context, tx *handlers.Tx, id string) error {
		for i := range timers {
			if err := tx.Schedule(fmt.Sprint(i), time.Now().Add(time.Hour), "out", "", OrderPlaced{id}); err != nil {
				return err
			}
		}
		return tx.Cancel("7")
	})
	s.order("many")
	assert.Equal(t, fmt.Sprint(timers-1), s.value(`SELECT count(*) FROM millrace_timers`))
}

func TestAPoolThatIsTooSmallIsRefused(t *testing.T) {
	t.Parallel()
	db := ownersPool(t)
	db.SetMaxOpenConns(3)
	c := config(t, db, "shop")
	_, err := service.New(c)
	require.ErrorContains(t, err, "at least 4")
	c.Connections = 10
	_, err = service.New(c)
	assert.ErrorContains(t, err, "the pool opens at most 3")
}

func TestAnOwnersPoolWorksBehindAPooler(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(string) *sql.DB) {
		direct := testenv.Own(t, embedded.Postgres).URL // Its schema need not be named, which a pooler would refuse.
		url := testenv.PgBouncer(t, direct, "default_pool_size = 4", "server_round_robin = 1")
		if strings.HasSuffix(t.Name(), "pgx") {
			url += "&default_query_exec_mode=exec"
		}
		c := config(t, open(url), "shop")
		c.Modules[0].Migrations.(fstest.MapFS)["migrations/002_index.sql"] = &fstest.MapFile{
			Data: []byte("-- +goose NO TRANSACTION\n-- +goose Up\nCREATE INDEX CONCURRENTLY IF NOT EXISTS by_id ON shop (order_id);"),
		}
		s := startShop(t, c, testenv.Open(t, direct), func(ctx context.Context, tx *handlers.Tx, id string) error {
			if id == "bad" {
				return errors.New("it is bad")
			}
			return insert(ctx, tx, id)
		})
		ids := []string{"bad"}
		for i := range 200 {
			ids = append(ids, fmt.Sprint(i))
		}
		s.order(ids...)
		assert.Equal(t, []int{http.StatusCreated, http.StatusCreated}, []int{s.post("posted"), s.post("posted")})
		assert.Equal(t, "201 201", s.value(`SELECT count(*) || ' ' || count(DISTINCT order_id) FROM shop`))
		assert.Equal(t, "it is bad", s.causes())
	})
}
