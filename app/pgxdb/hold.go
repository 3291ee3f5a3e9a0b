package pgxdb

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"example.com/millrace/internal/postgres"
)

// held is the statements of a transaction that have not been sent yet.
//
// A write is held only once the core has said that nobody needs its error: see [postgres.Tx.HoldWrites].
// All that is held is sent, in order and in one piece, before anything else is, and when a result is asked for.
// So the server runs the same statements in the same order as it would have, and only the waits between them are gone.
//
// If one of them fails, its caller has been told otherwise and has gone on. So nothing more may happen in
// the transaction: every later statement gets that error, ROLLBACK TO as well, and so does the commit.
type held struct {
	tx      context.Context // is nil outside a transaction
	writes  bool            // may be held
	begins  bool            // BEGIN is among them
	failure error

	queries []*pgx.QueuedQuery
	results []*heldResult // one for each
	bytes   int
}

// What is held is sent when it reaches one of these, so that the server has work, and memory is bounded.
const (
	maxHeld      = 256
	maxHeldBytes = 1 << 20
)

var _ postgres.Holder = (*conn)(nil)

// HoldWrites implements [postgres.Holder].
func (c *conn) HoldWrites() { c.held.writes = c.held.tx != nil }

// SendHeld implements [postgres.Holder].
func (c *conn) SendHeld(ctx context.Context) error {
	if !c.held.isDue() {
		return c.held.failure
	}
	ctx, done, err := c.start(ctx)
	if err != nil {
		return err
	}
	defer done()
	return c.sendHeld(ctx)
}

// hold returns nil for a statement that must be sent now.
//
// In a transaction that has failed, the error comes at once. A statement that the connection has not run
// before may be one of a kind, which is not worth preparing, or one that must not stay prepared.
func (c *conn) hold(ctx context.Context, query string, args []driver.NamedValue) *heldResult {
	server := c.native.PgConn()
	if !c.held.writes || c.held.failure != nil || server.IsBusy() || server.TxStatus() == 'E' || ctx.Err() != nil {
		return nil
	}
	if known := c.known[query]; known == nil || !known.isWrite || known.rounds || len(args) > maxArguments {
		return nil
	}
	var copier copier
	copies, ok := copier.arguments(args)
	if !ok {
		return nil
	}
	c.held.bytes += copier.bytes
	return c.queue(ctx, query, copies)
}

func (c *conn) queue(ctx context.Context, query string, args []any) *heldResult {
	result := &heldResult{conn: c, ctx: ctx}
	c.held.queries = append(c.held.queries, &pgx.QueuedQuery{SQL: query, Arguments: args})
	c.held.results = append(c.held.results, result)
	return result
}

// isDue reports whether there is something to send before any other statement.
func (h *held) isDue() bool { return len(h.queries) > 0 && h.failure == nil }

func (h *held) isFull() bool { return len(h.queries) >= maxHeld || h.bytes >= maxHeldBytes }

// isHoldable is true of a statement whose only effects are in its transaction, and on which no other's text depends.
// Not so a SELECT, which may be there to take a lock before the handler does something else.
func isHoldable(c postgres.Command) bool {
	setsTimeout := c.Is("SET") && strings.EqualFold(c[1], "LOCAL") && strings.HasSuffix(c[2], "_timeout")
	return setsTimeout || slices.ContainsFunc([]string{"INSERT", "UPDATE", "DELETE", "MERGE", "WITH"}, c.Is)
}

// noteSavepoint stops holding for a handler that is ready for its writes to fail. Each such failure would undo the work of all.
func (c *conn) noteSavepoint(query string) {
	if !c.held.writes {
		return
	}
	for command := range postgres.Commands(query) {
		if command.Is("SAVEPOINT") {
			c.held.writes = false
		}
	}
}

// sendHeld takes a context from [conn.start].
func (c *conn) sendHeld(ctx context.Context) error {
	if !c.held.isDue() {
		return c.held.failure
	}
	sent, err := c.sendHeldWith(ctx, nil)
	if err == nil {
		err = sent.Close()
		c.held.failure = err
	}
	return err
}

// sendHeldWith also sends one more statement, if next is set. Unless it fails, the caller reads that one's result, and closes.
// pgx reads while it writes, so the replies cannot fill the socket and stop both sides.
func (c *conn) sendHeldWith(ctx context.Context, next *pgx.QueuedQuery) (pgx.BatchResults, error) {
	batch, results, begins := &pgx.Batch{QueuedQueries: c.held.queries}, c.held.results, c.held.begins
	c.held.queries, c.held.results, c.held.bytes, c.held.begins = nil, nil, 0, false
	if next != nil {
		batch.QueuedQueries = append(batch.QueuedQueries, next)
	}

	c.held.failure = errInterrupted // This stands if an argument's method panics.
	sent := c.native.SendBatch(ctx, batch)
	for i, result := range results {
		tag, err := sent.Exec()
		if err != nil {
			_ = sent.Close() // It has the same error.
			if begins && i == 0 && c.native.IsClosed() && postgres.IsTransient(err) && (next == nil || next.SQL != commit) {
				err = fmt.Errorf("%w: %w", postgres.ErrNotBegun, err)
			}
			c.held.failure = err
			settle(results[i:], err)
			return nil, err
		}
		*result = heldResult{rows: tag.RowsAffected()}
	}
	c.held.failure = nil
	return sent, nil
}

var errInterrupted = errors.New("the transaction's writes could not be sent")

// heldResult waits for its statement only if it is asked. Package sql locks the connection for that, as for a statement.
type heldResult struct {
	conn *conn // is nil once the rest is known
	ctx  context.Context
	rows int64
	err  error
}

func settle(results []*heldResult, err error) {
	for _, result := range results {
		*result = heldResult{err: err}
	}
}

func (r *heldResult) RowsAffected() (int64, error) {
	if r.conn == nil {
		return r.rows, r.err
	}
	c, ctx := r.conn, r.ctx
	if ctx.Err() != nil { // It was for the statement, which has returned.
		ctx = c.held.tx
	}
	if err := c.SendHeld(ctx); r.conn != nil {
		// The result is still unknown, and many handlers overlook this error. They must not commit what they make of a zero.
		c.held.failure = cmp.Or(err, sql.ErrTxDone)
		return 0, c.held.failure
	}
	return r.rows, r.err
}

func (*heldResult) LastInsertId() (int64, error) { return driver.RowsAffected(0).LastInsertId() }
