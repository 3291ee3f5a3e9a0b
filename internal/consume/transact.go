package consume

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/calls"
)

// idempotency returns the middleware that commits the marker, the handler's writes and its events together.
func (c *Consumer) idempotency() message.HandlerMiddleware {
	cfg := idempotency.Config{
		Transact:     c.db.TransactSQL,
		Consumer:     c.spec.Name,
		Marker:       MarkerOf,
		Emit:         saveEmitted,
		AfterBegin:   c.afterBegin,
		OnDuplicate:  c.db.AwaitCommits,
		Sharded:      c.db.Sharded,
		BeforeCommit: c.beforeCommit,
		Admit:        c.gate.admit,
		Place:        placeOf,
		Gather:       c.rt.Gather,
	}
	if !slices.ContainsFunc(c.spec.Handlers, func(h job.Handler) bool { return h.Batch }) {
		cfg.Pace = min(sharedPace, c.options.Timeout/4)
	}
	afterCall := cfg // The call has been admitted, and its answer must be recorded whatever has happened since.
	afterCall.Admit, afterCall.AfterBegin = nil, nil

	standard := func(handler message.HandlerFunc) message.HandlerFunc {
		alone := idempotency.Middleware(cfg)(handler)
		together := idempotency.Batch(cfg, c.handleAll)(alone)
		withCall := c.gate.admitCall(idempotency.Call(afterCall, c.call)(handler))
		return func(msg *message.Message) ([]*message.Message, error) {
			if timeout := c.spec.Options.Timeout; timeout != 0 {
				msg.SetContext(postgres.WithTimeout(msg.Context(), timeout))
			}
			t := tryOf(msg.Context())
			if t.handler.Call != nil {
				return withCall(msg)
			}
			if c.options.Rate.Name != "" { // With no call of its own, each try counts as one.
				if _, err := c.gate.awaitPace(msg.Context()); err != nil {
					return nil, err
				}
			}
			if c.shares(t.handler) && !t.alone && t.transacted.Load() == nil {
				return together(msg)
			}
			return alone(msg)
		}
	}
	if c.rt.Guard != nil {
		return c.rt.Guard(c.spec, standard)
	}
	return standard
}

// shares reports whether a handler's messages may be in one transaction.
func (c *Consumer) shares(h *job.Handler) bool {
	return h.Batch || c.options.SharedTx && h.Call == nil
}

// placeOf lets the next message of a key follow this one into its transaction.
func placeOf(msg *message.Message) *idempotency.Place {
	t := tryOf(msg.Context())
	place := &idempotency.Place{After: t.after}
	if t.turn.Follows {
		place.Taken = func() { t.turn.Lead(place) }
	}
	return place
}

// afterBegin runs once the transaction has its connection, which may have taken long.
func (c *Consumer) afterBegin(ctx context.Context, tx *sql.Tx, msgs []*message.Message) error {
	if err := c.gate.lookAgain(ctx); err != nil || c.options.Reset == nil {
		return err
	}
	return c.enterReadModel(ctx, tx, msgs)
}

func saveEmitted(ctx context.Context, _ *sql.Tx, emitted ...*message.Message) error {
	return emit.Save(ctx, postgres.TxOf(ctx), emitted...)
}

func (c *Consumer) beforeCommit(ctx context.Context, tx *sql.Tx, msgs []*message.Message, fresh []bool) error {
	deliveries := make([]*delivery, len(msgs))
	for i, msg := range msgs {
		t := tryOf(msg.Context())
		t.duplicate = !fresh[i]
		deliveries[i] = t.delivery
		if t.handler.Call != nil {
			if err := calls.End(ctx, tx, c.spec.Name, t.marker.ID); err != nil {
				return err
			}
		}
	}
	return c.unpark(ctx, tx, deliveries)
}

// handle is the router's handler. It runs the owner's function in the transaction, and returns what that emitted.
func (c *Consumer) handle(msg *message.Message) ([]*message.Message, error) {
	return c.handleAll(msg.Context(), []*message.Message{msg})
}

