package pgxdb_test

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
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/pgxdb"
	"example.com/millrace/app/pqdb"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/handlers/handlertest"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/testenv"
)

func charge(ctx context.Context, tx *handlers.Tx, e OrderPlaced) error {
	return New(pgxdb.Tx(tx)).Charge(ctx, e.OrderID)
}

type opener func(t *testing.T, url string) *sql.DB

func closed(t *testing.T, db *sql.DB, err error) *sql.DB {
	require.NoError(t, err)
	t.Cleanup(func() { db.Close() })
	return db
}

var pools = map[string]opener{
	"ours": func(t *testing.T, url string) *sql.DB {
		db, err := pgxdb.Open(url, pgxdb.Options{})
		return closed(t, db, err)
	},
	"behind PgBouncer": func(t *testing.T, url string) *sql.DB {
		db, err := pgxdb.Open(testenv.PgBouncer(t, url, "server_round_robin = 1"), pgxdb.Options{})
		return closed(t, db, err)
	},
	"pgxpool": func(t *testing.T, url string) *sql.DB { return pgxdb.FromPool(ownersPool(t, url)) },
	"stdlib": func(t *testing.T, url string) *sql.DB {
		db, err := sql.Open("pgx", url)
		return closed(t, db, err)
	},
}

func onLibPq(t *testing.T, url string) *sql.DB {
	db, err := pqdb.Open(url, pqdb.Options{})
	return closed(t, db, err)
}

func onEachPool(t *testing.T, test func(*testing.T, opener)) {
	t.Parallel()
	for name, open := range pools {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, open)
		})
	}
}

// shop is a running service that gives each message one attempt.
type shop struct {
	*service.Service
	t     *testing.T
	db    *sql.DB // It reaches the server directly.
	proxy *embedded.Proxy
}

func newShop(t *testing.T, open opener, consumer handlers.Consumer, routes ...handlers.Route) shop {
	url, db := testenv.DirectDatabase(t)
	proxy, err := embedded.NewProxy(url)
	require.NoError(t, err)
	t.Cleanup(proxy.Close)
	module := billing(consumer)
	module.Routes = routes
	return shop{run(t, open(t, proxy.URL), module), t, db, proxy}
}

func (s shop) place(orderIDs ...string) {
	tx, err := s.db.BeginTx(s.t.Context(), nil)
	require.NoError(s.t, err)
	for _, id := range orderIDs {
		require.NoError(s.t, s.Emit(s.t.Context(), tx, "orders", id, OrderPlaced{id}))
	}
	require.NoError(s.t, tx.Commit())
}

// await returns the causes of the dead letters, once so many messages have been applied or parked.
func (s shop) await(applied, parked int) (causes string) {
	s.t.Helper()
	testenv.AwaitValue(s.t, s.db, applied+parked,
		`SELECT (SELECT count(*) FROM processed_messages) + (SELECT count(*) FROM millrace_dead_letters)`)
	causes = testenv.Value[string](s.t, s.db, `SELECT coalesce(string_agg(reason, E'\n'), '') FROM millrace_dead_letters`)
	require.Equal(s.t, applied, testenv.Value[int](s.t, s.db, `SELECT count(*) FROM processed_messages`), causes)
	return causes
}

func (s shop) charges() string {
	return testenv.Value[string](s.t, s.db, `SELECT coalesce(string_agg(order_id || '=' || cents, ' ' ORDER BY order_id), '') FROM charges`)
}

func cents(n int64) pgtype.Int8 { return pgtype.Int8{Int64: n, Valid: true} }

func TestSqlcsCodeForPgxCommitsWithTheMarker(t *testing.T) {
	onEachPool(t, func(t *testing.T, open opener) {
		work := func(ctx context.Context, tx *handlers.Tx, e OrderPlaced) error {
			q := New(pgxdb.Tx(tx))
			ids := []string{e.OrderID, e.OrderID + "-fee", e.OrderID + "-tip"}
			assert.NoError(t, q.Charge(ctx, ids[0]))
			copied, err := q.AddCharges(ctx, []Charge{{ids[1], cents(1)}, {ids[2], cents(2)}})
			assert.NoError(t, err)
			assert.EqualValues(t, 2, copied)
			var doubled []string
			q.DoubleCharges(ctx, []string{ids[1], "none", ids[2]}, func(_ int, c pgtype.Int8, err error) {
				doubled = append(doubled, fmt.Sprint(c.Int64, " ", errors.Is(err, pgx.ErrNoRows)))
			})
			assert.Equal(t, []string{"2 false", "0 true", "4 false"}, doubled)
			all, err := q.ListCharges(ctx, ids)
			assert.NoError(t, err)
			assert.Equal(t, []Charge{{ids[0], cents(100)}, {ids[1], cents(2)}, {ids[2], cents(4)}}, all)
			_, err = q.GetCharge(ctx, "none")
			assert.ErrorIs(t, err, pgx.ErrNoRows)
			if e.OrderID == "good" {
				return nil
			}
			err = pgxdb.Tx(tx).QueryRow(ctx, `SELECT 1 / (n - 2) FROM generate_series(1, 2) n`).Scan(new(int))
			assert.ErrorAs(t, err, new(*pgconn.PgError))
			return err
		}
		s := newShop(t, open, handlers.Plain("charge", "orders", work))
		s.place("good", "bad")
		assert.Contains(t, s.await(1, 1), "division by zero")
		assert.Equal(t, "good=100 good-fee=2 good-tip=4", s.charges())
	})
}

