package rabbitmq

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/pause"
)

const (
	// watchInterval is how soon a deleted exchange is made again.
	watchInterval = 2 * time.Second

	// rebindInterval is how long a binding can be missing when nothing points to that.
	rebindInterval = time.Minute
)

// watcher looks after a subscription. A consumer hears of its queue's deletion,
// but not of its exchange's or its binding's, nor that its node is cut off.
//
// AMQP cannot read a binding, so the only way to be sure of one is to bind again. From RabbitMQ 4.2 that is a write
// to the whole cluster's metadata, even if it changes nothing. So the watcher binds only now and then, and when there is
// a sign: an exchange has been deleted, or messages were coming and have stopped.
type watcher struct {
	*Server
	conn         *Connection
	topic, group string

	delivered atomic.Bool // A message has come since the last look.
	wasBusy   bool
	boundAt   time.Time // zero after a failure
	deletions int64     // of exchanges, as many as were known then
}

// newWatcher is for a group that has just been declared.
func (s *Server) newWatcher(conn *Connection, topic, group string) *watcher {
	return &watcher{Server: s, conn: conn, topic: topic, group: group, boundAt: time.Now(), deletions: s.known.deletions.Load()}
}

// run calls report after each look, with what is wrong or nil. It returns when ctx ends, or has cut the connection because its node does not answer.
func (w *watcher) run(ctx context.Context, report func(context.Context, error)) {
	for pause.For(ctx, watchInterval) {
		if err := w.confirm(ctx); errors.Is(err, errUnanswered) {
			return
		}
		bounded, cancel := context.WithTimeout(ctx, giveUpAfter)
		if err := w.keepBound(bounded); ctx.Err() == nil {
			report(bounded, err)
		}
		cancel()
	}
}

// confirm leaves its request running if ctx ends, because cutting the connection would lose the acks of a consumer that is stopping.
func (w *watcher) confirm(ctx context.Context) error {
	return contain.Do(ctx, func() error {
		return w.conn.awaitBriefly(context.WithoutCancel(ctx), func() error {
			node := &w.nodes.states[w.conn.index]
			node.watching.Lock()
			defer node.watching.Unlock()
			return w.conn.confirmNode(w.topic, w.queueOf(w.group))
		})
	})
}

func (w *watcher) keepBound(ctx context.Context) error {
	busy := w.delivered.Swap(false)
	stopped := w.wasBusy && !busy
	w.wasBusy = busy

	deletions := w.known.deletions.Load()
	if !stopped && deletions == w.deletions && time.Since(w.boundAt) < rebindInterval {
		if exists, _ := w.exchangeExists(ctx, w.topic); exists {
			return nil
		}
	}
	if err := w.Declare(ctx, w.topic, w.group); err != nil {
		w.boundAt = time.Time{}
		return err
	}
	w.boundAt, w.deletions = time.Now(), deletions
	return nil
}
