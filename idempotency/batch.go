package idempotency

import (
	"context"
	"sync"
	"sync/atomic"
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
	b.limit.Store(maxBatch)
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
	limit  atomic.Int64 // of the messages in a batch

	mu      sync.Mutex
	waiting []member
	busy    int // lanes in use
}

type member struct {
	msg       *message.Message
	followers []*message.Message
	verdict   chan verdict
}

// A member that was not committed runs alone.
type verdict struct {
	committed bool
	leaveLane func() // set if it does so in a lane, so that others gather meanwhile
}

func (b *batcher) join(msg *message.Message) <-chan verdict {
	m := member{msg: msg, verdict: make(chan verdict, 1)}
	if b.cfg.Followers != nil {
		m.followers = b.cfg.Followers(msg, int(b.limit.Load())-1)
	}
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
	members, msgs := b.take()
	leaveLane := b.enterLane()
	if len(msgs) == 1 {
		members[0].verdict <- verdict{leaveLane: leaveLane}
		return
	}
	go func() {
		committed := false
		defer func() { // This runs even if the handler panics or ends the goroutine.
			_ = recover()
			b.resize(len(msgs), committed)
			for _, m := range members {
				m.tell(committed)
			}
			leaveLane()
		}()
		// Why it failed is of no interest, since each member will run alone and report its own error.
		committed = b.cfg.transact(msgs, b.handle) == nil
	}()
}

// take returns the first of those waiting, and their messages, up to the limit.
func (b *batcher) take() (members []member, msgs []*message.Message) {
	limit := int(b.limit.Load())
	for len(b.waiting) > 0 && len(msgs) < limit {
		m := b.waiting[0]
		b.waiting[0] = member{}
		b.waiting = b.waiting[1:]

		msgs = append(msgs, m.msg)
		m.followers = m.followers[:min(len(m.followers), limit-len(msgs))]
		msgs = append(msgs, m.followers...)
		members = append(members, m)
	}
	return members, msgs
}

func (b *batcher) enterLane() (leave func()) {
	b.busy++
	free := sync.OnceFunc(func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.busy--
		b.dispatch()
	})
	overdue := time.AfterFunc(patience, free)
	return func() {
		overdue.Stop()
		free()
	}
}

// resize makes batches smaller while they fail, and lets them grow again slowly.
// With one bad message in a hundred, a full batch would nearly always be wasted.
func (b *batcher) resize(size int, committed bool) {
	limit := b.limit.Load()
	if committed {
		b.limit.Store(min(limit+1+limit/16, maxBatch))
	} else {
		b.limit.Store(max(min(limit, int64(size))/2, 2))
	}
}

func (m member) tell(committed bool) {
	if committed {
		for _, follower := range m.followers {
			follower.Ack()
		}
	}
	m.verdict <- verdict{committed: committed}
}
