package demo

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

const reset = "reset"

var actionNames = map[string]string{
	string(none):              "Placing an order",
	string(producerRetry):     "Sending it again",
	string(crashBeforeCommit): "Killing a worker before its commit",
	string(crashAfterCommit):  "Killing a worker after its commit",
	string(race):              "Racing two workers",
	reset:                     "Starting over",
}

// board is all that the page shows, so every tab shows the same. Each action is played on both of its lanes.
type board struct {
	ctx        context.Context // An action outlives its request.
	on         *servers
	brokerName string

	// acting is held during an action, and guards wanted.
	acting sync.Mutex
	wanted [2]mode

	replacing sync.RWMutex
	lanes     []*lane

	status atomic.Pointer[status]
}

// status says what the board is doing.
type status struct {
	Text   string `json:"text"`
	Busy   bool   `json:"busy"`
	Failed bool   `json:"failed"`
}

// act needs the acting lock.
func (b *board) act(name string, chosen [2]mode) (err error) {
	ctx, cancel := context.WithTimeout(b.ctx, time.Minute)
	defer cancel()
	mustStartOver := b.status.Load().Failed
	b.status.Store(&status{Text: actionNames[name] + "…", Busy: true})
	if name == reset {
		err = b.startOver(ctx, [2]mode{cmp.Or(chosen[0], b.wanted[0]), cmp.Or(chosen[1], b.wanted[1])})
	} else {
		err = b.play(ctx, fault(name), mustStartOver)
	}
	switch {
	case err != nil:
		b.fail(err)
	case name == reset:
		b.status.Store(&status{Text: "Both lanes have started over."})
	default:
		b.status.Store(&status{})
	}
	return err
}

func (b *board) play(ctx context.Context, f fault, mustStartOver bool) error {
	if mustStartOver {
		if err := b.startOver(ctx, b.wanted); err != nil {
			return err
		}
	}
	if err := b.pingBroker(ctx); err != nil {
		return err
	}
	if err := topUp(ctx, b.lanes); err != nil {
		return err
	}
	both, ctx := errgroup.WithContext(ctx)
	for _, l := range b.lanes {
		both.Go(func() error { return l.act(ctx, f) })
	}
	return both.Wait()
}

// startOver keeps the old lanes until both new ones work, so that the page always has something true to show.
func (b *board) startOver(ctx context.Context, chosen [2]mode) error {
	b.wanted = chosen
	if err := b.pingBroker(ctx); err != nil {
		return err
	}
	var lanes []*lane
	for _, m := range chosen {
		l, err := newLane(ctx, b.on, m)
		if err != nil {
			closeAll(lanes)
			return err
		}
		lanes = append(lanes, l)
	}
	b.replace(lanes)
	return nil
}

func (b *board) replace(lanes []*lane) {
	b.replacing.Lock()
	old := b.lanes
	b.lanes = lanes
	b.replacing.Unlock()
	closeAll(old)
}

func closeAll(lanes []*lane) {
	for _, l := range lanes {
		l.close()
	}
}

func (b *board) close() {
	b.acting.Lock()
	b.replace(nil)
}

type boardState struct {
	Broker     string      `json:"broker"`
	BrokerName string      `json:"brokerName"`
	Modes      []mode      `json:"modes"`
	Status     status      `json:"status"`
	Lanes      []laneState `json:"lanes"`
}

func (b *board) state(ctx context.Context) boardState {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	b.replacing.RLock()
	defer b.replacing.RUnlock()
	s := boardState{BrokerName: b.brokerName, Modes: modes, Status: *b.status.Load()}
	for _, l := range b.lanes {
		state, err := l.state(ctx)
		if err != nil && !s.Status.Failed {
			s.Status.Text = "The database does not answer, so the figures are unknown."
			s.Status.Failed = true
		}
		s.Lanes = append(s.Lanes, state)
		s.Broker = l.broker.String()
	}
	return s
}
