package kafka

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/lib/pq"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/pubsub/backend"
)

func (c *Cluster) Span(ctx context.Context, topic, group string, since time.Time) (span backend.Span, err error) {
	var s survey
	err = c.admin(ctx, func(client *kgo.Client) (err error) {
		if s, err = c.takeSurvey(ctx, client, topic, group); err == nil {
			span, err = s.span(ctx, kadm.NewClient(client), topic, since)
		}
		if err == nil {
			span.Compacted, span.MayBeCompacted = isCompacted(ctx, client, topic)
		}
		return err
	})
	if errors.Is(err, kerr.UnknownTopicOrPartition) && s.partitions == nil {
		err = nil // It holds nothing.
	}
	if err != nil {
		return span, err
	}
	if span.Elsewhere, err = c.ReadElsewhere(ctx, topic, group, s.log.cluster); err != nil {
		return span, err
	}
	if err := c.markAdopted(ctx, topic, group, s.log, span.Parts); err != nil {
		return span, err
	}
	saved, _, err := c.readPositions(ctx, topic, group, s.log)
	for id, position := range saved {
		span.CutSinceSaved = span.CutSinceSaved || position < s.partitions[id].start
	}
	return span, err
}

// markAdopted sets where the consumer took over in each part. Until it has, all that its group has passed is the older code's.
func (c *Cluster) markAdopted(ctx context.Context, topic, group string, of logID, parts []backend.Part) error {
	var partitions pq.Int32Array
	var positions pq.Int64Array
	if c.DB != nil {
		err := c.DB.QueryRowContext(ctx, `
			SELECT array_agg(partition), array_agg(coalesce(adopted_position, 0)) FROM millrace_broker_positions
			WHERE `+ofGroup+` AND topic_id = $4`, of.cluster, topic, group, of.stamp).Scan(&partitions, &positions)
		if err != nil {
			return err
		}
	}
	for i, p := range parts {
		if row := slices.Index(partitions, p.Partition); row >= 0 {
			parts[i].Adopted = positions[row]
		} else if len(partitions) == 0 && c.Adopted[group] != "" {
			parts[i].Adopted = p.Next
		}
	}
	return nil
}

// isCompacted asks for the topic's policy, which takes a permission that a consumer need not have.
func isCompacted(ctx context.Context, client *kgo.Client, topic string) (compacted, unknown bool) {
	policy, known := topicConfig(ctx, client, topic, "cleanup.policy")
	return strings.Contains(policy, "compact"), !known
}

// span ends before any transaction that a producer has left open.
func (s survey) span(ctx context.Context, admin *kadm.Client, topic string, since time.Time) (span backend.Span, err error) {
	span.ProducersDate = true
	firsts, firstErr := admin.ListOffsetsAfterMilli(ctx, max(since.UnixMilli(), 0), topic)
	ends, endErr := admin.ListCommittedOffsets(ctx, topic)
	for _, id := range slices.Sorted(maps.Keys(s.partitions)) {
		p, first, end := s.partitions[id], firsts[topic][id], ends[topic][id]
		if err := cmp.Or(firstErr, endErr, p.unknown, first.Err, end.Err); err != nil {
			return span, fmt.Errorf("partition %d of %s: %w", id, topic, err)
		}
		if first.Timestamp > 0 && (span.Oldest.IsZero() || first.Timestamp < span.Oldest.UnixMilli()) {
			span.Oldest = time.UnixMilli(first.Timestamp)
		}
		from := first.Offset
		switch {
		case since.IsZero(): // Some records have no date.
			from = p.start
		case first.Timestamp < 0: // None was that late. The client has then asked for the end, which may have moved meanwhile.
			from = p.end
		}
		span.Cut = span.Cut || p.start > 0 && from <= p.start
		span.Parts = append(span.Parts, backend.Part{Partition: id, From: from, To: end.Offset, Next: p.next()})
	}
	return span, nil
}

// rereadBytes is less than a consumer fetches, since every fetch of a rereading is full.
const rereadBytes = 256 << 10

func (c *Cluster) Read(ctx context.Context, topic string, parts []backend.Part, each func(backend.Record) error) error {
	return c.scan(ctx, topic, parts, kgo.ReadCommitted(), func(record *kgo.Record, p *backend.Part) error {
		if record.Attrs.IsControl() {
			return nil
		}
		return each(recordOf(record, p))
	})
}

func (c *Cluster) Count(ctx context.Context, topic string, parts []backend.Part) (count int64, err error) {
	err = c.scan(ctx, topic, parts, kgo.ReadUncommitted(), func(*kgo.Record, *backend.Part) error {
		count++
		return nil
	})
	return count, err
}

