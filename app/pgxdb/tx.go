package pgxdb

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"example.com/millrace/internal/postgres"
)

// BeginWith is for a connection of [Open]'s. Its context never ends, which would leave a commit in doubt. The socket has a deadline.
//
// Behind a pooler BEGIN is never held. pgx would have the statements after it described first, without its settings.
func (c *conn) BeginWith(ctx context.Context, text string) (driver.Tx, error) {
	if postgres.MayHoldBegin(ctx) && c.keepsStatements {
		c.held = held{tx: ctx, begins: true}
		for statement := range strings.SplitSeq(strings.TrimSuffix(text, ";"), ";") { // Without a pooler, they set only numbers.
			c.queue(ctx, statement, nil)
		}
		return transaction{c}, nil
	}
	_, err := c.native.Exec(ctx, text)
	if err != nil && c.native.IsClosed() { // Nothing has been done yet, so package sql may try another connection.
		return nil, fmt.Errorf("%w: %w", driver.ErrBadConn, err)
	}
	if err != nil {
		return nil, err
	}
	c.held = held{tx: ctx}
	return transaction{c}, nil
}

// BeginTx is for a connection of an owner's pool.
func (c *conn) BeginTx(ctx context.Context, options driver.TxOptions) (driver.Tx, error) {
	if _, err := c.Conn.BeginTx(ctx, options); err != nil {
		return nil, err
	}
	c.held = held{tx: ctx}
	return transaction{c}, nil
}

type transaction struct{ conn *conn }

const commit = "COMMIT"

// Commit goes with what is held. The server skips it if one of those fails.
func (t transaction) Commit() error {
	defer t.Rollback() //nolint:errcheck // It has the connection closed if it fails.
	c := t.conn
	if c.held.failure != nil {
		return c.held.failure
	}
	if len(c.held.queries) == 0 {
		tag, err := c.native.Exec(c.held.tx, commit)
		if err == nil && tag.String() == "ROLLBACK" {
			return pgx.ErrTxCommitRollback
		}
		return err
	}
	sent, err := c.sendHeldWith(c.held.tx, &pgx.QueuedQuery{SQL: commit})
	if err != nil {
		return err
	}
	return sent.Close()
}

// Rollback drops what is held. It sends nothing if the server has no transaction.
func (t transaction) Rollback() error {
	c, ctx := t.conn, t.conn.held.tx
	settle(c.held.results, sql.ErrTxDone)
	c.held = held{}
	if server := c.native.PgConn(); server.TxStatus() == 'I' && !server.IsBusy() && !server.IsClosed() {
		return nil
	}
	_, err := c.native.Exec(ctx, "ROLLBACK")
	if err != nil {
		_ = c.native.Close(ctx)
	}
	return err
}
