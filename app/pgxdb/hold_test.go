package pgxdb_test

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"math"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/modules"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/testenv"
	"example.com/millrace/pubsub/event"
)

type Seeded struct{ Seed uint32 }

func (Seeded) Validate() error { return nil }

var holdingPools = []string{"ours", "behind PgBouncer", "pgxpool"}

// bank is a consumer on one connection, behind a proxy that counts round trips. It gives each message one attempt.
type bank struct {
	*consume.Consumer
	t       *testing.T
	db      *sql.DB // It reaches the server directly.
	pool    *sql.DB
	proxy   *embedded.Proxy
	sent    int
	outages atomic.Int64
}

func newBank(t *testing.T, open opener, consumer handlers.Consumer) *bank {
	url, db := testenv.DirectDatabase(t, modules.Schemas()...)
	testenv.Exec(t, db, `
		CREATE TABLE accounts (id int PRIMARY KEY, balance int CHECK (balance >= 0));
		CREATE TABLE notes (place serial, text text);
		INSERT INTO accounts SELECT generate_series(0, 3), 100`)
	proxy, err := embedded.NewProxy(url)
	require.NoError(t, err)
	t.Cleanup(proxy.Close)
	b := &bank{t: t, db: db, pool: open(t, proxy.URL), proxy: proxy}
	b.pool.SetMaxOpenConns(1)
	rt := &consume.Runtime{DB: postgres.New(b.pool), MaxAttempts: 1, Log: slog.New(slog.DiscardHandler)}
	rt.Observe = func(r consume.Report) {
		if r.Outcome == scheduler.Waited {
			b.outages.Add(1)
		}
	}
	b.Consumer = rt.Start(consumer)
	t.Cleanup(b.Stop)
	return b
}

// deliver sends n messages at once, under one key, and returns the round trips that they took.
func (b *bank) deliver(n int) int {
	msgs := make([]*message.Message, n)
	for i := range msgs {
		b.sent++
		msgs[i] = message.NewMessage(fmt.Sprint(b.sent), fmt.Appendf(nil, `{"type":"Seeded","Seed":%d}`, b.sent))
		msgs[i].Metadata[event.Key] = "key"
	}
	before := b.proxy.Requests()
	require.NoError(b.t, b.Run(b.t.Context(), msgs...))
	return int(b.proxy.Requests() - before)
}

var shared = handlers.Options{SharedTx: true}

func writeTwice(ctx context.Context, tx *handlers.Tx, e Seeded) error {
	if _, err := tx.ExecContext(ctx, debit, 0, -1); err != nil {
		return err
	}
	if _, err := tx.ExecContext(ctx, note, "credited"); err != nil {
		return err
	}
	return tx.Emit("out", "", e)
}

func TestStatementsTravelTogether(t *testing.T) {
	t.Parallel()
	ask := func(ctx context.Context, tx *handlers.Tx, e Seeded) error {
		result, err := tx.ExecContext(ctx, debit, 0, -1)
		if err == nil {
			_, err = result.RowsAffected()
		}
		return cmp.Or(err, writeTwice(ctx, tx, e))
	}
	read := func(ctx context.Context, tx *handlers.Tx, e Seeded) error {
		return cmp.Or(tx.QueryRowContext(ctx, `SELECT balance FROM accounts WHERE id = $1`, 0).Scan(new(int)), writeTwice(ctx, tx, e))
	}
	const messages, look, beginAndCommit = 20, 1, 2
	for name, c := range map[string]struct {
		consumer handlers.Consumer
		want     int
	}{
		"plain":                {handlers.Plain("c", "in", writeTwice), messages * (beginAndCommit + 2)},
		"shared, only writing": {handlers.Plain("c", "in", writeTwice).With(shared), beginAndCommit + 1},
		"shared, asking":       {handlers.Plain("c", "in", ask).With(shared), beginAndCommit + messages + 1},
		"shared, reading":      {handlers.Plain("c", "in", read).With(shared), beginAndCommit + messages + 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBank(t, pools["ours"], c.consumer)
			fewest := math.MaxInt
			for range 5 { // The first ones prepare their statements.
				fewest = min(fewest, b.deliver(messages))
			}
			assert.Equal(t, look+c.want, fewest)
		})
	}
}

