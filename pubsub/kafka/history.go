package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/pubsub/backend"
)

func (c *cluster) Span(ctx context.Context, topic, group string, since time.Time) (span backend.Span, err error) {
	var s survey
	err = c.admin(ctx, func(client *kgo.Client) (err error) {
		if s, err = c.takeSurvey(ctx, client, topic, group); err == nil {
			span, err = s.span(ctx, kadm.NewClient(client), topic, since)
		}
		return err
	})
	if errors.Is(err, kerr.UnknownTopicOrPartition) && s.partitions == nil {
		err = nil // It holds nothing.
	}
	if err == nil {
		span.Elsewhere, err = c.ReadElsewhere(ctx, topic, group, s.log.cluster)
	}
	return span, err
}

// span ends before any transaction that a producer has left open.
func (s survey) span(ctx context.Context, admin *kadm.Client, topic string, since time.Time) (span backend.Span, err error) {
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

func (c *cluster) Read(ctx context.Context, topic string, parts []backend.Part, each func(backend.Record) error) error {
	unread, offsets := map[int32]*backend.Part{}, map[int32]kgo.Offset{}
	for i, p := range parts {
		if p.From < p.To {
			unread[p.Partition] = &parts[i]
			offsets[p.Partition] = kgo.NewOffset().At(p.From)
		}
	}
	var budget decodeBudget
	client, err := c.newClient(ctx, append(fetchOptions(&budget), kgo.FetchMaxBytes(rereadBytes),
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
			if record.Offset < p.To && !record.Attrs.IsControl() {
				if err := each(recordOf(record, p)); err != nil {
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
				return c.explain(failed.Err)
			}
		}
	}
	return nil
}

func recordOf(record *kgo.Record, p *backend.Part) backend.Record {
	return backend.Record{
		Message:   unmarshal(record),
		Origin:    originOf(p.Partition),
		Partition: p.Partition,
		Position:  record.Offset,
		Finished:  record.Offset < p.Next,
	}
}

// Start commits the group's first offsets. If replicas race, Kafka refuses the later one once the earlier has joined.
func (c *cluster) Start(ctx context.Context, topic, group string, at time.Time) error {
	return c.admin(ctx, func(client *kgo.Client) error {
		admin := kadm.NewClient(client)
		s, err := c.takeSurvey(ctx, client, topic, group)
		if err != nil || s.hasOffsets() {
			return err
		}
		span, err := s.span(ctx, admin, topic, at)
		if err != nil {
			return err
		}
		saved, err := c.savedPositions(ctx, topic, group, s.log)
		if err != nil {
			return err
		}
		var offsets kadm.Offsets
		for _, p := range span.Parts {
			if position, hasRun := saved[p.Partition]; hasRun { // The group is not new, and its offsets have expired.
				p.From = min(p.From, position)
			}
			offsets.Add(kadm.Offset{Topic: topic, Partition: p.Partition, At: p.From, LeaderEpoch: -1, Metadata: s.log.stamp})
		}
		return admin.CommitAllOffsets(ctx, group, offsets)
	})
}
