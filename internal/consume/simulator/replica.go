package simulator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"example.com/millrace/internal/consume/scheduler"
)

// replica is a process with a scheduler: one of the service's, or an operator's command.
type replica struct {
	w         *world
	name      string
	number    int
	build     build
	scheduler *scheduler.Scheduler

	dead, draining, subscribes bool
	frozenUntil, tickAt        time.Time
	sessions                   []*session
	resets                     int // of the read model, as far as it knows
	ignoresPause, rebuilds     bool

	running, lastRun, calls, booked int
	givenUpByBadBuild               int
	problem                         error
}

func (r *replica) String() string {
	if r == nil {
		return ""
	}
	return fmt.Sprint(r.name, " ", r.number)
}

func (w *world) startProcess(name string, b build) *replica {
	return &replica{
		w: w, name: name, number: w.steps, build: b, resets: w.db.Resets,
		scheduler: scheduler.New(w.options, w.random.Uint64()),
	}
}

const pollInterval = 300 * ms

func (w *world) startReplica(b build) *replica {
	r := w.startProcess("replica", b)
	r.after(w.upTo(50*ms), r.poll)
	return r
}

// after does something in the replica: not at all if it has died by then, and later if it is frozen.
func (r *replica) after(d time.Duration, do func()) {
	r.w.after(d, func() {
		switch frozenFor := r.frozenUntil.Sub(r.w.now); {
		case r.dead:
		case frozenFor > 0:
			r.after(frozenFor+r.w.upTo(ms), do)
		default:
			do()
		}
	})
}

// poll is as the service's. A replica lets go of its sessions for a rebuild, and subscribes again afterwards.
func (r *replica) poll() {
	w := r.w
	r.after(pollInterval, r.poll)
	if w.now.Before(w.dbBackAt) {
		return
	}
	due := slices.ContainsFunc(w.db.Keys, func(k *Key) bool { return w.db.isDue(k) || k.Needs != "" })
	rebuilding := !r.rebuilds && (w.rebuilder != nil || r.resets != w.db.Resets)
	if polled := (scheduler.Polled{Paused: w.db.Paused && !r.rebuilds || rebuilding, KeysDue: due}); due || polled.Paused != r.scheduler.Halted() {
		r.step(polled)
	}
	switch {
	case r.rebuilds:
	case r.subscribes && r.resets != w.db.Resets:
		r.subscribes = false
		for _, s := range r.sessions {
			w.takeBack(s, 0)
		}
	case !r.subscribes && w.rebuilder == nil:
		r.subscribes, r.resets = true, w.db.Resets
		w.assign()
	default:
		w.assign()
	}
}

// delivery is one copy of an event in one replica.
type delivery struct {
	*event
	resets int
	ack    func(scheduler.Outcome) // nil if it is from the store
	ended  bool
	call   call // of its latest run
}

// read describes an event as this build decodes it.
func (r *replica) read(e *event, resets int, ack func(scheduler.Outcome)) *scheduler.Message {
	m := &scheduler.Message{}
	r.describe(m, &delivery{event: e, resets: resets, ack: ack})
	return m
}

func (r *replica) describe(m *scheduler.Message, d *delivery) {
	w := r.w
	m.Body, m.Key, m.Ordering, m.Ignored = d, d.key, d.ordering, d.fate == ignored
	if m.Ignored && m.Row == 0 {
		m.Key = ""
	}
	if d.fate != unreadable && d.fate != unhandled && !m.Ignored && (!d.newType || r.build.hasNewType) {
		m.Handler, m.Calls = d.handler, d.handler <= w.callers
		m.MayGiveUp = d.handler <= w.givingUp
		m.Shares = w.batch || w.sharedTx && !m.Calls
		m.Follows = w.sharedTx || d.ordering == scheduler.ByPartition
	}
}

func (r *replica) step(e scheduler.Event) {
	w := r.w
	w.strikeSoon(r)
	for _, command := range r.scheduler.Step(w.now, e) {
		switch command := command.(type) {
		case *scheduler.Run:
			w.checkStart(r, command)
			r.run(command)
		case scheduler.Query:
			r.after(w.hop(), func() {
				command.Ask(context.Background(), link{r})
				r.after(w.hop(), func() { r.step(command) })
			})
		case scheduler.End:
			w.checkEnd(r, command)
			if d := command.Body.(*delivery); d.ack != nil && command.Outcome != scheduler.Unfinished {
				d.ack(command.Outcome)
			}
		case scheduler.Problem:
			r.problem = command.Cause
		}
	}
	if at := r.scheduler.NextTick(); !at.IsZero() && (r.tickAt.IsZero() || at.Before(r.tickAt)) {
		r.tickAt = at
		r.after(at.Sub(w.now)+w.upTo(ms), func() {
			if r.tickAt.Equal(at) {
				r.tickAt = time.Time{}
				r.step(scheduler.Tick{})
			}
		})
	}
}

