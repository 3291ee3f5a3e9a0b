package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
)

// topicStamp begins the metadata of a committed offset, and the topic's id follows it.
// It tells an offset of this log from one of an earlier topic with the same name.
const topicStamp = "topic-id:"

// LogID tells a topic from every other of its name.
type LogID struct{ Cluster, Stamp string }

// Survey is where a group stands in a topic.
type Survey struct {
	Log        LogID
	Partitions map[int32]Standing
}

// isSettled reports whether the group has an offset of its own in each partition of this very log.
func (s Survey) isSettled() bool {
	for _, p := range s.Partitions {
		if p.committed < 0 || p.inherited || p.otherLog {
			return false
		}
	}
	return true
}

// HasOffsets reports whether the group has committed in any partition.
func (s Survey) HasOffsets() bool {
	for _, p := range s.Partitions {
		if p.committed >= 0 {
			return true
		}
	}
	return false
}

// Standing is where a group stands in one partition.
type Standing struct {
	Start, end int64
	unknown    error // why the partition's leader did not give those two

	committed int64 // -1 if the group has no offset
	otherLog  bool  // the offset was committed for another topic of this name
	inherited bool  // the offset was committed under the group's former name
}

// rereads reports whether the committed offset says nothing about this log, which must then be read from its start.
func (s Standing) rereads() bool { return s.otherLog || s.unknown == nil && s.committed > s.end }

// Next returns the first offset that the group has yet to read, and that can still be read.
func (s Standing) Next() int64 {
	if s.rereads() {
		return s.Start
	}
	return max(s.Start, s.committed)
}

// TakeSurvey refuses an adopted group that has no offsets, so that nothing takes it for a new one.
func (c *Cluster) TakeSurvey(ctx context.Context, client *kgo.Client, topic, group string) (Survey, error) {
	adopted := c.Adopted[group]
	s, err := c.surveyAs(ctx, client, topic, group, adopted)
	if err == nil && adopted != "" && !s.HasOffsets() {
		return Survey{}, noOffsets(adopted, topic)
	}
	return s, err
}

// surveyAs looks at the adopted group, or at the consumer's own if that name is empty.
func (c *Cluster) surveyAs(ctx context.Context, client *kgo.Client, topic, group, adopted string) (Survey, error) {
	name := cmp.Or(adopted, group)
	found, err := Describe(ctx, client, topic)
	if err != nil {
		return Survey{}, err
	}
	admin := kadm.NewClient(client)
	committed, err := fetchOffsets(ctx, admin, name)
	if err != nil && !errors.Is(err, kerr.GroupIDNotFound) { // A group that has yet to start is not found.
		return Survey{}, fmt.Errorf("the group %s: %w", name, err)
	}

	var inherited kadm.OffsetResponses
	if former := c.FormerName(group); former != "" && adopted == "" && len(committed[topic]) < len(found.Partitions) {
		inherited, err = fetchOffsets(ctx, admin, former)
		// A group that this user may not even look at has never been its own.
		if err != nil && !errors.Is(err, kerr.GroupIDNotFound) && !errors.Is(err, kerr.GroupAuthorizationFailed) {
			return Survey{}, fmt.Errorf("the group %s: %w", former, err)
		}
	}

	// A partition without a leader must not hold up the others for long.
	ctx, cancel := context.WithTimeout(ctx, c.Timeouts.Request/2)
	defer cancel()
	starts, startErr := admin.ListStartOffsets(ctx, topic)
	ends, endErr := admin.ListEndOffsets(ctx, topic)

	stamp := topicStamp + kadm.TopicID(found.TopicID).String()
	s := Survey{Log: LogID{found.Cluster, stamp}, Partitions: map[int32]Standing{}}
	for _, partition := range found.Partitions {
		p := Standing{committed: -1}
		start, hasStart := starts.Lookup(topic, partition.Partition)
		end, hasEnd := ends.Lookup(topic, partition.Partition)
		p.unknown = cmp.Or(start.Err, end.Err)
		if !hasStart || !hasEnd {
			p.unknown = cmp.Or[error](startErr, endErr, kerr.LeaderNotAvailable)
		}
		if p.unknown == nil {
			p.Start, p.end = start.Offset, end.Offset
		}
		offset, ok := committed.Lookup(topic, partition.Partition)
		if !ok {
			offset, ok = inherited.Lookup(topic, partition.Partition)
			p.inherited = ok
		}
		if ok && offset.Err == nil {
			p.committed = offset.At
			p.otherLog = strings.HasPrefix(offset.Metadata, topicStamp) && offset.Metadata != stamp
		}
		s.Partitions[partition.Partition] = p
	}
	return s, nil
}

// fetchOffsets waits a little for a coordinator. A new cluster has none until it has made its topic of offsets.
func fetchOffsets(ctx context.Context, admin *kadm.Client, group string) (kadm.OffsetResponses, error) {
	if group == "" {
		return nil, nil
	}
	for deadline := time.Now().Add(AnswerTimeout); ; {
		offsets, err := admin.FetchOffsets(ctx, group)
		starting := errors.Is(err, kerr.CoordinatorNotAvailable) || errors.Is(err, kerr.CoordinatorLoadInProgress) ||
			errors.Is(err, kerr.NotCoordinator)
		if !starting || time.Now().After(deadline) || !pause.For(ctx, 100*time.Millisecond) {
			return offsets, err
		}
	}
}

// Backlog counts the records that the group has not finished.
func (c *Cluster) Backlog(ctx context.Context, topic, group string) (int64, error) {
	var backlog int64
	err := c.Admin(ctx, func(client *kgo.Client) error {
		s, err := c.TakeSurvey(ctx, client, topic, group)
		if _, inCode := c.Adopted[group]; err == nil && !inCode && !s.HasOffsets() { // Only the database knows whether it had adopted a group.
			if last, _ := c.LastAdopted(ctx, s.Log.Cluster, topic, group); last != "" {
				s, err = c.surveyAs(ctx, client, topic, group, last)
			}
		}
		if errors.Is(err, kerr.UnknownTopicOrPartition) && s.Partitions == nil {
			return fmt.Errorf("%w: %w", backend.ErrMissing, err)
		}
		for id, p := range s.Partitions {
			if p.unknown != nil {
				return fmt.Errorf("partition %d of %s: %w", id, topic, p.unknown)
			}
			backlog += p.end - p.Next()
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	return backlog, nil
}

// Resume returns the offsets from which another client's member goes on in its partitions, and reports
// what the group has lost there. It leaves out a partition that is to be read from its start.
func (c *Cluster) Resume(ctx context.Context, topic, group string, partitions []int32) (map[int32]int64, error) {
	var s Survey
	err := c.Admin(ctx, func(client *kgo.Client) (err error) {
		if err := c.CheckAssignment(ctx, client, topic, group); err != nil {
			return err
		}
		s, err = c.TakeSurvey(ctx, client, topic, group)
		return err
	})
	if err != nil {
		return nil, err
	}
	m := &member{Cluster: c, topic: topic, group: group}
	offsets := map[int32]int64{}
	for _, id := range partitions {
		if p := s.Partitions[id]; p.committed >= 0 && p.unknown == nil {
			if !p.rereads() {
				m.reportGap(id, p.committed, p.Start)
			}
			offsets[id] = p.Next()
		}
	}
	return offsets, nil
}
