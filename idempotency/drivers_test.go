package idempotency_test

import (
	"context"
	"database/sql"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
)

func TestAFailedRequestSaysWhetherItMayHaveCommittedOnBothDrivers(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(url string) *sql.DB) {
		url, setUp := testenv.Database(t, postgres.Schema{Name: "idempotency", Files: idempotency.Migrations})
		testenv.Exec(t, setUp, `CREATE TABLE t (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)`)
		db := open(url)
		for statement, status := range map[string]int{
			`SELECT 1/0`:                    http.StatusInternalServerError,
			`INSERT INTO t VALUES (1), (1)`: http.StatusInternalServerError,
			`INSERT INTO t VALUES (2)`:      http.StatusOK,

			`SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(60)`: http.StatusServiceUnavailable,
		} {
			r, w := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", nil), httptest.NewRecorder()
			r.Header.Set("Idempotency-Key", testenv.Name())
			idempotency.HTTP(db, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				_, _ = idempotency.Tx(r.Context()).ExecContext(r.Context(), statement) // The route overlooks its error.
			})).ServeHTTP(w, r)
			assert.Equal(t, status, w.Code, statement)
		}
	})
}

func TestACommitAfterAFailedStatementIsNotInDoubt(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(url string) *sql.DB) {
		tx, err := open(testenv.URL(t, "postgres")).BeginTx(t.Context(), nil)
		require.NoError(t, err)
		_, err = tx.ExecContext(t.Context(), `SELECT 1/0`)
		require.Error(t, err)
		err = idempotency.Commit(tx)
		require.Error(t, err)
		assert.NotErrorIs(t, err, idempotency.ErrInDoubt)
	})
}

func TestACommitThatPgxStopsWaitingForIsInDoubt(t *testing.T) {
	t.Parallel()
	proxy, err := embedded.NewProxy(testenv.URL(t, "postgres"))
	require.NoError(t, err)
	defer proxy.Close()
	db, err := sql.Open("pgx", proxy.URL)
	require.NoError(t, err)
	defer db.Close()

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	tx, err := db.BeginTx(ctx, nil)
	require.NoError(t, err)
	held, release := proxy.Hold("commit")
	defer release()
	go func() {
		<-held
		cancel()
	}()
	assert.ErrorIs(t, idempotency.Commit(tx), idempotency.ErrInDoubt)
}

func TestOnAPlainPoolAHandlerThatEndsItsTransactionCommitsNoMarker(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(string) *sql.DB) {
		url, admin := testenv.Database(t, postgres.Schema{Name: "idempotency", Files: idempotency.Migrations})
		testenv.Exec(t, admin, `CREATE TABLE effects (id bytea)`)
		b := &bench{idempotency.Config{DB: open(url), Consumer: "test"}, t, url}
		b.DB.SetMaxOpenConns(1)
		running := func(text string, args ...any) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				if _, err := record(msg); err != nil {
					return nil, err
				}
				_, err := idempotency.Tx(msg.Context()).ExecContext(msg.Context(), text, args...)
				return nil, err
			}
		}
		for _, text := range []string{`BEGIN; SELECT; COMMIT;`, `SELECT; ROLLBACK`, `ROLLBACK AND CHAIN`, `END`} {
			assert.ErrorIs(t, b.deliver("a", running(text)), idempotency.ErrTxEnded, text)
		}
		assert.Error(t, b.deliver("a", running(`SELECT $1::text::uuid`, strings.Repeat("x", 31_000))))
		assert.Zero(t, b.rows("effects")+b.rows("processed_messages"))

		require.NoError(t, b.deliver("a", running(`SAVEPOINT s; ROLLBACK TO s`)))
		assert.Equal(t, 1, b.rows("effects"))
	})
}

func TestOnAPlainPoolAnOversizedErrorThatIsHiddenSpoilsNoLaterWork(t *testing.T) {
	testenv.EachPlainDriver(t, func(t *testing.T, open func(string) *sql.DB) {
		testenv.Slow(t)
		url, admin := testenv.Database(t, postgres.Schema{Name: "idempotency", Files: idempotency.Migrations})
		testenv.Exec(t, admin, `CREATE TABLE effects (id bytea)`)
		b := &bench{idempotency.Config{DB: open(url), Consumer: "test"}, t, url}
		b.DB.SetMaxOpenConns(1)

		answered := make(chan int)
		go func() {
			r, w := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", nil), httptest.NewRecorder()
			r.Header.Set("Idempotency-Key", testenv.Name())
			idempotency.HTTP(b.DB, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				_, err := idempotency.Tx(r.Context()).ExecContext(r.Context(), `SELECT $1::text::uuid`, strings.Repeat("x", 31_000))
				assert.Error(t, err)
			})).ServeHTTP(w, r)
			answered <- w.Code
		}()
		assert.GreaterOrEqual(t, testenv.Receive(t, answered), http.StatusInternalServerError)

		vague := errors.New("could not save")
		failed := make(chan error)
		go func() {
			failed <- b.deliver("a", func(msg *message.Message) ([]*message.Message, error) {
				_, err := idempotency.Tx(msg.Context()).ExecContext(msg.Context(), `SELECT repeat('x', 31000)::uuid`) // lib/pq sends this another way.
				assert.Error(t, err)
				return nil, vague
			})
		}()
		assert.ErrorIs(t, testenv.Receive(t, failed), vague)

		require.NoError(t, b.deliver("a", record))
		assert.Equal(t, 1, b.rows("effects"))
	})
}
