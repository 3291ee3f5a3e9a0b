package sqlbroker

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"

	"example.com/millrace/pubsub/backend"
)

// Consume takes a page at a time, and moves the group's offset when all of it is acked.
func (d *database) Consume(ctx context.Context, topic, group string, out chan<- backend.Delivery) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	adapter := &schema{feed: feed{topic, group}, window: backend.WindowOf(out)}
	news, stopListening := d.poller.listen(adapter.feed)
	defer stopListening()
	r := &reader{executor: executor{d.DB}, database: d, schema: adapter, news: news, fail: fail}
	r.turn = turn{db: d.DB, feed: adapter.feed, holder: rand.Text()}
	defer r.turn.release() // The end of ctx may have cut off the answer to a take.
	subscriber, err := wsql.NewSubscriber(r, wsql.SubscriberConfig{
		ConsumerGroup:  group,
		SchemaAdapter:  adapter,
		OffsetsAdapter: offsets{read: adapter},
		AckDeadline:    new(time.Duration), // none: an outage may last any time
		BackoffManager: r,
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
		if err := r.deliver(page.Context(), backend.NewWindow(page.Context(), out)); err != nil {
			fail(fmt.Errorf("%w: %w", backend.ErrTakenBack, err))
		}
		if ctx.Err() == nil {
			page.Ack()
		}
	}
	return context.Cause(ctx)
}

// reader is the database as the subscriber sees it. What that takes for a transaction is only the group's
// turn, and holds no connection: its statements run each by itself. So any number of consumers fit a small pool.
type reader struct {
	executor
	*schema
	database *database
	turn     turn
	news     <-chan standing
	fail     func(error)

	head int64 // the topic's end, as the last poll found it
	more bool  // The last read found messages, so the next need not wait for a poll.
}

// BeginTx waits until there may be something to read, and it is this replica's turn.
func (r *reader) BeginTx(ctx context.Context, _ *sql.TxOptions) (wsql.Tx, error) {
	for ; ; r.more = false {
		if err := r.awaitUnread(ctx); err != nil {
			return nil, err
		}
		if taken, err := r.turn.take(ctx); taken || err != nil {
			return r, err
		}
	}
}

func (r *reader) awaitUnread(ctx context.Context) error {
	for !r.more {
		var s standing
		select {
		case s = <-r.news:
		case <-ctx.Done():
			return ctx.Err()
		}
		if s.err != nil {
			return s.err
		}
		if !s.inLog && s.head < max(r.head, r.last) {
			r.database.Report.Lost(r.group, 1, "the topic "+r.topic+" was deleted, with whatever was unread in it")
		}
		if !s.inLog { // Declare mends this before the next subscription.
			return errors.New("the group's offset or its topic is missing, or the offset lies past the topic's end")
		}
		r.database.Report.Problem(r.group, nil)
		r.head, r.more = s.head, s.unread
	}
	return nil
}

func (r *reader) Commit() error { return r.Rollback() }

func (r *reader) Rollback() error {
	r.turn.release()
	return nil
}

// HandleError ends the subscription on an error, so that it is reported like any broker's.
func (r *reader) HandleError(_ watermill.LoggerAdapter, empty bool, err error) time.Duration {
	if err != nil {
		r.fail(err)
		return time.Hour
	}
	r.more = !empty
	return 0
}

// deliver returns when all of the page is acked. While that takes long, the page grows by what has
// been published since, up to a window's worth, so that a slow message holds up no other key.
//
// It also renews the turn. So a slow handler keeps it, and a frozen replica loses it.
func (r *reader) deliver(ctx context.Context, window *backend.Window) error {
	room := r.window
	for ctx.Err() == nil {
		for ; len(r.page) > 0 && !window.Full(); room-- {
			window.Add(r.page[0], func() {})
			r.page[0] = nil // A message that is done takes its decoded body with it.
			r.page = r.page[1:]
		}
		finished := window.WaitFor(time.Second)
		if finished && len(r.page) == 0 {
			return nil
		}
		if err := r.turn.renew(ctx); err != nil {
			return err
		}
		if len(r.page) > 0 || window.Full() {
			continue
		}
		if err := r.readOn(ctx, r.db, room); err != nil {
			return err
		}
	}
	return nil
}
