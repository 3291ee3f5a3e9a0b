package consume

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/idempotency"
	"example.com/millrace/internal/consume/pace"
	"example.com/millrace/internal/contain"
	"example.com/millrace/internal/job"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
)

// gate answers "may it run now?". A message needs its turn in its key's line, and no earlier one of its key may
// be stored. The consumer must not be paused or draining, and the handler's breaker must be closed. Last, there must be room,
// and a call to a provider waits for its pace.
type gate struct {
	keys     *waitingKeys
	paused   latch
	breakers map[*job.Handler]*breaker // One that works must not hide one that fails.
	pacer    pace.Pacer                // nil if nothing is paced
	observer *observer

	closing context.Context // ends when the drain begins
	close   func()

	trying   sync.RWMutex // Each try holds this for reading, and drain takes it for good.
	running  slots        // one for each handler or batch that is running
	keptBack atomic.Int64
}

func newGate(db *postgres.DB, spec handlers.Consumer, concurrency int, pacer pace.Pacer, o *observer) *gate {
	g := &gate{pacer: pacer, observer: o, running: make(slots, concurrency)}
	g.closing, g.close = context.WithCancel(context.Background())
	g.keys = &waitingKeys{db: db, consumer: spec.Name, paused: &g.paused}
	g.breakers = map[*job.Handler]*breaker{nil: {}} // That one is for messages that could not be read.
	for i := range spec.Handlers {
		g.breakers[&spec.Handlers[i]] = &breaker{}
	}
	return g
}

// pass is a message's leave for one try.
type pass struct {
	after *idempotency.Place // is set if it follows a message that has not been committed yet
	probe bool               // It is let through an open breaker.
}

var errKeyWaits = errors.New("earlier messages of its key are stored")

// await returns when a message may be tried. Call leave afterwards, unless there is an error.
func (g *gate) await(ctx context.Context, d *delivery) (p pass, err error) {
	p.after = d.turn.Await(ctx, d.turn.Follows && !d.alone)
	if p.after == nil || g.holdsBack(d, p) {
		p.after = d.turn.Await(ctx, false)
		if p.probe, err = g.awaitAsFirst(ctx, d); err != nil {
			return p, err
		}
	}
	if ctx.Err() != nil || g.draining() || !g.trying.TryRLock() {
		<-ctx.Done()
		return p, ctx.Err()
	}
	return p, nil
}

// awaitAsFirst is for the first message of a key's line.
func (g *gate) awaitAsFirst(ctx context.Context, d *delivery) (probe bool, err error) {
	if d.source == fromOperator {
		return false, nil
	}
	if d.source == fromStore { // The pace at which keys are woken is their breaker.
		if g.paused.isSet() {
			d.withdraw()
		}
		return false, nil
	}
	if d.storedWithOthers.Load() {
		return false, errKeyWaits
	}
	waits, err := g.keyWaits(ctx, d)
	if err != nil {
		return false, err
	}
	b := g.breakers[d.handler]
	if b.open.isSet() {
		g.observer.stall(d, b.problem())
	}
	if waits {
		b.awaitLeaveToStore(ctx)
		return false, errKeyWaits
	}
	return b.await(ctx, d.failingSince.IsZero()), nil
}

// catchUp is how long a message gives its key's stored ones to finish, if they are running.
// A busy key would otherwise always have more stored, and never stop waiting.
const catchUp = 500 * time.Millisecond

// keyWaits waits out a pause, which it learns of from the same query.
func (g *gate) keyWaits(ctx context.Context, d *delivery) (bool, error) {
	for failures := 0; ctx.Err() == nil; {
		state, err := g.keys.stateOf(ctx, d.turn.Key.Name, d.arrived)
		switch {
		case err != nil && ctx.Err() == nil:
			g.observer.waited(d, err)
			failures++
			pause.Backoff(ctx, failures)
		case g.paused.isSet():
			g.paused.await(ctx)
		case state == draining && time.Since(d.arrived) < catchUp:
			pause.For(ctx, catchUp/20)
		default:
			return state != free, err
		}
	}
	return false, ctx.Err()
}

func (g *gate) leave() { g.trying.RUnlock() }

func (g *gate) holdsBack(d *delivery, p pass) bool {
	needsProbe := d.source == fromBroker && g.breakers[d.handler].open.isSet()
	return d.source != fromOperator && g.paused.isSet() || needsProbe && !p.probe
}

// probing reports whether any breaker is open.
func (g *gate) probing() bool {
	for _, b := range g.breakers {
		if b.open.isSet() {
			return true
		}
	}
	return false
}

// startSlowly keeps back all but a few of the running slots. Each success gives one back, so a provider that is down is not met with all of them.
func (g *gate) startSlowly() {
	const atFirst = 8
	for len(g.running) < cap(g.running)-atFirst {
		g.running <- struct{}{}
		g.keptBack.Add(1)
	}
}

func (g *gate) succeeded(d *delivery) {
	if g.keptBack.Add(-1) >= 0 {
		g.running.free()
	}
	g.breakers[d.handler].succeeded(d)
	g.breakers[nil].succeeded(d)
}

// drain lets no further try start, and waits for the running ones or for ctx.
func (g *gate) drain(ctx context.Context) {
	g.close()
	contain.Wait(ctx, g.trying.Lock)
}

func (g *gate) draining() bool { return g.closing.Err() != nil }

// lookAgain is for a try that has waited for something, since much may have changed meanwhile.
func (g *gate) lookAgain(ctx context.Context) error {
	if t := tryOf(ctx); ctx.Err() != nil || g.draining() || g.holdsBack(t.delivery, t.pass) {
		return cmp.Or(ctx.Err(), errHeldBack)
	}
	return nil
}

// admit waits for room to run a handler. A transaction counts as one, however many messages it has.
//
// Work that has started is not cancelled when the broker takes its message back. It
// finishes, and the next delivery finds its marker.
func (g *gate) admit(ctx context.Context) (context.Context, func(), error) {
	if err := g.running.take(ctx); err != nil {
		return nil, nil, err
	}
	if err := g.lookAgain(ctx); err != nil {
		g.running.free()
		return nil, nil, err
	}
	work, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		if !errors.Is(context.Cause(ctx), backend.ErrTakenBack) {
			cancel()
		}
	})
	return work, func() {
		stop()
		cancel()
		g.running.free()
	}, nil
}

// admitCall counts a call to a provider, with the transaction after it, as one handler.
func (g *gate) admitCall(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		defer msg.SetContext(msg.Context())
		ctx, done, err := g.admit(msg.Context())
		if err != nil {
			return nil, err
		}
		defer done()
		msg.SetContext(ctx)
		return next(msg)
	}
}
