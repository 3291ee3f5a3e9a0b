package consume

import (
	"context"
	"errors"
	"sync"
	"time"

	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/ticks"
	"example.com/millrace/internal/store/waiting"
)

// maxAwake is how many of a consumer's waiting keys one replica runs at once.
const maxAwake = 64

// Wake runs the consumer's waiting keys as they fall due, and its schedule if it has one, until ctx ends.
// It also notices when the consumer is paused or resumed. db is for that bookkeeping.
func (c *Consumer) Wake(ctx context.Context, db *postgres.DB) {
	var running sync.WaitGroup
	defer running.Wait()
	if schedule := c.Schedule(); schedule != nil {
		running.Go(func() { schedule.Run(ctx, db) })
	}
	awake := make(slots, maxAwake)
	ended := make(chan struct{}, 1)
	for failures := 0; ctx.Err() == nil && !c.gate.draining(); {
		room := maxAwake - len(awake)
		if c.gate.probing() {
			room = min(room, 1)
			pause.For(ctx, probeInterval)
		}
		turns, err := c.claim(ctx, db, room)
		if err != nil && ctx.Err() == nil {
			c.observer.log.Warn("cannot wake waiting messages, will try again", "error", err)
			failures++
			pause.Backoff(ctx, failures)
			continue
		}
		failures = 0
		for _, turn := range turns {
			awake <- struct{}{}
			running.Go(func() {
				if err := c.runKey(ctx, db, turn); err != nil && ctx.Err() == nil {
					c.observer.log.Warn("a waiting key was interrupted, and will run again", "error", err)
				}
				awake.free()
				select {
				case ended <- struct{}{}:
				default:
				}
			})
		}
		// If the poll fails, so will the next claim.
		_ = c.awaitNews(ctx, db, ended, func(s waiting.Condition) bool {
			return s.Paused != c.gate.keys.paused.isSet() || s.Due && !s.Paused
		})
	}
}

func (c *Consumer) claim(ctx context.Context, db *postgres.DB, limit int) ([]waiting.Turn, error) {
	view, err := waiting.Look(ctx, db, c.spec.Name, nil)
	if err != nil {
		return nil, err
	}
	c.gate.keys.paused.set(view.Paused)
	if !view.Any || limit == 0 {
		return nil, nil
	}
	if err := waiting.Release(ctx, db, c.spec.Name, c.takes()); err != nil {
		return nil, err
	}
	return waiting.Claim(ctx, db, c.spec.Name, limit)
}

// Schedule returns this replica's part in the consumer's schedule, or nil if it has none.
func (c *Consumer) Schedule() *ticks.Schedule {
	if c.spec.Schedule == nil {
		return nil
	}
	return &ticks.Schedule{Consumer: c.spec.Name, Line: c.spec.Schedule.Line, MaxWaiting: c.spec.Options.MaxWaiting, Log: c.rt.log()}
}

// WakeDue runs the keys that are due until none is, one after another. It is for the test kit.
func (c *Consumer) WakeDue(ctx context.Context) error {
	for {
		turns, err := c.claim(ctx, c.db, 1)
		if err != nil || len(turns) == 0 {
			return err
		}
		if err := c.runKey(ctx, c.db, turns[0]); err != nil {
			return err
		}
	}
}

// runKey delivers a page of the key's messages, and deletes those that are finished.
// If the process dies before that, they run again and are duplicates.
func (c *Consumer) runKey(ctx context.Context, db *postgres.DB, turn waiting.Turn) error {
	renewing, stopRenewing := context.WithCancel(ctx)
	defer stopRenewing()
	go func() {
		for pause.For(renewing, waiting.Lease/3) {
			_ = turn.Renew(ctx, db) // A lease that lapses only costs duplicates.
		}
	}()

	var page []waiting.Stored
	err := db.AwaitCommits(ctx) // On Citus, a replay can free the key before its own work can be read.
	if err == nil {
		page, err = turn.Page(ctx, db)
	}
	var finished []int64
	var failed int64
	var wait waiting.Wait
	for i, d := range c.deliverPage(ctx, turn.Key, page) {
		switch d.result.outcome {
		case again:
		case Stored:
			if wait = d.waitFor(d.result); wait.Needs == "" {
				failed = page[i].ID
			}
		default:
			finished = append(finished, page[i].ID)
		}
	}
	finishing, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
	defer cancel()
	return errors.Join(err, ctx.Err(), turn.Finish(finishing, db, finished, failed, wait))
}

// deliverPage withdraws the rest of the page once a message must wait again, or holds its key.
func (c *Consumer) deliverPage(ctx context.Context, key string, page []waiting.Stored) (deliveries []*delivery) {
	ctx, withdraw := context.WithCancel(ctx)
	defer withdraw()
	var unfinished sync.WaitGroup
	defer unfinished.Wait()
	for _, stored := range page {
		d := &delivery{source: fromStore, msg: stored.Message, key: key, attempts: stored.Attempts, horizon: stored.Horizon, withdraw: withdraw}
		if stored.FailingFor > 0 {
			d.failingSince = time.Now().Add(-stored.FailingFor)
			d.alone = true
		}
		deliveries = append(deliveries, d)
		unfinished.Add(1)
		c.accept(ctx, d, func(acked bool) {
			if !acked || d.result.outcome == Stored || d.result.outcome == Parked && c.holdsKey(d, d.result.cause) {
				withdraw()
			}
			unfinished.Done()
		})
		if stored.FailingFor > 0 { // It will probably fail again, so the rest are not decoded before it has run.
			unfinished.Wait()
		}
		if ctx.Err() != nil {
			break
		}
	}
	return deliveries
}
