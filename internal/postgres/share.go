package postgres

import (
	"context"
	"sync/atomic"
)

// Slots is a semaphore over some of a pool's connections. A nil one has none.
type Slots chan struct{}

// Share is where a job may take a connection from. The zero value sets no limit.
type Share struct {
	// Reserved are kept for this job, and Common are for whichever job asks first.
	Reserved, Common Slots

	// Brief are only for statements outside a transaction. Whoever has one waits
	// for no other connection, so a job that needs a second can always count on them.
	Brief Slots

	// Waiting counts those who wait for a slot, in all the shares of one pool.
	Waiting *atomic.Int64
}

// take waits for a slot.
func (s Share) take(ctx context.Context, k kind) (release func(), err error) {
	if s == (Share{}) {
		return func() {}, nil
	}
	if k != oneStatement {
		s.Brief = nil
	}
	// What is reserved for this job is of no use to any other, so it goes first, and the brief ones last.
	for _, slots := range []Slots{s.Reserved, s.Common} {
		select {
		case slots <- struct{}{}:
			return slots.free, nil
		default:
		}
	}
	s.Waiting.Add(1)
	defer s.Waiting.Add(-1)
	select {
	case s.Reserved <- struct{}{}:
		return s.Reserved.free, nil
	case s.Common <- struct{}{}:
		return s.Common.free, nil
	case s.Brief <- struct{}{}:
		return s.Brief.free, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s Slots) free() { <-s }

// Usage returns how many of the pool's connections are in use, and how many the service's jobs are waiting for.
func (db *DB) Usage() (inUse, awaited int) {
	if db.share.Waiting != nil {
		awaited = int(db.share.Waiting.Load())
	}
	return db.pool.Stats().InUse, awaited
}
