package idempotency

import (
	"cmp"
	"context"
	"database/sql"
	"embed"
	"errors"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Migrations creates this package's tables. Its files are in a folder named migrations, and suit goose,
// golang-migrate and psql alike. Each is safe to apply again.
//
//go:embed migrations
var Migrations embed.FS

// Config describes one consumer.
type Config struct {
	// DB is PostgreSQL, with Migrations applied. Required.
	DB *sql.DB

	// Transact, if set, begins and ends each transaction in place of DB.
	Transact Transact

	// Consumer scopes the markers. Default: the handler's name on the router.
	// Under a new name, every message is new again.
	Consumer string

	// Marker says what identifies a message. Default: its UUID.
	Marker func(*message.Message) Marker

	// Emit stores the messages that the handler returned, in an outbox. Without
	// it such a handler fails: the router would publish them after the commit,
	// and a crash in between would lose them for good.
	Emit func(ctx context.Context, tx *sql.Tx, emitted ...*message.Message) error

	// AfterBegin, if set, runs first in the transaction, before Marker is asked.
	AfterBegin func(ctx context.Context, tx *sql.Tx, msgs []*message.Message) error

	// OnDuplicate, if set, runs before the handler in a transaction that has found a duplicate.
	// It is for a database in which the marker can be seen before the rest of the first copy's work.
	OnDuplicate func(context.Context) error

	// Sharded, if set, reports whether the markers are spread over several servers. A batch's markers
	// are then listed row by row, which such a database can route, and not sent as arrays.
	// If it says no, one marker gets a cheaper statement, which such a database would refuse.
	Sharded func() bool

	// BeforeCommit, if set, runs last in the transaction, for duplicates too.
	// fresh[i] is false if msgs[i] was one.
	BeforeCommit func(ctx context.Context, tx *sql.Tx, msgs []*message.Message, fresh []bool) error

	// Admit, if set, is asked before each transaction, so that one consumer cannot take the whole pool.
	Admit Admit
}

// Admit waits until there is room for more work. It returns the context to work
// in, and a function to call when the work is done.
type Admit func(context.Context) (admitted context.Context, done func(), err error)

func (admit Admit) enter(ctx context.Context) (context.Context, func(), error) {
	if admit == nil {
		return ctx, func() {}, nil
	}
	return admit(ctx)
}

func (c Config) consumer(ctx context.Context) string {
	return cmp.Or(c.Consumer, message.HandlerNameFromCtx(ctx))
}

func (c Config) markers(msgs []*message.Message) []Marker {
	markers := make([]Marker, len(msgs))
	for i, msg := range msgs {
		if c.Marker == nil {
			markers[i] = Marker{ID: msg.UUID}
		} else {
			markers[i] = c.Marker(msg)
		}
	}
	return markers
}

func (c Config) emit(ctx context.Context, tx *sql.Tx, emitted []*message.Message) error {
	if len(emitted) == 0 {
		return nil
	}
	if c.Emit == nil {
		return errors.New("the handler returned messages, which a crash could lose: set idempotency.Config.Emit")
	}
	return c.Emit(ctx, tx, emitted...)
}

func onlyFresh(msgs []*message.Message, fresh []bool) (news []*message.Message) {
	for i, msg := range msgs {
		if fresh[i] {
			news = append(news, msg)
		}
	}
	return news
}