func TestBatchHandlersAndRoutesHaveAHandleToo(t *testing.T) {
	onEachPool(t, func(t *testing.T, open opener) {
		chargeAll := func(ctx context.Context, tx *handlers.BatchTx, events []OrderPlaced) error {
			_, err := pgxdb.Tx(tx).CopyFrom(ctx, pgx.Identifier{"charges"}, []string{"order_id", "cents"},
				pgx.CopyFromSlice(len(events), func(i int) ([]any, error) { return []any{events[i].OrderID, 1}, nil }))
			return err
		}
		post := func(ctx context.Context, tx *handlers.Tx, _ *http.Request, e OrderPlaced) (OrderPlaced, error) {
			return e, charge(ctx, tx, e)
		}
		get := func(ctx context.Context, db handlers.SQL, _ *http.Request) (Charge, error) {
			return New(pgxdb.Tx(db)).GetCharge(ctx, "posted")
		}
		s := newShop(t, open, handlers.Batch("charge", "orders", chargeAll), handlers.Post("/orders", post), handlers.Get("/order", get))
		s.place("a", "b")
		s.await(2, 0)
		request := func(method, path string) string {
			r := httptest.NewRequestWithContext(t.Context(), method, path, strings.NewReader(`{"orderId":"posted"}`))
			r.Header.Set("Idempotency-Key", "one")
			w := httptest.NewRecorder()
			s.Handler().ServeHTTP(w, r)
			return w.Body.String()
		}
		request(http.MethodPost, "/orders")
		request(http.MethodPost, "/orders")
		assert.JSONEq(t, `{"OrderID":"posted","Cents":100}`, request(http.MethodGet, "/order"))
		assert.Equal(t, "a=1 b=1 posted=100", s.charges())
	})
}

func TestPgxsHelpersReadAHandlesResults(t *testing.T) {
	t.Parallel()
	work := func(ctx context.Context, tx *handlers.Tx, _ OrderPlaced) error {
		db := pgxdb.Tx(tx)
		const two = `SELECT 'o' || n AS order_id, nullif(n, 2)::bigint AS cents FROM generate_series(1, @last::int) n`
		rows, _ := db.Query(ctx, two, pgx.NamedArgs{"last": 2})
		structs, err := pgx.CollectRows(rows, pgx.RowToStructByName[Charge])
		assert.NoError(t, err)
		assert.Equal(t, []Charge{{"o1", cents(1)}, {OrderID: "o2"}}, structs)
		assert.Equal(t, "SELECT 2", rows.CommandTag().String())

		var maps []map[string]any
		batch := &pgx.Batch{}
		batch.Queue(two, pgx.NamedArgs{"last": 2}).Query(func(rows pgx.Rows) (err error) {
			maps, err = pgx.CollectRows(rows, pgx.RowToMap)
			return errors.Join(err, New(db).Charge(ctx, "from a callback"))
		})
		assert.NoError(t, db.SendBatch(ctx, batch).Close())
		assert.Equal(t, []map[string]any{{"order_id": "o1", "cents": int64(1)}, {"order_id": "o2", "cents": nil}}, maps)

		batch = &pgx.Batch{}
		batch.Queue(`SELECT 1`)
		batch.Queue(`SELECT 1 / (random() * 0)::int`)
		batch.Queue(`SELECT 3`).Exec(func(pgconn.CommandTag) error { return errors.New("a later callback has run") })
		return db.SendBatch(ctx, batch).Close()
	}
	kit := handlertest.NewOnPgx(t, billing(handlers.Plain("charge", "orders", work)))
	assert.Contains(t, kit.Parks("charge", OrderPlaced{"a"}), "division by zero")
}