// link is a replica's way to the database, on which requests and replies are lost.
type link struct{ *replica }

var errNoReply = errors.New("the database does not answer")

func (l link) store(resets int) Store {
	s := Store{Database: &l.w.db, KnownResets: resets, IgnoresPause: l.ignoresPause, Rebuilding: l.rebuilds}
	if l.build.hasNewType {
		s.Takes = newType
	}
	return s
}

// send makes a request, which may be lost, lose its reply, or take effect a while after its sender has given up on it.
func (l link) send(request func() error) error {
	w := l.w
	switch {
	case w.now.Before(w.dbBackAt):
	case w.calm || !w.chance(w.lostReplies):
		return request()
	case w.chance(0.3):
		w.fault("lost request", l.replica)
	case w.chance(0.4):
		w.fault("late request", l.replica)
		w.after(w.upTo(time.Second), func() { _ = request() }) // Nobody waits for its answer.
	default:
		w.fault("lost reply", l.replica)
		_ = request() // That is the reply.
	}
	return errNoReply
}

// ask is send for a request that has an answer.
func ask[T any](l link, request func() (T, error)) (T, error) {
	var answer T
	err := l.send(func() (err error) {
		answer, err = request()
		return err
	})
	if err != nil {
		return *new(T), err
	}
	return answer, nil
}

func (l link) Look(ctx context.Context, keys []string, msgs []*scheduler.Message) (scheduler.View, error) {
	return ask(l, func() (scheduler.View, error) { return l.store(l.resets).Look(ctx, keys, msgs) })
}

func (l link) Save(ctx context.Context, key string, w scheduler.Wait, msgs []*scheduler.Message) (int, error) {
	return ask(l, func() (int, error) {
		saved, err := l.store(msgs[0].Body.(*delivery).resets).Save(ctx, key, w, msgs)
		for _, m := range msgs[:saved] {
			l.w.note(l.replica, "stores", m.Body.(*delivery).event)
		}
		return saved, err
	})
}

func (l link) Park(ctx context.Context, m *scheduler.Message, letter scheduler.Letter) (bool, error) {
	return ask(l, func() (bool, error) {
		d := m.Body.(*delivery)
		discarded, err := l.store(d.resets).Park(ctx, m, letter)
		if err == nil && !discarded {
			l.w.checkParking(l.replica, m, letter)
		}
		return discarded, err
	})
}

func (l link) Claim(ctx context.Context, limit int) ([]scheduler.Turn, error) {
	return ask(l, func() ([]scheduler.Turn, error) { return l.store(l.resets).Claim(ctx, limit) })
}

func (l link) Renew(ctx context.Context, t scheduler.Turn) error {
	return l.send(func() error { return l.store(l.resets).Renew(ctx, t) })
}

func (l link) Load(ctx context.Context, t scheduler.Turn) ([]*scheduler.Message, error) {
	return ask(l, func() ([]*scheduler.Message, error) {
		page, err := l.store(l.resets).Load(ctx, t)
		for _, m := range page {
			l.describe(m, &delivery{event: m.Body.(*delivery).event, resets: l.resets})
			l.w.note(l.replica, "loads", m.Body.(*delivery).event)
		}
		return page, err
	})
}

func (l link) Finish(ctx context.Context, t scheduler.Turn, done []int64, failed int64, w scheduler.Wait) error {
	return l.send(func() error { return l.store(l.resets).Finish(ctx, t, done, failed, w) })
}

func (l link) Book(_ context.Context, wanted int) (wait time.Duration, calls int, err error) {
	w := l.w
	wait, err = ask(l, func() (time.Duration, error) {
		calls = min(wanted, max(int(250*ms/w.options.CallInterval), 1))
		wait := max(w.rateFreeAt.Sub(w.now), 0)
		w.rateFreeAt = w.now.Add(wait + time.Duration(calls)*w.options.CallInterval)
		l.booked += calls
		return wait, nil
	})
	return wait, calls, err
}
