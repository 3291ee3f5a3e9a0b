package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/internal/postgres"
	"example.com/millrace/pubsub/backend"
)

// A consumer with the option ConsumerGroup reads under the name of a group that older code had. That code wrote no markers, so
// whatever lies before the group's offsets would be applied again. Such a consumer therefore never falls back on the start
// of the log, and shares no topic with that code. Only Kafka gets the adopted name. The database and the reports keep
// the consumer's own, and the database remembers which group it has adopted, so that an edit of the option is noticed.

// Identity is how a consumer shows itself to Kafka.
type Identity struct{ Group, ClientID, InstanceID string }

// IdentityOf takes the group's own name. In an adopted group, the ids tell one consumer's members from all others.
func (c *Cluster) IdentityOf(group string) Identity {
	id := Identity{Group: group, ClientID: clientID}
	if instance := c.URL.Options.Get("instance_id"); instance != "" {
		id.InstanceID = c.Prefix + instance
	}
	if adopted := c.Adopted[group]; adopted != "" {
		id.Group, id.ClientID = adopted, AdopterID(group)
		if id.InstanceID != "" {
			id.InstanceID += "." + group
		}
	}
	return id
}

// AdopterID is the client id of a consumer's members in a group that it has adopted.
func AdopterID(group string) string { return clientID + "." + group }

// LastAdopted returns the group under which a consumer has last read, or "" for its own.
func (c *Cluster) LastAdopted(ctx context.Context, cluster, topic, group string) (name string, err error) {
	if c.DB == nil {
		return "", nil
	}
	err = c.DB.QueryRowContext(ctx, `SELECT coalesce(max(adopted_group), '') FROM millrace_broker_positions WHERE `+OfGroup,
		cluster, topic, group).Scan(&name)
	if err != nil && !postgres.HasCode(err, "42P01", "42703") { // A check may come before the migration of the table or the column.
		return "", fmt.Errorf("read the consumer's group from the database: %w", err)
	}
	return name, nil
}

// Move is a consumer's change from one group to another.
type Move struct {
	to      Survey
	isFirst bool // It has never read the topic.
}

// CheckAdoption is [backend.Adopter]'s.
func (c *Cluster) CheckAdoption(ctx context.Context, topic, group string) error {
	return c.Admin(ctx, func(client *kgo.Client) error {
		_, err := c.CheckMove(ctx, client, topic, group)
		return err
	})
}

// CheckMove returns nil if the consumer stays in its group, and fails if it would skip or repeat anything.
func (c *Cluster) CheckMove(ctx context.Context, client *kgo.Client, topic, group string) (*Move, error) {
	adopted := c.Adopted[group]
	found, err := Describe(ctx, client, topic)
	switch missing := errors.Is(err, kerr.UnknownTopicOrPartition); {
	case missing && adopted == "":
		return nil, nil
	case missing:
		return nil, noOffsets(adopted, topic)
	case err != nil:
		return nil, err
	}
	last, err := c.LastAdopted(ctx, found.Cluster, topic, group)
	if err != nil || adopted == "" && last == "" {
		return nil, err
	}
	now, err := c.TakeSurvey(ctx, client, topic, group)
	if err != nil {
		return nil, err
	}
	if adopted == last {
		saved, _, err := c.ReadPositions(ctx, topic, group, now.Log)
		if err != nil {
			return nil, err
		}
		// A partition that has been added since is read from its start.
		maps.DeleteFunc(now.Partitions, func(id int32, p Standing) bool { return p.committed >= 0 || saved[id] == 0 })
		return nil, now.checkEachOffset(adopted, topic)
	}

	was, err := c.surveyAs(ctx, client, topic, group, last)
	if err != nil {
		return nil, err
	}
	if !now.HasOffsets() || !now.standsAt(was) {
		return nil, fmt.Errorf("%w: it has read %s in the group %q, and the group %q stands elsewhere. Put the option ConsumerGroup back "+
			"as it was, or stop every replica and copy the offsets with kafka-consumer-groups.sh --reset-offsets --export and --from-file",
			backend.ErrRefused, topic, cmp.Or(last, group), cmp.Or(adopted, group))
	}
	return &Move{to: now, isFirst: last == "" && !was.HasOffsets()}, now.checkEachOffset(cmp.Or(adopted, group), topic)
}

func noOffsets(name, topic string) error {
	return fmt.Errorf("%w: its ConsumerGroup %q does not exist, or has no offsets for the topic %s, and is not read from the start. "+
		"Check both names with kafka-consumer-groups.sh --describe, or give the group offsets with --reset-offsets", backend.ErrRefused, name, topic)
}

// standsAt reports whether a group has each offset that another has.
func (s Survey) standsAt(other Survey) bool {
	for id, p := range other.Partitions {
		if p.committed >= 0 && p.committed != s.Partitions[id].committed {
			return false
		}
	}
	return true
}

