package demo

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/lib/pq"
)

const timelineLength = 200

// lane is a stage with one wallet, and the story of what its workers did.
type lane struct {
	*stage
	last body // the latest checkout

	mu       sync.Mutex
	timeline []entry
	target   int64  // the amount of the latest checkout
	atRest   bool   // The latest action has ended, so there can be a verdict.
	reason   string // why its fault made the latest checkout go wrong, if it did
	resends  int    // how often sending it again has made another order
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
	again := f == producerRetry && l.last.Amount > 0
	if !again {
		l.last = checkout(0, l.nextAmount())
	}
	l.mu.Lock()
	l.target = l.last.Amount
	l.atRest = false
	if !again {
		l.reason, l.resends = "", 0
	}
	l.mu.Unlock()
	before, err := l.fateOf(ctx, l.last.Amount)
	if err != nil {
		return err
	}

	if f == producerRetry {
		l.add("Customer", "action", "sends the "+money(l.last.Amount)+" checkout again")
	} else {
		l.add("Customer", "action", "checks out for "+money(l.last.Amount))
	}
	if !again {
		err = l.play(ctx, f, l.last)
	} else if err = l.send(ctx, "checkouts", l.last); err == nil {
		err = l.settle(ctx, 0, "")
	}
	if err != nil {
		return err
	}

	after, err := l.fateOf(ctx, l.last.Amount)
	l.mu.Lock()
	defer l.mu.Unlock()
	if f == producerRetry {
		l.resends += max(after.orders-max(before.orders, 1), 0)
	} else {
		l.reason = why(l.job.Mode, f, after.kind())
	}
	l.atRest = err == nil
	return err
}

func (l *lane) nextAmount() int64 { return max(l.last.Amount+1_00, 25_00) }

// topUp sees that every lane's wallet can pay for any action, so that no charge is declined. All get the same.
func topUp(ctx context.Context, lanes []*lane) error {
	needed, low := 4*lanes[0].nextAmount(), false
	for _, l := range lanes {
		if err := l.db.QueryRowContext(ctx, `SELECT $2 OR balance < $1 FROM wallets`, needed, low).Scan(&low); err != nil {
			return err
		}
	}
	if !low {
		return nil
	}
	added := max(pocketMoney, needed)
	for _, l := range lanes {
		if _, err := l.db.ExecContext(ctx, `
			WITH opened AS (UPDATE demo_wallets SET opening = opening + $1) UPDATE wallets SET balance = balance + $1`, added); err != nil {
			return err
		}
		l.add("Customer", "order", "adds "+money(added)+" to the wallet")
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
	case s.Amount != target || s.Consumer != charger && s.Consumer != placer:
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
	l.timeline = l.timeline[max(0, len(l.timeline)-timelineLength):]
	l.timeline = append(l.timeline, entry{time.Now().Format("15:04:05.000"), who, kind, text})
}

type laneState struct {
	books
	Known       bool     `json:"known"` // The database has answered, so the figures are right.
	Mode        mode     `json:"mode"`
	Summary     string   `json:"summary"`
	Outcome     string   `json:"outcome"`
	Unsettled   int64    `json:"unsettled"` // orders
	Markers     []string `json:"markers"`   // the latest few
	MarkerCount int64    `json:"markerCount"`
	Timeline    []entry  `json:"timeline"`
}

func (l *lane) state(ctx context.Context) (s laneState, err error) {
	l.mu.Lock()
	s = laneState{Mode: l.job.Mode, Summary: modeSummaries[l.job.Mode], Timeline: slices.Clone(l.timeline)}
	target, atRest := l.target, l.atRest
	reasons := l.reason + " " + whyResent(l.job.Mode, l.resends)
	l.mu.Unlock()

	if s.books, err = l.audit(ctx, ""); err != nil {
		return s, err
	}
	if err := l.db.QueryRowContext(ctx, `
		SELECT (SELECT count(*) FROM orders WHERE status = 'pending'),
		       (SELECT count(*) FROM processed_messages WHERE consumer = $1),
		       ARRAY(SELECT left(message_id, 8) FROM processed_messages WHERE consumer = $1
		             ORDER BY processed_at DESC LIMIT 3)`, charger).
		Scan(&s.Unsettled, &s.MarkerCount, (*pq.StringArray)(&s.Markers)); err != nil {
		return s, err
	}
	if atRest {
		latest, err := l.fateOf(ctx, target)
		if err != nil {
			return s, err
		}
		s.Outcome = strings.TrimSpace(latest.verdict() + " " + strings.TrimSpace(reasons))
	}
	s.Known = true
	return s, nil
}
