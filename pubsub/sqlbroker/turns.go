package sqlbroker

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"sync"

	"example.com/millrace/internal/postgres"
)

// turns are the advisory locks by which one replica at a time reads a group's messages.
// A row lock would give its transaction an id, and then one waiting message would stop vacuum in the whole database.
//
// All of a replica's turns are held by one session, however many consumers it has. That is in a transaction, which keeps
// the session behind a pooler, and which the server ends if the replica freezes. It is never rolled back, only closed.
type turns struct {
	db *postgres.DB

	mu      sync.Mutex
	session *sql.Conn // nil while no turn is held
	held    map[feed]*sql.Conn
}

// feed is what one group reads.
type feed struct{ topic, group string }

const turnLock = `hashtextextended(current_schema() || ' consumer ' || $1 || ' ' || $2, 0)`

// take reports whether it got the turn. If so, call release.
func (t *turns) take(ctx context.Context, f feed) (taken bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.held[f] != nil { // The server would grant the lock to its session again.
		return false, nil
	}
	if t.session == nil {
		if t.session, err = t.db.Pool().Conn(ctx); err != nil {
			return false, err
		}
		if err := t.exec(t.session, `BEGIN ISOLATION LEVEL READ COMMITTED`); err != nil {
			return false, err
		}
	}
	session := t.session
	err = session.QueryRowContext(context.WithoutCancel(ctx), `SELECT pg_try_advisory_lock(`+turnLock+`)`, f.topic, f.group).Scan(&taken)
	switch {
	case err != nil:
		t.abandon(session)
	case taken:
		t.held[f] = session
	default:
		t.endIfUnused()
	}
	return taken && err == nil, err
}

// confirm fails if the turn has been lost. It also keeps the transaction from
// going idle, and ends the snapshot of its last query, which would hold up vacuum.
func (t *turns) confirm(f feed) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.held[f] == nil {
		return errors.New("the turn has ended")
	}
	return t.exec(t.held[f], `SELECT`)
}

func (t *turns) release(f feed) {
	t.mu.Lock()
	defer t.mu.Unlock()
	session := t.held[f]
	delete(t.held, f)
	if t.exec(session, `SELECT pg_advisory_unlock(`+turnLock+`)`, f.topic, f.group) == nil {
		t.endIfUnused()
	}
}

func (t *turns) endIfUnused() {
	for _, session := range t.held {
		if session == t.session {
			return
		}
	}
	if session := t.session; t.exec(session, `COMMIT`) == nil {
		t.session = nil
		session.Close()
	}
}

// exec takes no context, since the end of one subscription must not break the session of all.
func (t *turns) exec(session *sql.Conn, query string, args ...any) error {
	_, err := session.ExecContext(context.Background(), query, args...)
	if err != nil {
		t.abandon(session)
	}
	return err
}

// abandon closes a session's connection, which frees its locks.
func (t *turns) abandon(session *sql.Conn) {
	_ = session.Raw(func(any) error { return driver.ErrBadConn }) // This is how package sql is told not to use it again.
	if t.session == session {
		t.session = nil
	}
}
