package consume

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/sync/semaphore"

	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/calls"
	"example.com/millrace/internal/store/deadletter"
)

// idempotencyConfig describes the transaction that commits the marker, the handler's writes and its events together.
func (c *Consumer) idempotencyConfig() idempotency.Config {
	// The scheduler keeps to Concurrency. This bounds the members of a failed transaction that run alone within their middleware.
	room := semaphore.NewWeighted(int64(c.options.Concurrency))
	return idempotency.Config{
		Consumer:     c.spec.Name,
		Marker:       MarkerOf,
		Emit:         saveEmitted,
		AfterBegin:   c.afterBegin,
		OnDuplicate:  c.db.AwaitCommits,
		Sharded:      c.db.Sharded,
		BeforeCommit: c.beforeCommit,
		Transact:     c.db.TransactSQL,
		Admit: func(ctx context.Context) (context.Context, func(), error) {
			if timeout := c.spec.Options.Timeout; timeout != 0 {
				ctx = postgres.WithTimeout(ctx, timeout)
			}
			return ctx, func() { room.Release(1) }, room.Acquire(ctx, 1)
		},
	}
}

// idempotency returns the middleware for one message: alone, after a call to a provider, or in its seat.
func (c *Consumer) idempotency(cfg idempotency.Config) message.HandlerMiddleware {
	standard := func(handler message.HandlerFunc) message.HandlerFunc {
		alone := idempotency.Middleware(cfg)(handler)
		withCall := c.withCall(cfg, handler)
		return func(msg *message.Message) ([]*message.Message, error) {
			t := tryOf(msg.Context())
			if t.handler.Call != nil && t.state.GiveUp == nil {
				return withCall(msg)
			}
			if t.seat != nil && t.transacted.Load() == nil {
				t.seat.taken <- msg
				if verdict := <-t.seat.verdict; !errors.Is(verdict, errRunAlone) {
					return nil, verdict
				}
			}
			return alone(msg)
		}
	}
	if c.rt.Guard != nil {
		return c.rt.Guard(c.spec, standard)
	}
	return standard
}

// stillWanted is for work that has waited for a connection, which may have taken long.
func (c *Consumer) stillWanted(t *try) error {
	if c.halted.Load() || t.source.Err() != nil {
		return errHeldBack
	}
	return nil
}

func (c *Consumer) afterBegin(ctx context.Context, tx *sql.Tx, msgs []*message.Message) error {
	if err := c.stillWanted(tryOf(ctx)); err != nil || c.options.Reset == nil {
		return err
	}
	return c.enterReadModel(ctx, tx, msgs)
}

func saveEmitted(ctx context.Context, _ *sql.Tx, emitted ...*message.Message) error {
	tx := postgres.TxOf(ctx)
	tx.HoldWrites() // The handler has returned, so the rest can go with the commit.
	return emit.Save(ctx, tx, emitted...)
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
	// A message that has now got through, by a replay or by a redelivery, loses its dead letter. One that was discarded fails.
	letters, err := c.store.lettersOf(ctx, tx, slices.DeleteFunc(deliveries, (*delivery).hasNoLetter))
	if len(letters) == 0 {
		return err
	}
	return deadletter.Release(ctx, tx, c.spec.Name, letters)
}

// newJob returns a job with nothing emitted yet. msg is the message as the middleware has left it.
func (c *Consumer) newJob(t *try, msg *message.Message) *job.Job {
	return &job.Job{
		Event:    t.event,
		Message:  msg,
		Envelope: t.envelope,
		Key:      t.orderingKey,
		Attempt:  t.attempt,
		Answer:   t.answer,
		Repeated: t.repeated,
		Emitter: emit.Emitter{
			Service:       c.rt.Service,
			Formats:       c.rt.Formats,
			Declared:      c.declared,
			Seed:          t.seed,
			Span:          t.span.SpanContext(),
			CorrelationID: t.flow(msg),
			ClockAhead:    c.rt.ClockAhead,
		},
	}
}

// MarkerOf returns the marker of a message that is being tried.
func MarkerOf(msg *message.Message) idempotency.Marker {
	t := tryOf(msg.Context())
	marker := t.marker
	marker.CorrelationID = t.flow(msg)
	marker.Event.Since = t.resetAt
	if t.state.Ordering == scheduler.ByKey {
		marker.Key = t.ownKey()
	}
	provedNew := t.horizon.Valid && marker.OccurredAt.Truncate(time.Microsecond).After(t.horizon.Time)
	marker.Force = t.replay.Force || provedNew // So waiting makes no message too old.
	if t.repeated {                            // Whatever marker it had counts no more.
		marker.Force, marker.Former = true, nil
	}
	return marker
}

// AckOf and MintAtRandom are for a [Runtime.Guard], which the demo uses to show what happens without protection.

// AckOf returns the place of the function that acks a message at its broker. That may be nil.
func AckOf(msg *message.Message) *func() { return &tryOf(msg.Context()).Ack }

// MintAtRandom gives a message's handler random ids.
func MintAtRandom(msg *message.Message) { tryOf(msg.Context()).seed = rand.Text() }

// handle is the router's handler. It runs the owner's function in the transaction, and returns what that emitted.
func (c *Consumer) handle(msg *message.Message) ([]*message.Message, error) {
	if tryOf(msg.Context()).state.GiveUp != nil {
		return c.giveUp(msg)
	}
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
	return c.applyInTime(ctx, handler, jobs)
}

func (c *Consumer) applyInTime(ctx context.Context, handler *job.Handler, jobs []*job.Job) ([]*message.Message, error) {
	return withTimeout(ctx, c.options.Timeout, func(ctx context.Context) ([]*message.Message, error) {
		emitted, err := apply(ctx, handler, jobs)
		if tx := postgres.TxOf(ctx); err == nil && tx != nil {
			err = tx.SendHeld(ctx)
		}
		return emitted, err
	})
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

// sharedTimeout is how long plain handlers may take together. A slow one must not hold
// up the others, so after that they run alone, each with the whole of its timeout.
const sharedTimeout = 2 * time.Second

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
		turns[i] = call{job.With(postgres.WithTx(msg.Context(), tx), j), t.state.Key, t.handler, j}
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
		return all, tx.SendHeld(shared) // So the timeout covers the writes that were held, and so does the time that the scheduler is told.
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
