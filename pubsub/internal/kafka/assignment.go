package kafka

import (
	"context"
	"errors"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"example.com/millrace/pubsub/backend"
)

// assignment is the time between two rebalances. Its messages' contexts end with
// it, so a message that is being retried does not hold the rebalance up.
type assignment struct {
	window *backend.Window
	end    context.CancelCauseFunc
	adding sync.Mutex // is held while records go into the window

	mu         sync.Mutex
	log        LogID
	partitions map[int32]*progress
	commitErr  error

	saving sync.Mutex
	saved  map[int32]int64 // what savePositions last wrote
}

func (m *member) current() *assignment {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.assignment
}

func (m *member) assign(context.Context, *kgo.Client, map[string][]int32) {
	ctx, end := context.WithCancelCause(m.ctx)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.assignment = &assignment{window: backend.NewWindow(ctx, m.out), end: end, partitions: map[int32]*progress{}}
}

type topicOffsets = map[string]map[int32]kgo.Offset

// place chooses where each assigned partition is read from. If the committed offset
// does not fit the log, that is its start: the markers make reading again safe.
func (m *member) place(ctx context.Context, offsets topicOffsets) (topicOffsets, error) {
	<-m.connected
	if err := m.CheckAssignment(ctx, m.client, m.topic, m.group); err != nil {
		return offsets, err
	}
	s, err := m.TakeSurvey(ctx, m.client, m.topic, m.group)
	a := m.current()
	if err != nil || a == nil {
		return offsets, err
	}
	saved, err := m.savedPositions(ctx, m.topic, m.group, s.Log)
	if err != nil && !s.isSettled() {
		return offsets, err
	}
	a.mu.Lock()
	a.log = s.Log
	a.mu.Unlock()

	for id := range offsets[m.topic] {
		p, found := s.Partitions[id]
		position, hasRun := saved[id]
		if p.inherited && hasRun { // Its own offset has expired since it took over, or was deleted on purpose.
			p.committed, p.otherLog = -1, false
		}
		switch {
		case !found:
			continue
		case p.rereads():
			m.Log.Warn("the group's offset is not of this log, which is read from its start",
				"group", m.group, "partition", id, "offset", p.committed, "logEnd", p.end)
		case p.committed >= p.Start && p.inherited:
			offsets[m.topic][id] = kgo.NewOffset().At(p.committed)
			a.restart(id, p.committed)
			continue
		case p.committed >= p.Start:
			a.restart(id, p.committed).committed.Store(p.committed)
			continue
		case p.committed >= 0:
			m.reportGap(id, p.committed, p.Start)
		case hasRun:
			m.reportGap(id, position, p.Start)
		}
		offsets[m.topic][id] = kgo.NewOffset().AtStart()
		if p.unknown == nil {
			a.restart(id, p.Start)
		}
	}
	m.savePositions(ctx, a)
	return offsets, nil
}

func (m *member) revoke(ctx context.Context, _ *kgo.Client, _ map[string][]int32) {
	if a := m.current(); a != nil {
		a.end(backend.ErrTakenBack)
		a.adding.Lock()
		a.window.Wait()
		a.adding.Unlock()
		m.commit(ctx)
		m.savePositions(ctx, a)
	}
	m.committing.Lock()
	defer m.committing.Unlock()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.assignment = nil
}

// commit stores the offsets that have moved. What fails is tried again the next time.
func (m *member) commit(ctx context.Context) {
	m.committing.Lock()
	defer m.committing.Unlock()
	a := m.current()
	if a == nil {
		return
	}
	a.mu.Lock()
	stamp := a.log.Stamp
	offsets := map[int32]kgo.EpochOffset{}
	moved := map[int32]*progress{}
	for id, p := range a.partitions {
		if finished := p.finishedUpTo(); finished.Offset != p.committed.Load() {
			offsets[id] = finished
			moved[id] = p
		}
	}
	a.mu.Unlock()
	if len(moved) == 0 {
		return
	}

	err := m.send(ctx, stamp, offsets)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.commitErr = err
	if err == nil {
		for id, p := range moved {
			p.committed.Store(offsets[id].Offset)
		}
	}
}

func (m *member) send(ctx context.Context, stamp string, offsets map[int32]kgo.EpochOffset) (err error) {
	ctx, cancel := context.WithTimeout(ctx, m.Timeouts.Request/2)
	defer cancel()
	ctx = kgo.PreCommitFnContext(ctx, func(request *kmsg.OffsetCommitRequest) error {
		for _, topic := range request.Topics {
			for i := range topic.Partitions {
				topic.Partitions[i].Metadata = &stamp
			}
		}
		return nil
	})
	done := func(_ *kgo.Client, _ *kmsg.OffsetCommitRequest, response *kmsg.OffsetCommitResponse, sendErr error) {
		if err = sendErr; err != nil {
			return
		}
		for _, topic := range response.Topics {
			for _, partition := range topic.Partitions {
				err = errors.Join(err, kerr.ErrorForCode(partition.ErrorCode))
			}
		}
	}
	m.client.CommitOffsetsSync(ctx, map[string]map[int32]kgo.EpochOffset{m.topic: offsets}, done)
	return err
}

func (a *assignment) progressOf(partition int32) *progress {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.partitions[partition]
}

// restart follows a partition from offset on. Records that were read before no longer move its offset.
func (a *assignment) restart(partition int32, offset int64) *progress {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.partitions[partition] = newProgress(offset)
	return a.partitions[partition]
}