// handleAll is [Consumer.handle] for the messages of one transaction.
func (c *Consumer) handleAll(ctx context.Context, msgs []*message.Message) ([]*message.Message, error) {
	handler := tryOf(msgs[0].Context()).handler
	if !handler.Batch && len(msgs) > 1 {
		return c.handleInTurn(ctx, msgs)
	}
	jobs := make([]*job.Job, len(msgs))
	for i, msg := range msgs {
		jobs[i] = c.newJob(tryOf(msg.Context()), msg)
	}
	if handler.Batch {
		ctx = job.With(ctx, nil)
	} else {
		ctx = job.With(ctx, jobs[0])
	}
	return withTimeout(ctx, c.options.Timeout,
		func(ctx context.Context) ([]*message.Message, error) { return apply(ctx, handler, jobs) })
}

func apply(ctx context.Context, handler *job.Handler, jobs []*job.Job) (all []*message.Message, err error) {
	err = handler.Apply(ctx, jobs)
	if tx := postgres.TxOf(ctx); tx != nil {
		tx.CloseRows()
	}
	for _, j := range jobs {
		var emitted []*message.Message
		emitted, err = j.Emitter.Result(err)
		if !j.Repeated {
			all = append(all, emitted...)
		}
	}
	return all, err
}

const (
	// sharedPace is how long plain handlers should take together. They run one after
	// another, so with a distant database only more transactions at once are faster.
	sharedPace = 100 * time.Millisecond

	// sharedTimeout is how long they may take. A slow one must not hold up the
	// others, so after that they run alone, each with the whole of its timeout.
	sharedTimeout = 2 * time.Second
)

// handleInTurn runs plain handlers one after another, each in its own message's context.
func (c *Consumer) handleInTurn(ctx context.Context, msgs []*message.Message) ([]*message.Message, error) {
	type call struct {
		ctx     context.Context
		key     string
		handler *job.Handler
		job     *job.Job
	}
	tx := postgres.TxOf(ctx)
	turns := make([]call, len(msgs))
	for i, msg := range msgs {
		t := tryOf(msg.Context())
		j := c.newJob(t, msg)
		turns[i] = call{job.With(postgres.WithTx(msg.Context(), tx), j), t.key, t.handler, j}
	}
	// Transactions that take their locks in the order of their keys seldom deadlock.
	slices.SortStableFunc(turns, func(a, b call) int { return cmp.Compare(a.key, b.key) })

	timeout := min(c.options.Timeout, sharedTimeout)
	if _, err := tx.ExecContext(ctx, fmt.Sprint("SET LOCAL statement_timeout = ", timeout.Milliseconds())); err != nil {
		return nil, err
	}
	return withTimeout(ctx, timeout, func(shared context.Context) (all []*message.Message, _ error) {
		deadline, _ := shared.Deadline()
		for _, call := range turns {
			own, cancel := context.WithDeadline(call.ctx, deadline)
			err := idempotency.Protect(postgres.Unwatched(own), tx.SQL(), func(ctx context.Context) error {
				emitted, err := apply(ctx, call.handler, []*job.Job{call.job})
				all = append(all, emitted...)
				return err
			})
			cancel()
			if err := cmp.Or(err, shared.Err()); err != nil {
				return nil, err
			}
		}
		return all, nil
	})
}

// abandonAfter is how long past its timeout a handler that ignores its context
// is waited for. It is longer than a silent connection takes to report itself.
const abandonAfter = 3 * time.Second

var errAbandoned = errors.New("the handler ignores its context") // Its transaction is rolled back under it.

// withTimeout gives the owner's code a fresh timeout, and a goroutine that can be left behind.
func withTimeout[T any](ctx context.Context, timeout time.Duration, run func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	patience, release := context.WithTimeoutCause(context.Background(), timeout+abandonAfter, errAbandoned)
	defer release()
	value, err := contain.Call(patience, func() (T, error) { return run(ctx) })

	// After the deadline the driver reports a broken connection, which is no outage.
	// Only an error from the socket itself is one, or an error that the handler has marked.
	timedOut := errors.Is(ctx.Err(), context.DeadlineExceeded)
	if timedOut && !errors.As(err, new(*net.OpError)) && !failure.IsMarked(err) {
		err = failure.Ordinary(errors.Join(fmt.Errorf("timed out after %s", timeout), err))
	}
	return value, failure.OfOwner(ctx, err)
}