// scan calls each for the records of the parts, also for those that end a transaction.
func (c *Cluster) scan(
	ctx context.Context, topic string, parts []backend.Part, isolation kgo.IsolationLevel, each func(*kgo.Record, *backend.Part) error,
) error {
	unread, offsets := map[int32]*backend.Part{}, map[int32]kgo.Offset{}
	for i, p := range parts {
		if p.From < p.To {
			unread[p.Partition] = &parts[i]
			offsets[p.Partition] = kgo.NewOffset().At(p.From)
		}
	}
	var budget decodeBudget
	client, err := c.newClient(ctx, append(fetchOptions(&budget), kgo.FetchMaxBytes(rereadBytes), kgo.FetchIsolationLevel(isolation),
		kgo.ConsumePartitions(topicOffsets{topic: offsets}), kgo.ConsumeResetOffset(kgo.NoResetOffset()))...)
	if err != nil {
		return err
	}
	defer client.Close()

	for len(unread) > 0 {
		budget.renew(client.BufferedFetchBytes())
		fetches := client.PollRecords(ctx, recordsPerPoll)
		for record := range fetches.RecordsAll() {
			p := unread[record.Partition]
			if p == nil {
				continue
			}
			if record.Offset < p.To {
				if err := each(record, p); err != nil {
					return err
				}
			}
			if p.From = record.Offset + 1; p.From >= p.To {
				delete(unread, p.Partition)
				client.RemoveConsumePartitions(map[string][]int32{topic: {p.Partition}})
			}
		}
		for _, failed := range fetches.Errors() {
			switch {
			case errors.Is(failed.Err, kerr.OffsetOutOfRange), errors.Is(failed.Err, kerr.UnknownTopicID):
				return backend.ErrDropped
			case !errors.Is(failed.Err, errOverBudget):
				return c.Explain(failed.Err)
			}
		}
	}
	return nil
}

const logAppendTime = 1

func recordOf(record *kgo.Record, p *backend.Part) backend.Record {
	return backend.Record{
		Message:    Unmarshal(record),
		Origin:     originOf(p.Partition),
		Partition:  p.Partition,
		Position:   record.Offset,
		Finished:   record.Offset < p.Next,
		ByProducer: record.Attrs.TimestampType() != logAppendTime,
	}
}

// Start commits the group's first offsets. If replicas race, Kafka refuses the later one once the earlier has joined.
func (c *Cluster) Start(ctx context.Context, topic, group string, at time.Time) (notBefore time.Time, err error) {
	var s survey
	err = c.admin(ctx, func(client *kgo.Client) (err error) {
		if s, err = c.takeSurvey(ctx, client, topic, group); err != nil || s.hasOffsets() {
			return err
		}
		return c.commitStart(ctx, kadm.NewClient(client), s, topic, group, at)
	})
	if err != nil || c.DB == nil {
		return notBefore, err
	}
	var startedAt sql.NullTime
	err = c.DB.QueryRowContext(ctx, `SELECT min(started_at) FROM millrace_broker_positions WHERE `+ofGroup, s.log.cluster, topic, group).Scan(&startedAt)
	return startedAt.Time, err
}

// commitStart puts a group at the first record of each partition that is dated at or after the time.
// One that has run before, and whose offsets have expired, goes back to where the database last saw it.
func (c *Cluster) commitStart(ctx context.Context, admin *kadm.Client, s survey, topic, group string, at time.Time) error {
	saved, err := c.savedPositions(ctx, topic, group, s.log)
	if err != nil {
		return err
	}
	isNew := len(saved) == 0
	if isNew && at.After(time.Now()) {
		return backend.ErrNotYet
	}
	span, err := s.span(ctx, admin, topic, at)
	if err != nil {
		return err
	}
	if isNew && c.DB != nil {
		_, err := c.DB.ExecContext(ctx, `
			INSERT INTO millrace_broker_positions (cluster, topic, consumer_group, topic_id, partition, position, started_at)
			VALUES ($1, $2, $3, $4, 0, -1, $5)
			ON CONFLICT (cluster, topic, consumer_group, partition) DO UPDATE SET started_at = $5`,
			s.log.cluster, topic, group, s.log.stamp, at)
		if err != nil {
			return err
		}
	}
	var offsets kadm.Offsets
	for _, p := range span.Parts {
		if position, hasRun := saved[p.Partition]; hasRun {
			p.From = min(p.From, position)
		}
		offsets.Add(kadm.Offset{Topic: topic, Partition: p.Partition, At: p.From, LeaderEpoch: -1, Metadata: s.log.stamp})
	}
	return admin.CommitAllOffsets(ctx, group, offsets)
}
