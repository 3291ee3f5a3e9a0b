package sqlbroker

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/backend"
)

const pollInterval = 50 * time.Millisecond

// Consume takes a page at a time, and moves the group's offset when all of it is acked.
func (d database) Consume(ctx context.Context, topic, group string, out chan<- *message.Message) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	adapter := &schema{}
	subscriber, err := wsql.NewSubscriber(wsql.BeginnerFromStdSQL(d.db), wsql.SubscriberConfig{
		ConsumerGroup:  group,
		SchemaAdapter:  adapter,
		OffsetsAdapter: offsets{},
		AckDeadline:    new(time.Duration), // none: an outage may last any time
		BackoffManager: polling{fail},
	}, watermill.NopLogger{})
	if err != nil {
		return err
	}
	defer subscriber.Close()
	pages, err := subscriber.Subscribe(ctx, topic)
	if err != nil {
		return err
	}
	for page := range pages {
		window := backend.NewWindow(page.Context(), out)
		for _, msg := range adapter.page {
			window.Add(msg, func() {})
		}
		holdTurn(page.Context(), window, fail)
		if ctx.Err() == nil {
			page.Ack()
		}
	}
	return context.Cause(ctx)
}

// holdTurn keeps the subscriber's transaction from going idle until the window
// is done. So a slow handler keeps its turn, and a frozen replica loses it.
func holdTurn(ctx context.Context, window *backend.Window, fail func(error)) {
	done := make(chan struct{})
	go func() {
		window.Wait()
		close(done)
	}()
	tx, _ := wsql.TxFromContext(ctx)
	for {
		select {
		case <-done:
			return
		case <-time.After(time.Second):
			if _, err := tx.ExecContext(ctx, `SELECT`); err != nil {
				fail(err)
			}
		}
	}
}

// polling ends the subscription on an error, so that it is reported like any broker's.
type polling struct{ fail func(error) }

func (p polling) HandleError(_ watermill.LoggerAdapter, empty bool, err error) time.Duration {
	if err != nil {
		p.fail(err)
	} else if !empty {
		return 0
	}
	return pollInterval
}
