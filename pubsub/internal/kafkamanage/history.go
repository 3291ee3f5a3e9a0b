package kafkamanage

import (
	"cmp"
	"context"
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
	"example.com/millrace/pubsub/internal/kafka"
	"example.com/millrace/pubsub/topiclog"
)

func (c cluster) Span(ctx context.Context, topic, group string, since time.Time) (span topiclog.Span, err error) {
	var s kafka.Survey
	err = c.Admin(ctx, func(client *kgo.Client) (err error) {
		if s, err = c.TakeSurvey(ctx, client, topic, group); err == nil {
			span, err = spanOf(ctx, s, kadm.NewClient(client), topic, since)
		}
		if err == nil {
			span.Compacted, span.MayBeCompacted = isCompacted(ctx, client, topic)
		}
		return err
	})
	if errors.Is(err, kerr.UnknownTopicOrPartition) && s.Partitions == nil {
		err = nil // It holds nothing.
	}
	if err != nil {
		return span, err
	}
	if span.Elsewhere, err = topiclog.ReadElsewhere(ctx, c.Env, topic, group, s.Log.Cluster); err != nil {
		return span, err
	}
	if err := c.markAdopted(ctx, topic, group, s.Log, span.Parts); err != nil {
		return span, err
	}
	saved, _, err := c.ReadPositions(ctx, topic, group, s.Log)
	for id, position := range saved {
		span.CutSinceSaved = span.CutSinceSaved || position < s.Partitions[id].Start
	}
	return span, err
}

// markAdopted sets where the consumer took over in each part. Until it has, all that its group has passed is the older code's.
func (c cluster) markAdopted(ctx context.Context, topic, group string, of kafka.LogID, parts []topiclog.Part) error {
	var partitions pq.Int32Array
	var positions pq.Int64Array
	if c.DB != nil {
		err := c.DB.QueryRowContext(ctx, `
			SELECT array_agg(partition), array_agg(coalesce(adopted_position, 0)) FROM millrace_broker_positions
			WHERE `+kafka.OfGroup+` AND topic_id = $4`, of.Cluster, topic, group, of.Stamp).Scan(&partitions, &positions)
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

// spanOf ends before any transaction that a producer has left open.
func spanOf(ctx context.Context, s kafka.Survey, admin *kadm.Client, topic string, since time.Time) (span topiclog.Span, err error) {
	span.ProducersDate = true
	firsts, err := s.FirstsSince(ctx, admin, topic, since)
	if err != nil {
		return span, err
	}
	ends, endErr := admin.ListCommittedOffsets(ctx, topic)
	for _, id := range slices.Sorted(maps.Keys(s.Partitions)) {
		p, first, end := s.Partitions[id], firsts[id], ends[topic][id]
		if err := cmp.Or(endErr, end.Err); err != nil {
			return span, fmt.Errorf("partition %d of %s: %w", id, topic, err)
		}
		if first.Timestamp > 0 && (span.Oldest.IsZero() || first.Timestamp < span.Oldest.UnixMilli()) {
			span.Oldest = time.UnixMilli(first.Timestamp)
		}
		span.Cut = span.Cut || p.Start > 0 && first.Offset <= p.Start
		span.Parts = append(span.Parts, topiclog.Part{Partition: id, From: first.Offset, To: end.Offset, Next: p.Next()})
	}
	return span, nil
}

// rereadBytes is less than a consumer fetches, since every fetch of a rereading is full.
const rereadBytes = 256 << 10

func (c cluster) Read(ctx context.Context, topic string, parts []topiclog.Part, each func(backend.Record) error) error {
	return c.scan(ctx, topic, parts, kgo.ReadCommitted(), func(record *kgo.Record, p *topiclog.Part) error {
		if record.Attrs.IsControl() {
			return nil
		}
		return each(recordOf(record, p))
	})
}

func (c cluster) Count(ctx context.Context, topic string, parts []topiclog.Part) (count int64, err error) {
	err = c.scan(ctx, topic, parts, kgo.ReadUncommitted(), func(*kgo.Record, *topiclog.Part) error {
		count++
		return nil
	})
	return count, err
}

// scan calls each for the records of the parts, also for those that end a transaction.
func (c cluster) scan(
	ctx context.Context, topic string, parts []topiclog.Part, isolation kgo.IsolationLevel, each func(*kgo.Record, *topiclog.Part) error,
) error {
	unread, offsets := map[int32]*topiclog.Part{}, map[int32]kgo.Offset{}
	for i, p := range parts {
		if p.From < p.To {
			unread[p.Partition] = &parts[i]
			offsets[p.Partition] = kgo.NewOffset().At(p.From)
		}
	}
	var budget kafka.DecodeBudget
	client, err := c.NewClient(ctx, append(kafka.FetchOptions(&budget), kgo.FetchMaxBytes(rereadBytes), kgo.FetchIsolationLevel(isolation),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{topic: offsets}), kgo.ConsumeResetOffset(kgo.NoResetOffset()))...)
	if err != nil {
		return err
	}
	defer client.Close()

	for len(unread) > 0 {
		budget.Renew(client.BufferedFetchBytes())
		fetches := client.PollRecords(ctx, kafka.RecordsPerPoll)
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
				return topiclog.ErrDropped
			case !errors.Is(failed.Err, kafka.ErrOverBudget):
				return c.Explain(failed.Err)
			}
		}
	}
	return nil
}

const logAppendTime = 1

func recordOf(record *kgo.Record, p *topiclog.Part) backend.Record {
	return backend.Record{
		Message:    kafka.Unmarshal(record),
		Origin:     kafka.OriginOf(p.Partition),
		Partition:  p.Partition,
		Position:   record.Offset,
		Finished:   record.Offset < p.Next,
		ByProducer: record.Attrs.TimestampType() != logAppendTime,
	}
}
