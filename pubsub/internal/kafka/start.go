package kafka

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/pubsub/backend"
)

// Start commits the group's first offsets. If replicas race, Kafka refuses the later one once the earlier has joined.
func (c *Cluster) Start(ctx context.Context, topic, group string, at time.Time) (notBefore time.Time, err error) {
	var s Survey
	err = c.Admin(ctx, func(client *kgo.Client) (err error) {
		if s, err = c.TakeSurvey(ctx, client, topic, group); err != nil || s.HasOffsets() {
			return err
		}
		return c.commitStart(ctx, kadm.NewClient(client), s, topic, group, at)
	})
	if err != nil || c.DB == nil {
		return notBefore, err
	}
	var startedAt sql.NullTime
	err = c.DB.QueryRowContext(ctx, `SELECT min(started_at) FROM millrace_broker_positions WHERE `+OfGroup, s.Log.Cluster, topic, group).Scan(&startedAt)
	return startedAt.Time, err
}

// commitStart puts a group at the first record of each partition that is dated at or after the time.
// One that has run before, and whose offsets have expired, goes back to where the database last saw it.
func (c *Cluster) commitStart(ctx context.Context, admin *kadm.Client, s Survey, topic, group string, at time.Time) error {
	saved, err := c.savedPositions(ctx, topic, group, s.Log)
	if err != nil {
		return err
	}
	isNew := len(saved) == 0
	if isNew && at.After(time.Now()) {
		return backend.ErrNotYet
	}
	firsts, err := s.FirstsSince(ctx, admin, topic, at)
	if err != nil {
		return err
	}
	if isNew && c.DB != nil {
		_, err := c.DB.ExecContext(ctx, `
			INSERT INTO millrace_broker_positions (cluster, topic, consumer_group, topic_id, partition, position, started_at)
			VALUES ($1, $2, $3, $4, 0, -1, $5)
			ON CONFLICT (cluster, topic, consumer_group, partition) DO UPDATE SET started_at = $5`,
			s.Log.Cluster, topic, group, s.Log.Stamp, at)
		if err != nil {
			return err
		}
	}
	var offsets kadm.Offsets
	for id, first := range firsts {
		if position, hasRun := saved[id]; hasRun {
			first.Offset = min(first.Offset, position)
		}
		offsets.Add(kadm.Offset{Topic: topic, Partition: id, At: first.Offset, LeaderEpoch: -1, Metadata: s.Log.Stamp})
	}
	return admin.CommitAllOffsets(ctx, group, offsets)
}

// FirstsSince returns each partition's first record that is dated at or after a time, or else its end. The zero time stands for any.
func (s Survey) FirstsSince(ctx context.Context, admin *kadm.Client, topic string, since time.Time) (map[int32]kadm.ListedOffset, error) {
	listed, listErr := admin.ListOffsetsAfterMilli(ctx, max(since.UnixMilli(), 0), topic)
	firsts := map[int32]kadm.ListedOffset{}
	for id, p := range s.Partitions {
		first := listed[topic][id]
		if err := cmp.Or(listErr, p.unknown, first.Err); err != nil {
			return nil, fmt.Errorf("partition %d of %s: %w", id, topic, err)
		}
		switch {
		case since.IsZero(): // Some records have no date.
			first.Offset = p.Start
		case first.Timestamp < 0: // None was that late. The client has then asked for the end, which may have moved meanwhile.
			first.Offset = p.end
		}
		firsts[id] = first
	}
	return firsts, nil
}
