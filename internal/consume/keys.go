package consume

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/internal/store/waiting"
)

// waitingKeys answers whether a key is waiting, with as few queries as it can.
//
// Another replica stores a key's message before it lets go of the partition or queue, so before this
// one is sent the next. So once a query has found that no key waits, that holds for every
// message that had arrived by then, until this replica stores one itself.
type waitingKeys struct {
	db       *postgres.DB
	consumer string
	paused   *latch // is set from the same query

	mu        sync.Mutex
	noneAsOf  time.Time // the start of the last query that found no key waiting
	changedAt time.Time // when this replica last stored anything
	next      *lookup   // gathers the keys that wait for the running query to end
	running   bool
}

// lookup is one query, for all the messages that asked before it began.
type lookup struct {
	keys []string
	done chan struct{}
	view waiting.View
	err  error
}

func (k *waitingKeys) changed() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.changedAt = time.Now()
}

type keyState int

const (
	free     keyState = iota
	blocked           // Its stored messages are not due, or a dead letter holds it.
	draining          // Its stored messages are due, or running.
)

func (k *waitingKeys) stateOf(ctx context.Context, key string, arrival time.Time) (keyState, error) {
	k.mu.Lock()
	if arrival.Before(k.noneAsOf) && k.changedAt.Before(k.noneAsOf) {
		k.mu.Unlock()
		return free, nil
	}
	if k.next == nil {
		k.next = &lookup{done: make(chan struct{})}
	}
	l := k.next
	l.keys = append(l.keys, key)
	if !k.running {
		k.running = true
		go k.lookUp()
	}
	k.mu.Unlock()

	select {
	case <-l.done:
	case <-ctx.Done():
		return free, ctx.Err()
	}
	switch {
	case slices.Contains(l.view.Draining, key):
		return draining, nil
	case slices.Contains(l.view.Waiting, key):
		return blocked, nil
	}
	return free, l.err
}

// lookUp runs one query after another, for as long as any message asks. The pool's own timeouts bound them.
func (k *waitingKeys) lookUp() {
	for l := k.takeNext(); l != nil; l = k.takeNext() {
		started := time.Now()
		view, err := waiting.Look(context.Background(), k.db, k.consumer, l.keys)
		if err != nil {
			l.err = fmt.Errorf("look for waiting keys: %w", err)
		} else {
			l.view = view
			k.paused.set(view.Paused)
		}
		if err == nil && !view.Any {
			k.mu.Lock()
			k.noneAsOf = started
			k.mu.Unlock()
		}
		close(l.done)
	}
}

func (k *waitingKeys) takeNext() *lookup {
	k.mu.Lock()
	defer k.mu.Unlock()
	l := k.next
	k.next = nil
	k.running = l != nil
	return l
}
