package idempotency

import "time"

const (
	maxBatch = 500

	// This many batches may always run, so one is prepared while the other commits.
	alwaysRunning = 2

	// After batches have been in the way of each other's locks, no more than that run for a while.
	crowdedFor = 5 * time.Second
)

// sizer decides how large a batch may be, and how many run at once.
type sizer struct {
	pace      time.Duration
	inTime    int // how many messages the handler gets through in that time
	unspoiled int // how many are likely to commit together
	crowdedAt time.Time
}

func newSizer(cfg Config) sizer {
	s := sizer{pace: cfg.Pace, inTime: maxBatch, unspoiled: maxBatch}
	if s.pace > 0 {
		s.inTime = min(max(cfg.Gather, 32), maxBatch)
	}
	return s
}

func (s *sizer) size() int { return min(s.inTime, s.unspoiled) }

// hasRoom reports whether another batch pays. It does when enough wait for it, and those before it have found a connection.
// Enough is a full batch, or with a pace what would keep a handler busy for a sixteenth of that.
func (s *sizer) hasRoom(running, starting, waiting int) bool {
	enough := maxBatch
	if s.pace > 0 {
		enough = max(s.inTime/16, 2)
	}
	return running < alwaysRunning || starting == 0 && waiting >= enough && time.Since(s.crowdedAt) > crowdedFor
}

// learn takes in how a batch has ended. Batches shrink quickly while they fail, and grow again slowly:
// with one bad message in a hundred, a full batch would nearly always be wasted.
func (s *sizer) learn(size int, each time.Duration, err error) {
	const lockTimeout, deadlock = "55P03", "40P01"
	switch {
	case size == 1:
	case err != nil:
		s.unspoiled = max(min(s.unspoiled, size)/2, 2)
		if code := sqlState(err); code == lockTimeout || code == deadlock {
			s.crowdedAt = time.Now()
		}
	default:
		s.unspoiled = min(s.unspoiled+1+s.unspoiled/16, maxBatch)
		if s.pace > 0 && each > 0 {
			s.inTime = max((s.inTime+min(int(s.pace/each), maxBatch)+1)/2, 2)
		}
	}
}