func TestAHandleCannotEndItsTransaction(t *testing.T) {
	onEachPool(t, func(t *testing.T, open opener) {
		work := func(ctx context.Context, tx *handlers.Tx, e OrderPlaced) error {
			db := pgxdb.Tx(tx)
			assert.NoError(t, charge(ctx, tx, e))
			_, err := db.Exec(ctx, `SELECT 1; /* now */ commit`)
			assert.Error(t, err)
			assert.Error(t, db.QueryRow(ctx, `END`).Scan())
			batch := &pgx.Batch{}
			batch.Queue(`COMMIT AND CHAIN`)
			return errors.Join(db.SendBatch(ctx, batch).Close(), errors.New("it fails afterwards"))
		}
		s := newShop(t, open, handlers.Plain("charge", "orders", work))
		s.place("a")
		s.await(0, 1)
		assert.Empty(t, s.charges())
	})
}

func TestAHandleAndItsRowsEndWithTheTransaction(t *testing.T) {
	onEachPool(t, func(t *testing.T, open opener) {
		kept, leftOpen := make(chan pgxdb.Handle, 1), make(chan pgx.Rows, 1)
		work := func(ctx context.Context, tx *handlers.Tx, e OrderPlaced) error {
			rows, err := pgxdb.Tx(tx).Query(ctx, `SELECT generate_series(1, 10000)`)
			kept <- pgxdb.Tx(tx)
			leftOpen <- rows
			return errors.Join(err, charge(ctx, tx, e))
		}
		s := newShop(t, open, handlers.Plain("charge", "orders", work))
		s.place("a")
		s.await(1, 0)

		assert.ErrorIs(t, New(<-kept).Charge(t.Context(), "late"), pgx.ErrTxClosed)
		rows := <-leftOpen
		require.True(t, rows.Next())
		assert.ErrorIs(t, rows.Scan(new(int)), pgx.ErrTxClosed)
		assert.Equal(t, "a=100", s.charges())
	})
}

func TestAHandlerThatIsAbandonedLosesItsHandle(t *testing.T) {
	testenv.Slow(t)
	onEachPool(t, func(t *testing.T, open opener) {
		goOn, late := make(chan struct{}), make(chan error, 2)
		work := func(_ context.Context, tx *handlers.Tx, e OrderPlaced) error {
			ctx := context.Background()
			assert.NoError(t, charge(ctx, tx, e))
			if e.OrderID == "copying" {
				_, _ = pgxdb.Tx(tx).CopyFrom(ctx, pgx.Identifier{"charges"}, []string{"order_id"}, pgx.CopyFromFunc(func() ([]any, error) {
					<-goOn
					return nil, nil
				}))
			}
			<-goOn
			late <- charge(ctx, tx, e)
			return nil
		}
		s := newShop(t, open, handlers.Plain("charge", "orders", work).With(handlers.Options{Timeout: 300 * time.Millisecond}))
		s.place("waiting", "copying")
		s.await(0, 2)
		close(goOn)
		assert.ErrorIs(t, testenv.Receive(t, late), pgx.ErrTxClosed)
		assert.ErrorIs(t, testenv.Receive(t, late), pgx.ErrTxClosed)
		assert.Empty(t, s.charges())
	})
}

func TestRowsOfPackageSQLThatAreLeftOpenDoNotStallAMessage(t *testing.T) {
	test := func(t *testing.T, open opener) {
		work := func(ctx context.Context, tx *handlers.Tx, e OrderPlaced) error {
			rows, err := tx.QueryContext(ctx, `INSERT INTO charges SELECT $1, 1 RETURNING repeat('x', 100000)`, e.OrderID) //nolint:rowserrcheck,sqlclosecheck // That is the mistake.
			if err == nil {
				rows.Next()
			}
			return errors.Join(err, tx.Emit("charged", "", e))
		}
		s := newShop(t, open, handlers.Plain("charge", "orders", work))
		s.place("a", "b", "c")
		s.await(3, 0)
		assert.Equal(t, "a=1 b=1 c=1", s.charges())
	}
	t.Run("pq", func(t *testing.T) { test(t, onLibPq) })
	onEachPool(t, test)
}

