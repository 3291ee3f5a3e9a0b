package handlers

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
)

// SQL is database/sql without commit and rollback.
type SQL interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
}

// SQLState returns PostgreSQL's code for an error, such as "23505" for a unique
// violation, or "" if the error is not the server's. It is the same on both drivers.
func SQLState(err error) string { return postgres.Code(err) }

// Tx is a handler's transaction. All that goes through it commits with the marker,
// or not at all. Code that sqlc generates for database/sql takes it as it is.
type Tx struct {
	SQL
	emitter *emit.Emitter
}

func newTx(ctx context.Context, emitter *emit.Emitter) *Tx { return &Tx{sqlOf(ctx), emitter} }

// sqlOf returns the context's transaction, as a handle that refuses to end it. One that the core has not begun has no such handle.
func sqlOf(ctx context.Context) SQL {
	if tx := postgres.TxOf(ctx); tx != nil {
		return tx.Handle()
	}
	return idempotency.Tx(ctx)
}

// Emit publishes e once the transaction has committed. Events with one topic
// and key keep their order; an empty key asks for none. An error fails the
// transaction for good, even if the handler ignores it.
func (tx *Tx) Emit(topic, key string, e Event) error {
	return tx.EmitWith(topic, key, e, EmitOptions{})
}

// EmitOptions adjust one emitted event.
type EmitOptions struct {
	// Headers are sent with the event. They may replace the correlation_id that it would inherit.
	Headers map[string]string

	// RoutingKey is for an exchange of someone else's on RabbitMQ. Other brokers ignore it. Default: the ordering key.
	RoutingKey string
}

// EmitWith is [Tx.Emit] with options.
func (tx *Tx) EmitWith(topic, key string, e Event, o EmitOptions) error {
	return tx.emitter.Emit(topic, key, e, emit.Options(o))
}

// Schedule publishes e at a time, if the transaction commits. Timers' names are shared by the whole
// service, and scheduling a name again replaces its time and its event. An error fails the transaction for good.
func (tx *Tx) Schedule(name string, at time.Time, topic, key string, e Event) error {
	return tx.emitter.Schedule(name, at, topic, key, e)
}

// Cancel withdraws a timer, if the transaction commits. It does nothing to one that has fired, whose
// event is on its way. So the handler of that event must check that there is still something to do.
func (tx *Tx) Cancel(name string) error { return tx.emitter.Cancel(name) }

// Now is [time.Now], except that the test kit moves it. Set timers from it.
func (tx *Tx) Now() time.Time { return tx.emitter.Now() }

// NewID returns prefix and 26 letters and digits. Each call gives another id, but
// work that is repeated, such as after a restore, gets the same ones in the same
// order. Whoever knows the incoming event can work them out, so they are no secrets.
func (tx *Tx) NewID(prefix string) string { return tx.emitter.NewID(prefix) }

// PrepareContext is here for sqlc. A handler does not need it, since the pool prepares each statement by itself.
func (tx *Tx) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	return prepare(ctx, tx.SQL, query)
}

// BatchTx is [Tx] for a batch. Its methods take the index of the event that they act for.
type BatchTx struct {
	SQL
	jobs []*job.Job
}

func newBatchTx(ctx context.Context, jobs []*job.Job) *BatchTx {
	return &BatchTx{sqlOf(ctx), jobs}
}

// Emit is [Tx.Emit] for the batch's event i.
func (tx *BatchTx) Emit(i int, topic, key string, e Event) error {
	return tx.EmitWith(i, topic, key, e, EmitOptions{})
}

// EmitWith is [Tx.EmitWith] for the batch's event i.
func (tx *BatchTx) EmitWith(i int, topic, key string, e Event, o EmitOptions) error {
	return tx.jobs[i].Emitter.Emit(topic, key, e, emit.Options(o))
}

// Schedule is [Tx.Schedule] for the batch's event i.
func (tx *BatchTx) Schedule(i int, name string, at time.Time, topic, key string, e Event) error {
	return tx.jobs[i].Emitter.Schedule(name, at, topic, key, e)
}

// Cancel is [Tx.Cancel] for the batch's event i.
func (tx *BatchTx) Cancel(i int, name string) error { return tx.jobs[i].Emitter.Cancel(name) }

// Now is [Tx.Now].
func (tx *BatchTx) Now() time.Time { return tx.jobs[0].Emitter.Now() }

// NewID is [Tx.NewID] for the batch's event i.
func (tx *BatchTx) NewID(i int, prefix string) string { return tx.jobs[i].Emitter.NewID(prefix) }

// Meta is [MetaOf] for the batch's event i.
func (tx *BatchTx) Meta(i int) Meta { return metaOf(tx.jobs[i]) }

// PrepareContext is [Tx.PrepareContext].
func (tx *BatchTx) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	return prepare(ctx, tx.SQL, query)
}

func prepare(ctx context.Context, db SQL, query string) (*sql.Stmt, error) {
	preparer, ok := db.(interface {
		PrepareContext(context.Context, string) (*sql.Stmt, error)
	})
	if !ok {
		return nil, errors.New("this transaction cannot prepare statements")
	}
	return preparer.PrepareContext(ctx, query)
}
