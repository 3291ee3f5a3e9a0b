package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// keysToOpen is how many keys must fail in a row before a consumer stops taking messages.
const keysToOpen = 5

// probeInterval is how often an open breaker lets a message through each of its lanes.
const probeInterval = time.Second

var errHeldBack = Outage(errors.New("the consumer is paused, or only probes"))

// breaker stops a consumer when calls fail for key after key. Otherwise
// a provider's outage would move the whole topic into the database.
type breaker struct {
	open latch

	// New messages have a lane of their own, so that a healthy one is not kept behind many that have failed.
	untried, tried slots
	untriedWaiting atomic.Int64

	mu     sync.Mutex
	failed []string // the keys that have failed since the last success
	cause  error
}

// probe is a message's leave to pass an open breaker. Its lane is free again when the timer ends.
type probe struct{ timer *time.Timer }

// freeIn moves the end of the probe's hold on its lane, unless that has passed.
func (p *probe) freeIn(d time.Duration) {
	if p != nil && p.timer.Stop() {
		p.timer.Reset(d)
	}
}

func (b *breaker) problem() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return fmt.Errorf("failing for key after key, so it only probes: %w", b.cause)
}

// awaitTurn waits while the consumer is paused, or its breaker is open. It reports false if ctx ends.
func (p *Pipeline) awaitTurn(ctx context.Context, d *Delivery) bool {
	if d.replay != nil {
		return ctx.Err() == nil
	}
	p.paused.await(ctx)
	if d.woken != nil || !p.breaker.open.isSet() {
		return ctx.Err() == nil
	}
	p.stalled(d, p.breaker.problem())
	lane := p.breaker.tried
	if d.tries == 0 {
		lane = p.breaker.untried
		p.breaker.untriedWaiting.Add(1)
		defer p.breaker.untriedWaiting.Add(-1)
	}
	d.probe = p.breaker.enter(ctx, lane)
	return ctx.Err() == nil
}

// enter waits for the lane. It returns nil if the breaker closes first, or ctx ends.
func (b *breaker) enter(ctx context.Context, lane slots) *probe {
	select {
	case lane <- struct{}{}:
		return &probe{time.AfterFunc(probeInterval, lane.free)}
	case <-b.open.cleared():
	case <-ctx.Done():
	}
	return nil
}

// letsStore is false while the breaker is open and has a new key to probe with. Without one, a message is stored
// each second, since a window or a page that holds only failing keys would otherwise hide the healthy ones for ever.
func (b *breaker) letsStore() bool { return !b.open.isSet() || b.untriedWaiting.Load() == 0 }

// holdsBack is asked once a handler has room to run, since much may have failed while it waited for that.
func (p *Pipeline) holdsBack(d *Delivery) bool {
	if d.replay != nil {
		return false
	}
	return p.paused.isSet() || p.breaker.open.isSet() && d.probe == nil && d.woken == nil
}

// tellBreaker records how a try ended.
func (p *Pipeline) tellBreaker(d *Delivery, err error) {
	if p.rt.waits != AllWaits || d.replay != nil {
		return
	}
	b := &p.breaker
	probe := d.probe
	d.probe = nil
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case err == nil && d.outcome == Applied:
		b.failed = b.failed[:0]
		b.open.set(false)
		probe.freeIn(0)
	case err == nil || !p.isFailedCall(d, err): // That says nothing about the provider.
		probe.freeIn(0)
	default:
		b.cause = err
		if asked, ok := errors.AsType[notBefore](err); ok {
			probe.freeIn(min(max(asked.delay, probeInterval), 30*time.Second))
		}
		// Only a first failure counts, or a few bad keys would open the breaker again and again.
		if d.failingSince.IsZero() && !b.open.isSet() && !slices.Contains(b.failed, d.waitKey) {
			b.failed = append(b.failed, d.waitKey)
			b.open.set(len(b.failed) >= keysToOpen)
		}
	}
}

// isFailedCall is true of any outage, and of a call to a provider that makes its message wait. It is
// false of a plain handler that asks for time, which may be waiting for a message that is behind it.
func (p *Pipeline) isFailedCall(d *Delivery, err error) bool {
	if errors.Is(err, errDraining) || errors.Is(err, context.Canceled) {
		return false
	}
	calls := d.handler != nil && (d.handler.Kind == External || d.handler.Kind == Call)
	switch classify(err) {
	case outage:
		return calls || isPlainOutage(err)
	case failure:
		return calls && p.options.Retry != Retry{}
	}
	return false
}
