package idempotency

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// A batch that takes longer than patience lets another start, and waits no longer
// for a lock: one slow message must not hold up the consumer.
const patience = 250 * time.Millisecond

const (
	maxBatch = 500
	lanes    = 2 // One batch is prepared while the other commits.
)

// BatchFunc handles messages that are not duplicates, in [Tx](ctx), and returns
// what they emit.
type BatchFunc func(ctx context.Context, msgs []*message.Message) ([]*message.Message, error)

// ErrSentBack is what a service's middleware sees of a message that followed another of its key into a
// transaction that failed. Nothing has happened to it, and it will come again.
var ErrSentBack = errors.New("an earlier message of this key was rolled back, so this one will run again after it")

// Batch gives messages that are waiting at the same moment one transaction. It never waits for more to come.
// It is for a router of your own. One who has the messages in hand calls [Config.Together].
//
// It goes in front of [Middleware], which gets every message that finds no
// company, and every member of a batch that failed. A failed batch is rolled
// back whole, so only a message's failure alone is ever reported.
func Batch(cfg Config, handle BatchFunc) message.HandlerMiddleware {
	b := &batcher{cfg: cfg, handle: handle, lanes: make(chan struct{}, lanes)}
	return func(alone message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			joined, leads := b.join(msg)
			if leads {
				free := b.awaitLane(joined)
				defer free()
				if len(joined.msgs) > 1 {
					b.run(joined)
					free()
				}
				close(joined.ended)
			}
			if <-joined.ended; joined.committed {
				return nil, nil
			}
			return alone(msg)
		}
	}
}

// batch is run by its first member. Others join it while that waits for a lane.
type batch struct {
	msgs      []*message.Message
	ended     chan struct{}
	committed bool
}

type batcher struct {
	cfg    Config
	handle BatchFunc
	lanes  chan struct{}

	mu   sync.Mutex
	open *batch
}

func (b *batcher) join(msg *message.Message) (_ *batch, leads bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if leads = b.open == nil || len(b.open.msgs) == maxBatch; leads {
		b.open = &batch{ended: make(chan struct{})}
	}
	b.open.msgs = append(b.open.msgs, msg)
	return b.open, leads
}

func (b *batcher) awaitLane(this *batch) (free func()) {
	b.lanes <- struct{}{}
	free = sync.OnceFunc(func() { <-b.lanes })
	time.AfterFunc(patience, free)
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.open == this {
		b.open = nil
	}
	return free
}

// run has a goroutine of its own, since the handler may panic or end it. Each member then runs alone, and reports its own error.
func (b *batcher) run(this *batch) {
	var running sync.WaitGroup
	running.Go(func() {
		defer func() { _ = recover() }()
		this.committed = b.cfg.Together(this.msgs, b.handle) == nil
	})
	running.Wait()
}
