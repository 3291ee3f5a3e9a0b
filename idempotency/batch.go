package idempotency

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// A batch that takes longer than patience lets another start, and waits no longer
// for a lock: one slow message must not hold up the consumer.
const patience = 250 * time.Millisecond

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
	b := &batcher{cfg: cfg, handle: handle, sizer: newSizer(cfg), gather: cfg.Gather}
	return func(alone message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) (emitted []*message.Message, err error) {
			m := b.join(msg)
			switch <-m.verdict {
			case committed:
				return nil, nil
			case sentBack:
				return nil, ErrSentBack
			case single:
				ended := errPanicked
				defer func() { b.finish(m.batch, ended) }()
				emitted, err = alone(msg)
				ended = err
				return emitted, err
			}
			return alone(msg)
		}
	}
}

// Place orders a message behind another that has not been committed yet. So one key's messages can fill a batch.
// Use each Place for one call of the middleware.
type Place struct {
	// After is the place of the message that must commit first, or earlier in the same batch. It may be nil.
	After *Place

	// Taken is called when the next message may be given this place as its After.
	Taken func()

	batch  *batch  // nil while it waits for one
	behind *member // follows it, while both wait
	ahead  int     // how many of its key waited ahead of it when it came
}

// ErrSentBack is the error of a message whose [Place.After] was rolled back.
// Nothing has happened to it. Give it again once that message is done.
var ErrSentBack = errors.New("an earlier message of this key was rolled back, so this one will run again after it")

var errPanicked = errors.New("the handler did not return")

type verdict int

const (
	committed verdict = iota
	single            // It found no company, and runs by itself while others gather.
	spoiled           // Its batch failed, and it runs alone.
	sentBack
)

type member struct {
	*Place
	msg     *message.Message
	verdict chan verdict
	taken   func()
}

// batch is the members of one transaction.
type batch struct {
	members           []*member
	committed, failed bool
	overdue           *time.Timer
	handledIn         time.Duration // for each message that was not a duplicate
}

// rolledBack stands for the batch of a member that was sent back before it had one.
var rolledBack = &batch{failed: true}

type batcher struct {
	cfg    Config
	handle BatchFunc

	mu       sync.Mutex
	waiting  []*member
	running  int
	starting int // those of them that have no connection yet
	sizer
	gather int
}

func (b *batcher) join(msg *message.Message) *member {
	m := &member{Place: b.cfg.place(msg), msg: msg, verdict: make(chan verdict, 1), taken: func() {}}
	if m.Taken != nil {
		m.taken = sync.OnceFunc(m.Taken)
		m.Taken = nil // The next message keeps this place, and through that function would keep this message.
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if m.After != nil && m.After.batch == nil {
		m.ahead = m.After.ahead + 1
		m.After.behind = m
	}
	b.waiting = append(b.waiting, m)
	if m.ahead+1 < b.size() { // More than the next batch can take would only be sent back if it fails.
		m.taken()
	}
	if m.ahead == 0 || b.gather > 0 { // One that stands behind another cannot start a batch.
		b.dispatch()
	}
	return m
}

// dispatch starts a batch if there is room for one, and anyone may run. The caller holds mu.
func (b *batcher) dispatch() {
	if len(b.waiting) < b.gather || !b.hasRoom(b.running, b.starting, len(b.waiting)) {
		return
	}
	next := b.take()
	if len(next.members) == 0 {
		return
	}
	b.gather = 0
	b.running++
	next.overdue = time.AfterFunc(patience, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.running--
		b.dispatch()
	})
	if len(next.members) == 1 {
		next.members[0].verdict <- single
	} else {
		b.starting++
		go b.run(next)
	}
	b.dispatch()
}

// take makes a batch of those that wait, in their order. It leaves one whose key is in a running batch.
func (b *batcher) take() *batch {
	next, size := &batch{}, b.size()
	for _, m := range b.waiting {
		before := next
		if m.After != nil {
			before = m.After.batch
		}
		switch {
		case m.batch != nil, before == nil:
		case before.failed:
			m.batch = rolledBack
			m.verdict <- sentBack
		case before == next || before.committed:
			// A paced batch takes each key's run whole. With a little of every key, it would keep other batches from starting.
			for one := m; one != nil && len(next.members) < size && (one == m || b.cfg.Pace > 0); one = one.behind {
				one.batch = next
				next.members = append(next.members, one)
				one.taken()
			}
		}
	}
	b.waiting = slices.DeleteFunc(b.waiting, func(m *member) bool {
		if m.batch != nil {
			m.behind = nil
		}
		return m.batch != nil
	})
	return next
}

func (b *batcher) run(this *batch) {
	msgs := make([]*message.Message, len(this.members))
	for i, m := range this.members {
		msgs[i] = m.msg
	}
	started := sync.OnceFunc(func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.starting--
		b.dispatch()
	})
	err := errPanicked
	defer func() { // This runs even if the handler panics or ends the goroutine.
		_ = recover()
		started()
		b.finish(this, err)
	}()
	// Its error is reported to nobody, since each member will run alone and report its own.
	err = b.cfg.transact(msgs, func(ctx context.Context, news []*message.Message) ([]*message.Message, error) {
		started()
		defer func(start time.Time) { this.handledIn = time.Since(start) / time.Duration(len(news)) }(time.Now())
		return b.handle(ctx, news)
	})
}

// finish starts the next batch, and tells the members of this one how it ended.
func (b *batcher) finish(this *batch, err error) {
	succeeded := err == nil
	b.mu.Lock()
	defer b.mu.Unlock()
	members := this.members
	this.members = nil
	this.committed = succeeded
	this.failed = !succeeded
	if this.overdue.Stop() {
		b.running--
	}
	b.learn(len(members), this.handledIn, err)
	b.dispatch()
	for _, m := range members {
		switch {
		case succeeded:
			m.verdict <- committed
		case m.After != nil && m.After.batch == this:
			m.verdict <- sentBack
		default:
			m.verdict <- spoiled
		}
		m.After = nil // A busy key would otherwise keep all its places in memory.
	}
}
