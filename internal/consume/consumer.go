// Package consume takes a message from its delivery to its ack.
//
//	broker ─┐
//	stored ─┼─> decode ─> scheduler ─> Watermill router ─> the owner's middleware ─> idempotency ─> handler
//	replay ─┘
//
// Package scheduler makes every decision. This one brings it the events, and carries out its commands in [Consumer.do].
package consume

import (
	"cmp"
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/emit"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/due"
	"example.com/millrace/pubsub/backend"
)

// Consumer is one of the owner's consumers, running.
type Consumer struct {
	rt       *Runtime
	db       *postgres.DB
	spec     handlers.Consumer // as the owner wrote it
	options  handlers.Options  // with the defaults filled in
	declared []emit.Declaration

	decoder  *decoder
	types    knownTypes
	store    *Store
	observer *observer
	workers  workers

	life    context.Context // of all its work
	cancel  func()
	events  chan posted
	stopped chan struct{}
	halted  atomic.Bool // as the scheduler last said

	sources sync.Map            // of *scheduler.Source, by the context of its messages
	decoded *semaphore.Weighted // bounds the bytes of events that a broker's messages have become

	conditions chan due.Condition
	resetAt    atomic.Pointer[time.Time] // the last reset of its read model that its sources know of
}

// posted is an event for the scheduler. idle, if set, is closed once that has nothing under way.
type posted struct {
	event scheduler.Event
	idle  chan struct{}
}

// Start runs a consumer's scheduler and router, until [Consumer.Stop].
func (rt *Runtime) Start(spec handlers.Consumer) *Consumer {
	c := &Consumer{
		rt:         rt,
		db:         cmp.Or(rt.OwnDB[spec.Name], rt.DB),
		spec:       spec,
		options:    rt.withDefaults(spec),
		declared:   emit.Declare(spec.Emits),
		decoder:    rt.decoderOf(spec),
		observer:   newObserver(rt, spec),
		events:     make(chan posted, 256),
		stopped:    make(chan struct{}),
		decoded:    semaphore.NewWeighted(backend.WindowBytes),
		conditions: make(chan due.Condition, 1),
	}
	c.life, c.cancel = context.WithCancel(context.Background())
	c.resetAt.Store(&time.Time{})
	c.store = newStore(c)
	c.startRouter()
	go c.loop(scheduler.New(c.schedulerOptions(), rand.Uint64()))
	return c
}

// stopTimeout is how long [Consumer.Stop] waits for work that it has cancelled.
const stopTimeout = 3 * time.Second

// loop is the only goroutine that touches the scheduler.
func (c *Consumer) loop(s *scheduler.Scheduler) {
	defer close(c.stopped)
	defer close(c.workers)
	var awaitingIdle []chan struct{}
	var abandon <-chan time.Time
	var skipped time.Duration
	cancelled := c.life.Done()
	ticks := time.NewTimer(time.Hour)
	defer ticks.Stop()

	for tickAt := (time.Time{}); cancelled != nil || !s.Idle(); {
		var next posted
		select {
		case next = <-c.events:
		case <-ticks.C:
			next.event, tickAt = scheduler.Tick{}, time.Time{}
		case <-cancelled:
			next.event, cancelled, abandon = scheduler.Drain{}, nil, time.After(stopTimeout)
		case <-abandon:
			return
		}
		commands := s.Step(time.Now().Add(skipped), next.event)
		c.halted.Store(s.Halted())
		for _, command := range commands {
			c.do(command)
		}

		if at := s.NextTick(); !at.IsZero() && c.rt.SkipPauses && s.Idle() {
			skipped = max(skipped, time.Until(at))
			ticks.Reset(0)
		} else if !at.IsZero() && !at.Equal(tickAt) {
			tickAt = at
			ticks.Reset(time.Until(at) - skipped)
		}
		if next.idle != nil {
			awaitingIdle = append(awaitingIdle, next.idle)
		}
		for ; len(awaitingIdle) > 0 && s.Idle(); awaitingIdle = awaitingIdle[1:] {
			close(awaitingIdle[0])
		}
	}
}

// do carries out one of the scheduler's commands. It waits for nothing.
func (c *Consumer) do(command scheduler.Command) {
	switch command := command.(type) {
	case *scheduler.Run:
		c.workers.hand(c.life, command)
	case scheduler.Query:
		go func() {
			command.Ask(c.life, c.store)
			c.post(command)
		}()
	case scheduler.End:
		d := deliveryOf(command.Message)
		c.observer.end(d, command.Result)
		c.decoded.Release(d.weight)
		d.done(command.Result)
	case scheduler.Notice:
		c.observer.report(deliveryOf(command.Message), command.Result)
	case scheduler.Problem:
		c.observer.setProblem("handler", command.Cause)
	}
}

func (c *Consumer) post(event scheduler.Event) {
	select {
	case c.events <- posted{event: event}:
	case <-c.stopped:
	}
}

// postAndAwait returns when the scheduler has done all that follows from an event, or with the error of ctx.
func (c *Consumer) postAndAwait(ctx context.Context, event scheduler.Event) error {
	idle := make(chan struct{})
	for events := c.events; ; events = nil {
		select {
		case events <- posted{event, idle}:
		case <-idle:
			return nil
		case <-c.stopped:
			return context.Canceled
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Drain lets nothing more start, and waits for what is running or for ctx.
// Messages that it holds back are neither acked nor failed.
func (c *Consumer) Drain(ctx context.Context) {
	_ = c.postAndAwait(ctx, scheduler.Drain{}) // What is cut off comes again.
}

// Stop cancels what is running, and ends the consumer.
func (c *Consumer) Stop() {
	c.cancel()
	<-c.stopped
	c.observer.setProblem("handler", nil)
}
