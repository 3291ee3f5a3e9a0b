package pgxdb_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"math/big"
	"math/rand/v2"
	"testing"

	"github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"example.com/millrace/app/pgxdb"
	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/testenv"
)

const (
	debit = `UPDATE accounts SET balance = balance - $2 WHERE id = $1`
	tryTo = debit + ` AND balance >= $2`
	note  = `INSERT INTO notes (text) VALUES ($1)`
)

// script is one run of a handler that does as its event's seed says. It notes all that it learns, so a difference stays in the tables.
type script struct {
	*handlers.Tx
	ctx    context.Context
	random *rand.Rand
	late   []sql.Result
}

func (s *script) account() int { return s.random.IntN(4) }

func (s *script) exec(query string, args ...any) error {
	_, err := s.ExecContext(s.ctx, query, args...)
	return err
}

func (s *script) note(facts ...any) error { return s.exec(note, fmt.Sprintln(facts...)) }

// amount holds a reference, as decimal numbers do.
type amount struct{ n *big.Int }

func (a amount) Value() (driver.Value, error) { return a.n.String(), nil }

var soundSteps = []func(*script) error{
	func(s *script) error { return s.exec(debit, s.account(), -s.random.IntN(60)) },
	func(s *script) error { return s.exec(`UPDATE accounts SET balance = balance + 1`) },
	func(s *script) error { return s.Emit("out", "", Seeded{s.random.Uint32()}) },
	func(s *script) error { // It asks at once.
		result, err := s.ExecContext(s.ctx, tryTo, s.account(), s.random.IntN(150))
		if err != nil {
			return err
		}
		return s.note(result.RowsAffected())
	},
	func(s *script) error { // It asks after other statements, and after its context has ended.
		ctx, cancel := context.WithCancel(s.ctx)
		defer cancel()
		result, err := s.ExecContext(ctx, tryTo, s.account(), s.random.IntN(150))
		s.late = append(s.late, result)
		return err
	},
	func(s *script) error { // It reads what has been written.
		var balance int
		return errors.Join(s.QueryRowContext(s.ctx, `SELECT balance FROM accounts WHERE id = $1`, s.account()).Scan(&balance), s.note(balance))
	},
	func(s *script) error { // So does this, in a type that cannot go with what is held.
		var balances pq.Int64Array
		return errors.Join(s.QueryRowContext(s.ctx, `SELECT array_agg(balance ORDER BY id) FROM accounts`).Scan(&balances), s.note(balances))
	},
	func(s *script) error { // It changes its arguments afterwards.
		n := s.random.IntN(100)
		data, list, nested, sum, words := []byte{byte(n)}, []int{n}, [][]byte{{byte(n)}}, amount{big.NewInt(int64(n))}, []string{"a"}
		err := s.exec(`INSERT INTO notes (text) VALUES (concat($1::bytea, $2::int[], $3::int, $4::bytea[], $5::numeric, $6::text[]))`,
			data, list, &n, nested, sum, pq.Array(&words))
		data[0], list[0], n, nested[0][0], words[0] = 255, -1, -1, 255, "changed"
		sum.n.SetInt64(-1)
		return err
	},
	func(s *script) error {
		document := map[string]int{"n": s.random.IntN(100)}
		defer clear(document)
		return s.exec(`INSERT INTO notes (text) VALUES ($1::jsonb::text)`, document)
	},
	func(s *script) error { // It goes round the handle, in each of three ways.
		_, err := idempotency.Tx(s.ctx).ExecContext(s.ctx, note, "through package sql")
		return err
	},
	func(s *script) error {
		_, err := pgxdb.Tx(s.Tx).Exec(s.ctx, note, "through pgx")
		return err
	},
	func(s *script) error {
		stmt, err := s.PrepareContext(s.ctx, note)
		if err != nil {
			return err
		}
		defer stmt.Close()
		before := s.note("before the prepared one")
		_, err = stmt.ExecContext(s.ctx, "prepared")
		return errors.Join(before, err)
	},
}

