package idempotency

import (
	"context"
	"fmt"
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
	leaveLane := func() { overdue.Stop(); free() }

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
		committed = b.commit(members) == nil
	}()
}

// commit is Middleware's transaction, for many.
func (b *batcher) commit(members []member) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("panic: %v", r)
		}
	}()
	msgs, markers := make([]*message.Message, len(members)), make([]Marker, len(members))
	for i, m := range members {
		msgs[i], markers[i] = m.msg, b.cfg.marker(m.msg)
	}
	ctx, done, err := b.cfg.Admit.enter(msgs[0].Context())
	if err != nil {
		return err
	}
	defer done()

	tx, err := begin(ctx, b.cfg.DB)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	if _, err := tx.ExecContext(ctx, fmt.Sprint("SET LOCAL lock_timeout = ", patience.Milliseconds())); err != nil {
		return err
	}

	fresh, err := Claim(ctx, tx, b.cfg.consumer(ctx), markers...)
	if err != nil {
		return err
	}
	var news, emitted []*message.Message
	for i, msg := range msgs {
		if fresh[i] {
			news = append(news, msg)
		}
	}
	if len(news) > 0 {
		if emitted, err = b.handle(WithTx(ctx, tx), news); err != nil {
			return err
		}
	}
	if err := b.cfg.finish(ctx, tx, msgs, fresh, emitted); err != nil {
		return err
	}
	return tx.Commit()
}
