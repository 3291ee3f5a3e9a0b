package kafka

import (
	"sync"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/pubsub/backend"
)

// progress follows one partition's records, which start in order and finish in any.
type progress struct {
	next      int64 // the offset after the last record that was started
	committed atomic.Int64
	tracker   backend.Tracker

	mu       sync.Mutex
	finished kgo.EpochOffset
}

func newProgress(offset int64) *progress {
	p := &progress{next: offset, finished: kgo.EpochOffset{Epoch: -1, Offset: offset}}
	p.committed.Store(-1)
	return p
}

func (p *progress) start(record *kgo.Record) (finish func()) {
	p.next = record.Offset + 1
	firstUnfinished := p.tracker.Start(record.Offset)
	epoch := record.LeaderEpoch
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.finished.Offset = firstUnfinished()
		// The leader's epoch lets the next reader find out whether the log was truncated meanwhile.
		p.finished.Epoch = max(p.finished.Epoch, epoch)
	}
}

// finishedUpTo returns what may be committed, which is never past an unfinished record.
func (p *progress) finishedUpTo() kgo.EpochOffset {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.finished
}