// checkEachOffset refuses a partition that has records, and no offset that fits them. Sarama commits none
// for a partition from which it has had nothing, and by default it starts at the newest record.
func (s Survey) checkEachOffset(name, topic string) error {
	for _, id := range slices.Sorted(maps.Keys(s.Partitions)) {
		switch p := s.Partitions[id]; {
		case p.unknown != nil && p.committed < 0:
			return fmt.Errorf("partition %d of %s: %w", id, topic, p.unknown)
		case p.rereads() || p.committed < 0 && p.end > p.Start:
			return fmt.Errorf("%[1]w: the group %[2]q has no offset that fits partition %[3]d of %[4]s, so nothing says whether its "+
				"%[5]d records were handled. Stop the group's members, and run kafka-consumer-groups.sh --group %[2]q --topic %[4]s:%[3]d "+
				"--reset-offsets --execute, with --to-latest to skip them or --to-earliest to read them",
				backend.ErrRefused, name, id, topic, p.end-p.Start)
		}
	}
	return nil
}

// Enter is called before a member joins. It fails until older code has left, and then records a change of group.
func (c *Cluster) Enter(ctx context.Context, topic, group string) error {
	if _, entered := c.entered.Load(group); entered && c.Adopted[group] == "" {
		return nil // Such a consumer can subscribe again while the database is away.
	}
	if err := c.AwaitAlone(ctx, topic, group); err != nil {
		return err
	}
	var change *Move
	err := c.Admin(ctx, func(client *kgo.Client) (err error) {
		change, err = c.CheckMove(ctx, client, topic, group)
		return err
	})
	if err == nil && change != nil && c.DB != nil {
		err = c.recordMove(ctx, topic, group, *change)
	}
	if err == nil {
		c.entered.Store(group, nil)
	}
	return err
}

// recordMove keeps the positions of a replica that was quicker, and may have read on since.
func (c *Cluster) recordMove(ctx context.Context, topic, group string, m Move) error {
	committed := map[int32]int64{}
	for id, p := range m.to.Partitions {
		committed[id] = p.committed
	}
	partitions, positions := asArrays(committed)
	_, err := c.DB.ExecContext(ctx, `
		INSERT INTO millrace_broker_positions (cluster, topic, consumer_group, topic_id, partition, position, adopted_group, adopted_position)
		SELECT $1, $2, $3, $4, partition, position, nullif($7, ''), CASE WHEN $8 THEN position END
		FROM unnest($5::integer[], $6::bigint[]) AS p (partition, position) ORDER BY partition
		ON CONFLICT (cluster, topic, consumer_group, partition) DO UPDATE SET adopted_group = excluded.adopted_group,
			adopted_position = coalesce(millrace_broker_positions.adopted_position, excluded.adopted_position)`,
		m.to.Log.Cluster, topic, group, m.to.Log.Stamp, partitions, positions, c.Adopted[group], m.isFirst)
	if err != nil {
		return fmt.Errorf("record the consumer's group in the database: %w", err)
	}
	return nil
}

// AwaitAlone fails while an adopted group has other programs' members on the topic. Partitions
// would move between those and ours, and each side would repeat what the other had not yet committed.
func (c *Cluster) AwaitAlone(ctx context.Context, topic, group string) error {
	if c.Adopted[group] == "" {
		return nil
	}
	return c.Admin(ctx, func(client *kgo.Client) error { return c.checkAlone(ctx, client, topic, group) })
}

var (
	// ErrNotAlone says that another program reads the topic in the adopted group.
	ErrNotAlone    = errors.New("the consumer waits until that has left the topic")
	errRebalancing = fmt.Errorf("it may read this topic; %w", ErrNotAlone)
)

// checkAlone lets members stay that read only other topics. Kafka does not tell a member's topics during a rebalance.
func (c *Cluster) checkAlone(ctx context.Context, client *kgo.Client, topic, group string) (unsure error) {
	id := c.IdentityOf(group)
	members, err := MembersOf(ctx, client, id.Group)
	if err != nil {
		return err
	}
	for _, m := range members {
		switch joined, ok := m.Join.AsConsumer(); {
		case m.ClientID == id.ClientID:
		case !ok || len(joined.Topics) == 0:
			unsure = fmt.Errorf("the group %q is rebalancing, with the client %q in it: %w", id.Group, m.ClientID, errRebalancing)
		case slices.Contains(joined.Topics, topic):
			return fmt.Errorf("the client %q at %s still reads %s in the group %q; %w", m.ClientID, m.ClientHost, topic, id.Group, ErrNotAlone)
		}
	}
	return unsure
}

// CheckAssignment ends a subscription if older code has come back. If that is not known yet, another assignment will follow.
func (c *Cluster) CheckAssignment(ctx context.Context, client *kgo.Client, topic, group string) error {
	if c.Adopted[group] == "" {
		return nil
	}
	if err := c.checkAlone(ctx, client, topic, group); !errors.Is(err, errRebalancing) {
		return err
	}
	return nil
}

// MembersOf returns none for a group that does not exist.
func MembersOf(ctx context.Context, client *kgo.Client, name string) ([]kadm.DescribedGroupMember, error) {
	groups, err := kadm.NewClient(client).DescribeGroups(ctx, name)
	if err = cmp.Or(err, groups[name].Err); err != nil && !errors.Is(err, kerr.GroupIDNotFound) {
		return nil, fmt.Errorf("the group %s: %w", name, err)
	}
	return groups[name].Members, nil
}