func TestAQueryThatGoesWithHeldWritesReadsAsItDoesAlone(t *testing.T) {
	t.Parallel()
	const query = `
		SELECT true AS a, (-1)::int2 AS b, 2 AS c, 9223372036854775807 AS d, 0.1::float8 AS e, 'é' AS f, ''::varchar(5) AS g, '\x00ff'::bytea AS h,
		       'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid AS i, '{"b": 1, "a": [1.0]}'::jsonb AS j, n AS k, 12.5::numeric(9, 3) AS l,
		       at::date AS m, at::timestamp AS n, at AS o, NULL::int AS p, ''::bytea AS q, NULL::bytea AS r, 'null'::jsonb AS s
		FROM unnest('{0, 0.00, -0.050, 1e20, 10000.0001, 1e-20, NaN, NULL}'::numeric[],
		            '{2027-01-04 10:00:00.000001+02, infinity, -infinity, 0001-01-01 00:00Z}'::timestamptz[]) AS v (n, at)`
	var runs [][]any
	b := newBank(t, pools["ours"], handlers.Plain("c", "in", func(ctx context.Context, tx *handlers.Tx, e Seeded) error {
		require.NoError(t, writeTwice(ctx, tx, e))
		rows, err := tx.QueryContext(ctx, query)
		require.NoError(t, err)
		defer rows.Close()
		types, err := rows.ColumnTypes()
		require.NoError(t, err)
		seen := []any{types}
		for rows.Next() {
			values := make([]any, len(types))
			places := make([]any, len(types))
			for i := range values {
				places[i] = &values[i]
			}
			require.NoError(t, rows.Scan(places...))
			seen = append(seen, values)
		}
		runs = append(runs, seen)
		return rows.Err()
	}).With(shared))
	b.deliver(1)
	b.deliver(2)
	require.Len(t, runs, 3)
	assert.Equal(t, runs[0], runs[2])
}

func TestAConnectionThatWasClosedWhileIdleFailsNoTransactionWhoseBeginIsHeld(t *testing.T) {
	t.Parallel()
	b := newBank(t, pools["ours"], handlers.Plain("c", "in", writeTwice))
	for range 3 {
		require.NoError(t, postgres.New(b.pool).TransactSQL(t.Context(), func(ctx context.Context, tx *sql.Tx) error {
			return tx.QueryRowContext(ctx, note+` RETURNING place`, "once").Scan(new(int))
		}))
		b.proxy.Cut()
	}
	assert.Equal(t, 3, testenv.Value[int](t, b.db, `SELECT count(*) FROM notes`))
}

func TestWorkWhoseCommitWentWithItsBeginIsNotRunAgain(t *testing.T) {
	t.Parallel()
	b := newBank(t, pools["ours"], handlers.Plain("c", "in", writeTwice))
	write := func() error {
		return postgres.New(b.pool).TransactSQL(t.Context(), func(ctx context.Context, tx *sql.Tx) error {
			postgres.TxOf(ctx).HoldWrites()
			_, err := tx.ExecContext(ctx, note, "its reply is lost")
			return err
		})
	}
	require.NoError(t, write())
	b.proxy.LoseReplyTo("its reply is lost")
	require.Error(t, write())
	assert.Equal(t, 2, testenv.Value[int](t, b.db, `SELECT count(*) FROM notes`))
}

func TestAnEventThatTheOutboxRefusesCommitsNothing(t *testing.T) {
	onEachPool(t, func(t *testing.T, open opener) {
		b := newBank(t, open, handlers.Plain("c", "in", writeTwice))
		b.deliver(2)
		testenv.Exec(t, b.db, `ALTER TABLE millrace_outbox ADD CONSTRAINT no_more CHECK (false) NOT VALID`)
		b.deliver(1)
		assert.Contains(t, testenv.Value[string](t, b.db, `SELECT reason FROM millrace_dead_letters`), "no_more")
		assert.Equal(t, 2, testenv.Value[int](t, b.db, `SELECT count(*) FROM notes`))
		assert.Equal(t, 2, testenv.Value[int](t, b.db, `SELECT count(*) FROM processed_messages`))
		assert.Zero(t, b.outages.Load())
	})
}

func TestAHandlersOwnTransactionOnTheSamePoolHoldsNothing(t *testing.T) {
	t.Parallel()
	var b *bank
	var refusals atomic.Int64
	b = newBank(t, pools["ours"], handlers.Plain("c", "in", func(ctx context.Context, _ *handlers.Tx, _ Seeded) error {
		own, err := b.pool.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		defer own.Rollback()
		if _, err := own.ExecContext(ctx, debit, 0, 1000); handlers.SQLState(err) == "23514" {
			refusals.Add(1)
		}
		return nil
	}).With(shared))
	b.pool.SetMaxOpenConns(2)
	b.deliver(6)
	assert.EqualValues(t, 6, refusals.Load())
}

func TestATransactionThatHasLostAHeldWriteCannotBeMended(t *testing.T) {
	t.Parallel()
	b := newBank(t, pools["ours"], handlers.Plain("c", "in", writeTwice))
	b.deliver(1)
	for _, unfit := range []any{1_000_000, struct{}{}} { // The server refuses the one, and pgx the other.
		err := postgres.New(b.pool).Transact(t.Context(), func(ctx context.Context, tx *postgres.Tx) error {
			testenv.Exec(t, tx, `SAVEPOINT start`)
			tx.HoldWrites()
			result, err := tx.ExecContext(ctx, debit, 0, unfit)
			require.NoError(t, err)
			testenv.Exec(t, tx, note, "debited")
			_, _ = result.RowsAffected()
			_, _ = tx.ExecContext(ctx, `ROLLBACK TO start`)
			return nil
		})
		assert.Error(t, err)
	}
}
