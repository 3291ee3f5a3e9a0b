package demo

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"example.com/millrace/postgres"
)

const timelineLength = 200

// lane is a stage with one wallet, and the story of what its workers did.
type lane struct {
	*stage
	last body // the latest checkout

	mu       sync.Mutex
	timeline []entry
	target   int64 // the amount that the current action is about
	outcome  string
}

type entry struct {
	At   string `json:"at"`
	Who  string `json:"who"`
	Kind string `json:"kind"`
	Text string `json:"text"`
}

func newLane(ctx context.Context, on *servers, m mode) (*lane, error) {
	s, err := newStage(ctx, on, job{Mode: m, Checkpoints: true})
	if err != nil {
		return nil, err
	}
	l := &lane{stage: s, timeline: []entry{}}
	s.watch = l.hear
	if err := errors.Join(s.openWallets(ctx, 1, pocketMoney), s.start(ctx)); err != nil {
		s.close()
		return nil, err
	}
	return l, nil
}

// act plays a fault on a new checkout. A retry is of the latest one, if there is one.
func (l *lane) act(ctx context.Context, f fault) error {
	before, err := l.audit(ctx, "")
	if err != nil {
		return err
	}
	again := f == producerRetry && l.last.Amount > 0
	if !again {
		l.last = checkout(0, max(l.last.Amount+1_00, 25_00))
	}
	text := "checks out for " + money(l.last.Amount)
	if f == producerRetry {
		text = "sends the " + money(l.last.Amount) + " checkout again"
	}
	l.mu.Lock()
	l.target, l.outcome = l.last.Amount, ""
	l.mu.Unlock()
	l.add("Customer", "action", text)

	if !again {
		err = l.play(ctx, f, l.last)
	} else if err = l.send(ctx, "checkouts", l.last); err == nil {
		err = l.settle(ctx, 0, "")
	}
	after, auditErr := l.audit(ctx, "")
	if err := errors.Join(err, auditErr); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case after.Doubled > before.Doubled:
		l.outcome = "Charged twice. " + why(l.job.Mode, f, "doubled")
	case after.Lost > before.Lost:
		l.outcome = "The order is stuck. " + why(l.job.Mode, f, "lost")
	default:
		l.outcome = "Nothing was doubled or lost this time."
	}
	return nil
}

// hear puts a worker's step into words. It follows the charge, and of the
// checkout before it only the result.
func (l *lane) hear(worker, what string, s step) {
	l.mu.Lock()
	target := l.target
	l.mu.Unlock()
	who, amount := "Worker "+worker, money(s.Amount)
	switch at := point(what); {
	case what == "killed":
		l.add(who, "crash", "is killed, and starts again")
	case s.Amount != target || s.Consumer != charger && s.Consumer != "orders.place":
	case at == finished && s.Skipped:
		l.add(who, "skip", "has seen it before, and skips it")
	case at == committed && !s.Skipped && s.Consumer != charger:
		l.add(who, "order", "commits a new order")
	case s.Consumer != charger:
	case at == delivered:
		l.add(who, "delivery", fmt.Sprintf("receives order %.8s", s.Key))
	case at == handled:
		l.add(who, "work", "debits "+amount+", not committed yet")
	case at == committed && !s.Skipped:
		l.add(who, "commit", "commits the "+amount+" charge")
	case at == acked:
		l.add(who, "ack", "acks: the broker may forget it")
	}
}

func (l *lane) add(who, kind, text string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.timeline = append(l.timeline[max(0, len(l.timeline)-timelineLength):], entry{time.Now().Format("15:04:05.000"), who, kind, text})
}

type laneState struct {
	books
	Mode     mode     `json:"mode"`
	Summary  string   `json:"summary"`
	Outcome  string   `json:"outcome"`
	Markers  []string `json:"markers"`
	Timeline []entry  `json:"timeline"`
}

func (l *lane) state(ctx context.Context) (s laneState, err error) {
	l.mu.Lock()
	s = laneState{Mode: l.job.Mode, Summary: modeSummaries[l.job.Mode], Outcome: l.outcome, Timeline: slices.Clone(l.timeline)}
	l.mu.Unlock()
	if s.books, err = l.audit(ctx, ""); err != nil {
		return s, err
	}
	s.Markers, err = postgres.Select(ctx, l.db, func(m *string) []any { return []any{m} },
		`SELECT left(message_id, 8) FROM processed_messages WHERE consumer = $1 ORDER BY processed_at DESC LIMIT 12`, charger)
	return s, err
}
