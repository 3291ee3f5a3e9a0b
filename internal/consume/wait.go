package consume

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"example.com/millrace/internal/failure"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/internal/store/waiting"
)

// delay returns how long a message waits after this error.
func (c *Consumer) delay(d *delivery, err error) time.Duration {
	if asked, ok := failure.Delay(err); ok {
		return min(max(asked, pause.First), 365*24*time.Hour)
	}
	retry := c.options.Retry
	failingFor := time.Since(d.failingSince)
	var delay time.Duration
	switch {
	case !failure.IsOutage(err):
		delay = pause.Doubling(retry.First, retry.Longest, max(d.attempts, d.outages))
	case d.source == fromStore: // The longer an outage has lasted, the less often a stored key asks.
		delay = pause.Doubling(max(failingFor/10, pause.Longest), 5*time.Minute, 1)
	default:
		delay = pause.Doubling(pause.First, pause.Longest, d.outages)
	}
	if left := retry.MaxAge - failingFor; left > 0 {
		return min(delay, left)
	}
	return delay
}

// wait passes the time until a failed message's next try: here if that is short, and otherwise in the database.
func (c *Consumer) wait(ctx context.Context, d *delivery, r result) result {
	c.observer.report(d, r)
	due := time.Now().Add(r.delay)
	for ctx.Err() == nil {
		r.delay = time.Until(due)
		if c.shouldStore(d, r) && c.save(ctx, d, r) == nil {
			r.outcome = Stored
			return r
		}
		pause.For(ctx, min(r.delay, pause.Longest)) // A long wait that could not be stored is offered again.
		if !time.Now().Before(due) {
			break
		}
	}
	return result{outcome: again}
}

// moment is the longest pause that a message spends in the process, where it takes up room in the window.
const moment = time.Second

func (c *Consumer) shouldStore(d *delivery, r result) bool {
	switch {
	case r.delay <= moment && time.Since(d.failingSince) <= 2*moment:
		return false
	case isPlainOutage(r.cause):
		return !c.rt.OutagesInProcess && (d.source == fromStore || c.gate.breakers[d.handler].letsStore())
	}
	return true
}

// isPlainOutage is false for a wait that the handler asked for.
func isPlainOutage(err error) bool {
	_, asked := failure.Delay(err)
	return failure.IsOutage(err) && !asked
}

// store puts a message behind the stored ones of its key.
func (c *Consumer) store(ctx context.Context, d *delivery, r result) result {
	if c.save(ctx, d, r) != nil {
		pause.For(ctx, moment)
		return result{outcome: again}
	}
	return r
}

// maxStoredAtOnce is how many of a line's messages go into the database in one statement.
const maxStoredAtOnce = 500

// save writes a message to the table of those that wait. One that came from there is still in it.
// Those behind it would all follow, so it takes them along, unless a breaker is keeping the topic on the broker.
func (c *Consumer) save(ctx context.Context, d *delivery, r result) error {
	if d.source == fromStore || d.storedWithOthers.Load() {
		return nil
	}
	line := []*delivery{d}
	if !c.gate.breakers[d.handler].open.isSet() {
		for _, behind := range d.turn.Behind(maxStoredAtOnce - 1) {
			line = append(line, deliveryOf(behind))
		}
	}
	line, err := c.reserveRoom(ctx, line)
	if err == nil {
		msgs := make([]waiting.Message, len(line))
		digests := make([][]byte, len(line))
		for i, one := range line {
			msgs[i] = one.forStore()
			digests[i] = msgs[i].Digest
		}
		err = c.changeLine(ctx, d, func(db postgres.Querier) error {
			if d.rebuilding {
				if err := deadletter.TakeBack(ctx, db, c.spec.Name, digests); err != nil {
					return err
				}
			}
			return waiting.Store(ctx, db, c.spec.Name, d.key, d.waitFor(r), msgs...)
		})
	}
	if err != nil {
		if ctx.Err() == nil {
			c.observer.stall(d, fmt.Errorf("store a waiting message: %w", err))
		}
		return err
	}
	for _, behind := range line[1:] {
		behind.storedWithOthers.Store(true)
	}
	return nil
}

func (d *delivery) forStore() waiting.Message {
	m := waiting.Message{EventID: d.envelope.ID, BusinessKey: d.businessKey, Digest: d.digest(), Message: d.msg}
	if d.marker.Former != nil {
		m.FormerID = d.marker.Former.ID
	}
	return m
}

// waitFor describes a wait for the database. Without a cause, the message only waits its turn.
func (d *delivery) waitFor(r result) waiting.Wait {
	if r.cause == nil {
		return waiting.Wait{}
	}
	if other, ok := errors.AsType[otherVersion](r.cause); ok {
		return waiting.Wait{Delay: 100 * 365 * 24 * time.Hour, Cause: other.Error(), Needs: other.eventType}
	}
	return waiting.Wait{
		Delay:      r.delay,
		Cause:      r.cause.Error(),
		Outage:     isPlainOutage(r.cause),
		Attempts:   d.attempts,
		FailingFor: time.Since(d.failingSince),
	}
}

const maxWaitingBytes = 1 << 30

// usage is how much of a consumer's is stored. It is counted now and then, and
// in between only this replica's messages are added, so several can overshoot a little.
type usage struct {
	mu              sync.Mutex
	countedAt       time.Time
	messages, bytes int64
}

// reserveRoom returns as many of the messages as may be stored, or an error if that is none.
func (c *Consumer) reserveRoom(ctx context.Context, line []*delivery) (_ []*delivery, err error) {
	u := &c.usage
	u.mu.Lock()
	defer u.mu.Unlock()
	if time.Since(u.countedAt) > 3*time.Second {
		if u.messages, u.bytes, err = waiting.Usage(ctx, c.db, c.spec.Name); err != nil {
			return nil, err
		}
		u.countedAt = time.Now()
	}
	fit := 0
	for ; fit < len(line) && u.messages < int64(c.options.MaxWaiting) && u.bytes < maxWaitingBytes; fit++ {
		u.messages++
		u.bytes += int64(len(line[fit].msg.Payload))
	}
	if fit == 0 {
		return nil, fmt.Errorf("too much is waiting: the limit is %d messages or 1 GiB, so more stay on the broker",
			c.options.MaxWaiting)
	}
	return line[:fit], nil
}
