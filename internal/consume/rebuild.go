package consume

import (
	"context"
	"database/sql"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/readmodel"
	"example.com/millrace/internal/store/waiting"
	"example.com/millrace/pubsub/event"
)

// Reset runs begin, and then the consumer's option Reset, in one transaction.
func (rt *Runtime) Reset(ctx context.Context, spec handlers.Consumer, begin func(postgres.SQL) error) error {
	timeout := rt.withDefaults(spec).Timeout
	tx, err := rt.DB.Begin(postgres.WithTimeout(ctx, timeout))
	if err != nil {
		return err
	}
	defer tx.Rollback()
	if err := begin(tx); err != nil {
		return err
	}
	reset := handlers.Plain("", "", func(ctx context.Context, tx *handlers.Tx, _ handlers.NoBody) error {
		return spec.Options.Reset(ctx, tx)
	})
	_, err = withTimeout(postgres.WithTx(ctx, tx), timeout, func(ctx context.Context) ([]*message.Message, error) {
		return nil, idempotency.Protect(ctx, tx.SQL(), func(ctx context.Context) error {
			_, err := apply(ctx, &reset.Handlers[0], []*job.Job{{Event: handlers.NoBody{}}})
			return err
		})
	})
	if err != nil {
		return err
	}
	return tx.Commit()
}

// BetweenRebuilds runs feed, which gives the consumer its messages, until ctx ends. When a rebuild begins
// it ends feed's context, and afterwards it calls feed again. So no message is carried across a rebuild.
func (c *Consumer) BetweenRebuilds(ctx context.Context, db *postgres.DB, feed func(context.Context)) {
	for ; ctx.Err() == nil; pause.For(ctx, wakePoll) {
		state, err := readmodel.Get(ctx, db, c.spec.Name)
		if ctx.Err() == nil {
			c.observer.setProblem(err)
		}
		if err != nil || state.Unfinished {
			continue
		}
		c.resetAt.Store(&state.ResetAt)
		feeding, stop := context.WithCancel(ctx)
		go func() {
			wasReset := func(s waiting.Condition) bool { return !s.ResetAt.Time.Equal(state.ResetAt) }
			for c.options.Reset != nil && feeding.Err() == nil {
				if c.awaitNews(feeding, db, nil, wasReset) == nil {
					stop()
				}
			}
		}()
		feed(feeding)
		stop()
	}
}

// enterReadModel begins each transaction of a consumer that has Reset. It also finds the
// messages that were applied before the last reset, whose events have been emitted already.
func (c *Consumer) enterReadModel(ctx context.Context, tx *sql.Tx, msgs []*message.Message) error {
	ids := make([]string, len(msgs))
	resetAt := tryOf(msgs[0].Context()).resetAt
	for i, msg := range msgs {
		t := tryOf(msg.Context())
		if !t.resetAt.Equal(resetAt) {
			return readmodel.ErrReset
		}
		ids[i] = idempotency.StoredID(t.marker.ID)
	}
	void, err := readmodel.Enter(ctx, tx, c.spec.Name, resetAt, ids...)
	slices.Sort(void)
	for i, msg := range msgs {
		t := tryOf(msg.Context())
		_, hadMarker := slices.BinarySearch(void, ids[i])
		t.repeated = hadMarker || t.msg.Metadata[event.Finished] != "" // Its marker may have been pruned.
	}
	return err
}

// changeLine runs a statement that makes a message's key wait. That must not happen across a rebuild either.
func (c *Consumer) changeLine(ctx context.Context, d *delivery, change func(postgres.Querier) error) error {
	defer c.gate.keys.changed() // Even a change that reports an error may have committed.
	if c.options.Reset == nil {
		return change(c.db)
	}
	tx, err := c.db.Begin(ctx)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	if _, err := readmodel.Enter(ctx, tx, c.spec.Name, d.resetAt); err != nil {
		return err
	}
	if err := change(tx); err != nil {
		return err
	}
	return tx.Commit()
}
