package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"

	"example.com/millrace/internal/pause"
)

const (
	watchInterval = 2 * time.Second
	// A producer's transaction holds readers up while it is open, which is normal for a moment.
	openTransactionLimit = 15 * time.Second
)

// watch reports what the client would wait out in silence. It returns when the
// topic is gone or the cluster does not answer, so that both are looked for anew.
func (m *member) watch() error {
	var topicID kadm.TopicID
	joined := time.Now() // when it last had an assignment
	held := map[int32]heldAt{}
	for pause.For(m.ctx, watchInterval) {
		found, err := Describe(m.ctx, m.client, m.topic)
		if err != nil {
			return err
		}
		if topicID != (kadm.TopicID{}) && topicID != found.TopicID {
			return fmt.Errorf("the topic %s was deleted and made again: %w", m.topic, kerr.UnknownTopicID)
		}
		topicID = found.TopicID

		if a := m.current(); a != nil {
			joined = time.Now()
			m.Report.Problem(m.group, m.Explain(errors.Join(a.commitProblem(), m.partitionProblem(held))))
		} else if time.Since(joined) > 2*m.Timeouts.Session {
			m.Report.Problem(m.group, errors.New("the group's coordinator does not finish the rebalance"))
		}
	}
	return m.ctx.Err()
}

func (a *assignment) commitProblem() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.commitErr != nil {
		return fmt.Errorf("commit the group's offsets: %w", a.commitErr)
	}
	return nil
}

// heldAt is the first offset of an open transaction, and when it was first seen.
type heldAt struct {
	offset int64
	since  time.Time
}

// partitionProblem finds a partition that has no leader, or is held up by a producer's open transaction.
func (m *member) partitionProblem(held map[int32]heldAt) error {
	ctx, cancel := context.WithTimeout(m.ctx, m.Timeouts.Request)
	defer cancel()
	admin := kadm.NewClient(m.client)
	ends, endErr := admin.ListEndOffsets(ctx, m.topic)
	stable, stableErr := admin.ListCommittedOffsets(ctx, m.topic)
	if err := cmp.Or(endErr, stableErr, ends.Error(), stable.Error()); err != nil {
		return fmt.Errorf("a partition of %s cannot be read: %w", m.topic, err)
	}
	for id, readable := range stable[m.topic] {
		if readable.Offset >= ends[m.topic][id].Offset {
			delete(held, id)
		} else if at, seen := held[id]; !seen || at.offset != readable.Offset {
			held[id] = heldAt{readable.Offset, time.Now()}
		} else if time.Since(at.since) > openTransactionLimit {
			return fmt.Errorf("a producer's open transaction holds up partition %d of %s at offset %d", id, m.topic, at.offset)
		}
	}
	return nil
}
