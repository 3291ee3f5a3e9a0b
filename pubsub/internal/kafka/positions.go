package kafka

import (
	"context"
	"fmt"
	"maps"

	"github.com/lib/pq"

	"example.com/millrace/internal/postgres"
)

// Kafka forgets an idle group's offsets, by default sooner than it deletes the records, and forgets them
// with their topic. So a copy is kept in the database. The copy only says what was lost, and never where
// to read: that is for Kafka's own offsets, which an operator may move or delete.

// OfGroup selects a group's rows.
const OfGroup = `cluster = $1 AND topic = $2 AND consumer_group = $3`

// ReadPositions returns the copy, by partition. It leaves out what is of an earlier topic of this name, and says whether there is any.
func (c *Cluster) ReadPositions(ctx context.Context, topic, group string, of LogID) (saved map[int32]int64, earlier bool, err error) {
	if c.DB == nil {
		return nil, false, nil
	}
	type row struct {
		partition int32
		position  int64
		earlier   bool
	}
	rows, err := postgres.Select(ctx, c.DB, func(r *row) []any { return []any{&r.partition, &r.position, &r.earlier} },
		`SELECT partition, position, topic_id <> $4 FROM millrace_broker_positions WHERE `+OfGroup, of.Cluster, topic, group, of.Stamp)
	if err != nil {
		return nil, false, fmt.Errorf("read the group's position from the database: %w", err)
	}
	saved = map[int32]int64{}
	for _, r := range rows {
		if r.earlier {
			earlier = true
		} else if r.position >= 0 {
			saved[r.partition] = r.position
		}
	}
	return saved, earlier, nil
}

// savedPositions returns the copy, by partition. If the copy is of an earlier topic of this name, that is
// reported as a loss, by the one replica that replaces it.
func (c *Cluster) savedPositions(ctx context.Context, topic, group string, of LogID) (map[int32]int64, error) {
	ctx, cancel := context.WithTimeout(ctx, AnswerTimeout)
	defer cancel()
	saved, earlier, err := c.ReadPositions(ctx, topic, group, of)
	if !earlier {
		return saved, err
	}
	result, err := c.DB.ExecContext(ctx,
		`UPDATE millrace_broker_positions SET topic_id = $4, position = -1, adopted_position = NULL WHERE `+OfGroup+` AND topic_id <> $4`,
		of.Cluster, topic, group, of.Stamp)
	if err != nil {
		return nil, fmt.Errorf("reset the group's position in the database: %w", err)
	}
	if replaced, _ := result.RowsAffected(); replaced > 0 {
		c.Report.Lost(group, 1, "the topic "+topic+" was deleted, with whatever was unread in it")
	}
	return saved, nil
}

// savePositions writes the copy if it has changed. What fails is tried again the next time.
func (m *member) savePositions(ctx context.Context, a *assignment) {
	if m.DB == nil || a == nil {
		return
	}
	a.saving.Lock()
	defer a.saving.Unlock()
	a.mu.Lock()
	of := a.log
	committed := map[int32]int64{}
	for id, p := range a.partitions {
		committed[id] = p.committed.Load()
	}
	a.mu.Unlock()
	if maps.Equal(committed, a.saved) {
		return
	}

	partitions, positions := asArrays(committed)
	ctx, cancel := context.WithTimeout(ctx, saveInterval)
	defer cancel()
	_, err := m.DB.ExecContext(ctx, `
		INSERT INTO millrace_broker_positions (cluster, topic, consumer_group, topic_id, partition, position)
		SELECT $1, $2, $3, $4, * FROM unnest($5::integer[], $6::bigint[])
		ON CONFLICT (cluster, topic, consumer_group, partition)
		DO UPDATE SET topic_id = excluded.topic_id, position = excluded.position WHERE excluded.position >= 0`,
		of.Cluster, m.topic, m.group, of.Stamp, partitions, positions)
	if err == nil {
		a.saved = committed
	}
}

func asArrays(committed map[int32]int64) (partitions pq.Int32Array, positions pq.Int64Array) {
	for id, position := range committed {
		partitions = append(partitions, id)
		positions = append(positions, position)
	}
	return partitions, positions
}
