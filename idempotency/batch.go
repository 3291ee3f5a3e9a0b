package idempotency

import (
	"context"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

const (
	maxBatch = 500
	// Two batches run at once, so one is prepared while the other commits.
	lanes = 2
	// A batch that takes longer gives up its lane, and waits no longer for a
	// lock: one slow message must not hold up the consumer.
	patience = 250 * time.Millisecond
)

// BatchFunc handles messages that are not duplicates, in [Tx](ctx), and returns
// what they emit.
type BatchFunc func(ctx context.Context, msgs []*message.Message) ([]*message.Message, error)

// Batch gives messages that are waiting at the same moment one transaction. It
// never waits for more to come.
//
// It goes in front of [Middleware], which gets every message that finds no
// company, and every member of a batch that failed. A failed batch is rolled
// back whole, so only a message's failure alone is ever reported.
func Batch(cfg Config, handle BatchFunc) message.HandlerMiddleware {
	b := &batcher{cfg: cfg, handle: handle}
	return func(alone message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			switch verdict := <-b.join(msg); {
			case verdict.committed:
				return nil, nil
			case verdict.leaveLane != nil:
				defer verdict.leaveLane()
			}
			return alone(msg)
		}
	}
}

type batcher struct {
	cfg    Config
	handle BatchFunc

	mu      sync.Mutex
	waiting []member
	busy    int // lanes in use
}

type member struct {
	msg     *message.Message
	verdict chan verdict
}

// A member that was not committed runs alone.
type verdict struct {
	committed bool
	leaveLane func() // set if it does so in a lane, so that others gather meanwhile
}

func (b *batcher) join(msg *message.Message) <-chan verdict {
	m := member{msg, make(chan verdict, 1)}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.waiting = append(b.waiting, m)
	b.dispatch()
	return m.verdict
}

// dispatch gives a free lane to those waiting. The caller holds mu.
func (b *batcher) dispatch() {
	if b.busy == lanes || len(b.waiting) == 0 {
		return
	}
	n := min(len(b.waiting), maxBatch)
	members := b.waiting[:n:n]
	b.waiting = b.waiting[n:]

	b.busy++
	free := sync.OnceFunc(func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.busy--
		b.dispatch()
	})
	overdue := time.AfterFunc(patience, free)
	leaveLane := func() {
		overdue.Stop()
		free()
	}

	if n == 1 {
		members[0].verdict <- verdict{leaveLane: leaveLane}
		return
	}
	go func() {
		committed := false
		defer func() { // This runs even if the handler ends the goroutine.
			for _, m := range members {
				m.verdict <- verdict{committed: committed}
			}
			leaveLane()
		}()
		committed = b.commit(members)
	}()
}

// commit reports whether the members' transaction committed. Why it did not is
// of no interest, since each member will run alone and report its own error.
func (b *batcher) commit(members []member) (committed bool) {
	defer func() { _ = recover() }()
	msgs := make([]*message.Message, len(members))
	for i, m := range members {
		msgs[i] = m.msg
	}
	return b.cfg.transact(msgs, b.handle) == nil
}
