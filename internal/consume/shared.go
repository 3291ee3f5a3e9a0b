package consume

import (
	"context"
	"database/sql"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
)

// runTogether gives a run's messages one transaction. Its error is told to nobody, since each will run again and meet its own.
func (w worker) runTogether(ctx context.Context, run *scheduler.Run) {
	msgs := make([]*message.Message, len(run.Messages))
	for i, m := range run.Messages {
		msgs[i] = w.begin(ctx, deliveryOf(m))
	}
	err := around(ctx, w.rt.Hooks, handlers.Step{Consumer: w.spec.Name, Messages: msgs}, func() error {
		if w.wrapped {
			return w.throughMiddleware(run, msgs)
		}
		if err := w.transactAll(run, msgs); err != nil {
			return err
		}
		for i, msg := range msgs {
			run.Results[i] = tryOf(msg.Context()).committed()
		}
		return nil
	})
	run.RolledBack = err != nil && !errors.Is(err, errHeldBack)
}

func (w worker) transactAll(run *scheduler.Run, msgs []*message.Message) error {
	begun := time.Now()
	cfg := w.cfg
	cfg.Transact = func(ctx context.Context, work func(context.Context, *sql.Tx) error) error {
		return w.db.TransactSQL(ctx, func(ctx context.Context, tx *sql.Tx) error {
			postgres.TxOf(ctx).HoldWrites() // If any write fails, each member runs again alone and gets its own error.
			return work(ctx, tx)
		})
	}
	return cfg.Together(msgs, func(ctx context.Context, news []*message.Message) ([]*message.Message, error) {
		run.Opening = time.Since(begun)
		if !tryOf(news[0].Context()).handler.Batch {
			defer func(started time.Time) { run.InTurn = time.Since(started) }(time.Now())
		}
		return w.handleAll(ctx, news)
	})
}

// onACopy goes in front of the owner's middleware. That cannot ack the real message, change it, or end its goroutine.
func (c *Consumer) onACopy(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		t := tryOf(msg.Context())
		copied := msg.Copy()
		copied.SetContext(job.With(msg.Context(), c.newJob(t, t.Message)))
		return contain.Call(context.Background(), func() ([]*message.Message, error) { return next(copied) })
	}
}

// seat is where a message waits for its shared transaction, inside the owner's middleware.
type seat struct {
	taken   chan *message.Message // gets the message as the middleware has left it
	verdict chan error
}

var errRunAlone = errors.New("its shared transaction has failed")

// heldUp is how long those who are seated wait for the next. A middleware may be keeping it out until they have left.
const heldUp = 10 * time.Millisecond

// throughMiddleware is for an owner's middleware, which wraps a call that returns only after the commit.
// So each member needs a goroutine to wait in. They enter one after another, to keep their order.
//
// If the transaction fails, the first member of each key runs alone within the same call. So the middleware
// sees no error that is not the message's own, but for ErrSentBack in those that follow.
func (w worker) throughMiddleware(run *scheduler.Run, msgs []*message.Message) (err error) {
	var inside sync.WaitGroup
	defer inside.Wait()
	var seated []*message.Message
	unfinished := map[string]bool{} // the keys of which a member has not been committed

	commit := func() {
		if err == nil && len(seated) > 0 {
			err = w.transactAll(run, seated)
		}
		for _, msg := range seated {
			switch t := tryOf(msg.Context()); {
			case err == nil:
				t.seat.verdict <- nil
			case unfinished[t.state.Key]:
				t.seat.verdict <- failure.Outage(idempotency.ErrSentBack)
			default:
				unfinished[t.state.Key] = true
				t.seat.verdict <- errRunAlone
			}
		}
		seated = nil
	}

	var failed []string // keys
	for i, msg := range msgs {
		t := tryOf(msg.Context())
		if err != nil || slices.Contains(failed, t.state.Key) {
			continue
		}
		t.seat = &seat{make(chan *message.Message, 1), make(chan error, 1)}
		left := make(chan struct{})
		inside.Go(func() {
			defer close(left)
			run.Results[i] = w.route(msg)
		})
		for entering, patience := true, time.After(heldUp); entering; {
			select {
			case <-patience:
				commit()
			case passed := <-t.seat.taken:
				seated, entering = append(seated, passed), false
			case <-left:
				if entering = false; run.Results[i].Outcome == scheduler.Unfinished {
					failed = append(failed, t.state.Key)
				}
			}
		}
	}
	commit()
	return err
}