var riskySteps = []func(*script) error{
	func(s *script) error { return s.exec(debit, s.account(), 1_000_000) },
	func(s *script) error { return s.exec(debit, "no number", 1) },
	func(s *script) error { return s.exec(debit, s.account(), struct{ Unfit bool }{}) },
	func(s *script) error { return s.exec(`UPDATE no_such_table SET n = $1`, 1) },
	func(*script) error { return errors.New("its own error") },
	func(s *script) error { // It ignores an error.
		_ = s.exec(debit, s.account(), 1_000_000)
		return nil
	},
	func(s *script) error { // It ignores that of the result.
		if result, err := s.ExecContext(s.ctx, debit, s.account(), 1_000_000); err == nil {
			_, _ = result.RowsAffected()
		}
		return nil
	},
	func(s *script) error { // It ignores one that leaves the transaction sound.
		return s.note(s.exec(debit, s.account(), struct{ Unfit bool }{}) != nil)
	},
	func(s *script) error { // It writes on after such a one, and ignores the error of a result.
		_ = s.exec(`SELECT`)
		result, err := s.ExecContext(s.ctx, debit, s.account(), struct{ Unfit bool }{})
		_ = s.note("after the unfit one")
		if err == nil {
			_, _ = result.RowsAffected()
		}
		return nil
	},
	func(s *script) error { // It is ready for an error.
		if err := s.exec(`SAVEPOINT attempt`); err != nil {
			return err
		}
		if err := s.exec(debit, s.account(), s.random.IntN(600)); err != nil {
			return errors.Join(s.exec(`ROLLBACK TO attempt`), s.note("declined", handlers.SQLState(err)))
		}
		return s.exec(`RELEASE attempt`)
	},
	func(s *script) error { // It changes its mind.
		return errors.Join(s.exec(`SAVEPOINT attempt`), s.note("undone"), s.exec(`ROLLBACK TO attempt`))
	},
}

func followScript(ctx context.Context, tx *handlers.Tx, e Seeded) error {
	s := &script{Tx: tx, ctx: ctx, random: rand.New(rand.NewPCG(uint64(e.Seed), 0))}
	for range 1 + s.random.IntN(6) {
		steps := soundSteps
		if s.random.IntN(25) == 0 {
			steps = riskySteps
		}
		if err := steps[s.random.IntN(len(steps))](s); err != nil {
			return err
		}
	}
	for _, result := range s.late {
		if err := s.note(result.RowsAffected()); err != nil {
			return err
		}
	}
	return nil
}

// endOfScripts runs the same handlers each time. They all have one key, so their order is given.
func endOfScripts(t *testing.T, open opener) (end []string) {
	b := newBank(t, open, handlers.Plain("c", "in", followScript).With(handlers.Options{SharedTx: true, SkipParked: true}))
	for range testenv.Long(40, 150) {
		b.deliver(6)
	}
	for _, query := range []string{
		`SELECT string_agg(balance::text, ' ' ORDER BY id) FROM accounts`,
		`SELECT string_agg(text, E'\n' ORDER BY place) FROM notes`,
		`SELECT string_agg(message_id, ' ' ORDER BY message_id) FROM processed_messages`,
		`SELECT string_agg(concat_ws(' ', message_id, attempts, reason), E'\n' ORDER BY id) FROM millrace_dead_letters`,
		`SELECT string_agg(regexp_replace(encode(payload, 'escape'), '"occurredAt":"[^"]*"', ''), E'\n' ORDER BY id) FROM millrace_outbox`,
	} {
		end = append(end, testenv.Value[string](t, b.db, query))
	}
	require.Greater(t, testenv.Value[int](t, b.db, `SELECT count(*) FROM millrace_dead_letters`), 10)
	require.Greater(t, testenv.Value[int](t, b.db, `SELECT count(*) FROM (SELECT FROM notes GROUP BY xmin::text HAVING count(*) > 12) shared`), 5)
	return end
}

func TestAnyMixOfHandlersEndsTheSameWithHeldWritesAsWithout(t *testing.T) {
	t.Parallel()
	want := endOfScripts(t, pools["stdlib"]) // Nothing is held on that pool.
	for _, name := range holdingPools {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			assert.Equal(t, want, endOfScripts(t, pools[name]))
		})
	}
}
