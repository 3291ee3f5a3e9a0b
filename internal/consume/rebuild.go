package consume

import (
	"context"
	"database/sql"
	"errors"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/readmodel"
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

// errReset says nothing about a message. Its source is about to end.
var errReset = failure.Outage(readmodel.ErrReset)

// enterReadModel begins each transaction of a consumer that has Reset. It also finds the
// messages that were applied before the last reset, whose events have been emitted already.
func (c *Consumer) enterReadModel(ctx context.Context, tx *sql.Tx, msgs []*message.Message) error {
	ids := make([]string, len(msgs))
	resetAt := tryOf(msgs[0].Context()).resetAt
	for i, msg := range msgs {
		t := tryOf(msg.Context())
		if !t.resetAt.Equal(resetAt) {
			return errReset
		}
		ids[i] = idempotency.StoredID(t.marker.ID)
	}
	void, err := readmodel.Enter(ctx, tx, c.spec.Name, resetAt, ids...)
	if errors.Is(err, readmodel.ErrReset) {
		return errReset
	}
	slices.Sort(void)
	for i, msg := range msgs {
		t := tryOf(msg.Context())
		_, hadMarker := slices.BinarySearch(void, ids[i])
		t.repeated = hadMarker || t.Message.Metadata[event.Finished] != "" // Its marker may have been pruned.
	}
	return err
}