func TestAHandlersOwnMistakeOnPgxIsNoOutage(t *testing.T) {
	onEachPool(t, func(t *testing.T, open opener) {
		work := func(ctx context.Context, tx *handlers.Tx, e OrderPlaced) (err error) {
			switch e.OrderID {
			case "slow":
				_, err = pgxdb.Tx(tx).Exec(ctx, `SELECT pg_sleep(60)`)
			case "panicking":
				_, err = pgxdb.Tx(tx).CopyFrom(ctx, pgx.Identifier{"charges"}, []string{"order_id"},
					pgx.CopyFromFunc(func() ([]any, error) { panic("in the source") }))
			case "busy":
				rows, _ := tx.QueryContext(ctx, `SELECT generate_series(1, 3)`) //nolint:rowserrcheck // They are never read.
				defer rows.Close()
				_, err = tx.ExecContext(ctx, `SELECT 1`)
			}
			return err
		}
		s := newShop(t, open, handlers.Plain("charge", "orders", work).With(handlers.Options{Timeout: time.Second}))
		s.place("slow", "panicking", "busy")
		causes := s.await(0, 3)
		for _, cause := range []string{"timed out", "in the source", "still open"} {
			assert.Contains(t, causes, cause)
		}
	})
}

func TestALostConnectionUnderAHandleSpendsNoAttempt(t *testing.T) {
	testenv.Slow(t)
	for _, fault := range []string{"cut", "silent"} {
		t.Run(fault, func(t *testing.T) {
			onEachPool(t, func(t *testing.T, open opener) {
				var s shop
				var failed atomic.Bool
				ready := make(chan struct{})
				work := func(ctx context.Context, tx *handlers.Tx, e OrderPlaced) error {
					<-ready
					switch {
					case failed.Swap(true):
					case fault == "cut":
						s.proxy.LoseReplyTo("name: Charge")
					default:
						s.proxy.Silence()
						defer s.proxy.Cut() // The server learns that the connections are gone.
					}
					return charge(ctx, tx, e)
				}
				s = newShop(t, open, handlers.Plain("charge", "orders", work).With(handlers.Options{Timeout: time.Second}))
				close(ready)
				s.place("a")
				s.await(1, 0)
				assert.Equal(t, "a=100", s.charges())
			})
		})
	}
}

func TestAWidenedColumnOrADeallocationParksNothingOnPgx(t *testing.T) {
	onEachPool(t, func(t *testing.T, open opener) {
		work := func(ctx context.Context, tx *handlers.Tx, e OrderPlaced) error {
			amount := int64(1)
			if strings.HasPrefix(e.OrderID, "large") {
				amount = 1 << 40
			}
			if e.OrderID == "deallocating" {
				_, err := pgxdb.Tx(tx).Exec(ctx, `DEALLOCATE ALL`)
				assert.NoError(t, err)
			}
			if _, err := pgxdb.Tx(tx).Exec(ctx, `INSERT INTO charges VALUES ($1, $2)`, e.OrderID, amount); err != nil {
				return err
			}
			_, err := New(pgxdb.Tx(tx)).AddCharges(ctx, []Charge{{e.OrderID, cents(amount)}})
			return err
		}
		s := newShop(t, open, handlers.Plain("charge", "orders", work))
		wave := func(name string) {
			for i := range 20 {
				s.place(fmt.Sprint(name, i))
			}
		}
		wave("small")
		s.await(20, 0)
		testenv.Exec(t, s.db, `ALTER TABLE charges ALTER cents TYPE bigint`)
		wave("after")
		wave("large")
		s.await(60, 0)
		s.place("deallocating")
		wave("last")
		s.await(81, 0)
	})
}

func TestAWidenedColumnIsNotRoundedAsItWas(t *testing.T) {
	t.Parallel()
	url, setUp := testenv.DirectDatabase(t)
	testenv.Exec(t, setUp, `CREATE TABLE t (at date)`)
	db, err := pgxdb.Open(url, pgxdb.Options{Size: 1})
	closed(t, db, err)
	noon := time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC)
	testenv.Exec(t, db, `INSERT INTO t VALUES ($1)`, noon)
	testenv.Exec(t, setUp, `DELETE FROM t; ALTER TABLE t ALTER at TYPE timestamptz`)
	testenv.Exec(t, db, `INSERT INTO t VALUES ($1)`, noon)
	assert.Equal(t, noon, testenv.Value[time.Time](t, setUp, `SELECT at FROM t`).UTC())
}

func TestAHandleOnLibPqSaysWhatToChange(t *testing.T) {
	t.Parallel()
	s := newShop(t, onLibPq, handlers.Plain("charge", "orders", charge))
	s.place("a")
	assert.Contains(t, s.await(0, 1), "add driver=pgx to DATABASE_URL")
	assert.ErrorContains(t, New(pgxdb.Tx(new(sql.Tx))).Charge(t.Context(), "a"), "the transaction that the service gives")
}
