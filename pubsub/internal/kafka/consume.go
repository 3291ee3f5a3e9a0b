package kafka

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

const (
	// CommitInterval is what Azure Event Hubs allows.
	CommitInterval = 250 * time.Millisecond

	saveInterval = time.Second

	// RecordsPerPoll is how many are taken from the client at once.
	RecordsPerPoll = 500
)

// member is this replica's place in a group.
type member struct {
	*Cluster
	ctx          context.Context // ends with the subscription
	topic, group string
	out          chan<- backend.Delivery
	client       *kgo.Client
	connected    chan struct{} // is closed once client is set
	budget       DecodeBudget

	committing sync.Mutex // keeps a late commit from following a later one
	mu         sync.Mutex
	assignment *assignment // nil during a rebalance
}

// Consume subscribes once, and returns when that ends.
func (c *Cluster) Consume(ctx context.Context, topic, group string, out chan<- backend.Delivery) error {
	if err := c.Enter(ctx, topic, group); err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	m := &member{Cluster: c, ctx: ctx, topic: topic, group: group, out: out, connected: make(chan struct{})}

	// The client outlives ctx, so that it can commit and leave the group.
	clientCtx, hangUp := context.WithCancel(context.WithoutCancel(ctx))
	defer hangUp()
	client, err := c.NewClient(ctx, append(m.consumerOptions(), kgo.WithContext(clientCtx))...)
	if err != nil {
		return err
	}
	m.client = client
	close(m.connected)

	failed := make(chan error, 2)
	var running sync.WaitGroup
	running.Go(func() { failed <- m.poll() })
	running.Go(func() { failed <- m.watch() })
	running.Go(func() {
		for pause.For(ctx, CommitInterval) {
			m.commit(ctx)
		}
	})
	running.Go(func() {
		for pause.For(ctx, saveInterval) {
			m.savePositions(ctx, m.current())
		}
	})
	err = <-failed
	stop(backend.ErrTakenBack)
	running.Wait()

	defer time.AfterFunc(AnswerTimeout, hangUp).Stop()
	client.AllowRebalance()
	m.revoke(clientCtx, client, nil)
	client.Close()
	return c.Explain(err)
}

// FetchOptions are those of any client that reads.
func FetchOptions(budget *DecodeBudget) []kgo.Opt {
	return []kgo.Opt{
		kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.KeepControlRecords(), // The offset must pass them too, or the backlog would never reach zero.
		kgo.FetchMaxWait(250 * time.Millisecond),
		kgo.FetchMaxBytes(fetchBytes),
		kgo.WithDecompressor(budget),
	}
}

func (m *member) consumerOptions() []kgo.Opt {
	id := m.IdentityOf(m.group)
	oldest := kgo.NewOffset().AtStart()
	options := append(FetchOptions(&m.budget),
		kgo.ConsumeTopics(m.topic),
		kgo.ConsumeResetOffset(oldest),

		kgo.ConsumerGroup(id.Group),
		kgo.ClientID(id.ClientID),
		// A group uses one that all of its members offer, and older code may be among them.
		kgo.Balancers(kgo.RangeBalancer(), kgo.RoundRobinBalancer(), kgo.StickyBalancer()),
		kgo.SessionTimeout(m.Timeouts.Session),
		kgo.RebalanceTimeout(m.Timeouts.Session),
		kgo.HeartbeatInterval(m.Timeouts.Heartbeat),
		kgo.DisableAutoCommit(),
		kgo.BlockRebalanceOnPoll(),
		kgo.OnPartitionsAssigned(m.assign),
		kgo.AdjustFetchOffsetsFn(m.place),
		kgo.OnPartitionsRevoked(m.revoke),
		kgo.OnPartitionsLost(m.revoke),
	)
	if id.InstanceID != "" {
		options = append(options, kgo.InstanceID(id.InstanceID))
	}
	return options
}

// poll moves records into the window until the subscription ends or fails. The records belong to the
// assignment in which they were polled. A rebalance may end that while they wait for room, and drops them.
func (m *member) poll() error {
	for m.ctx.Err() == nil {
		m.budget.Renew(m.client.BufferedFetchBytes())
		fetches := m.client.PollRecords(m.ctx, RecordsPerPoll)
		a := m.current()
		m.client.AllowRebalance()
		var err error
		fetches.EachPartition(func(p kgo.FetchTopicPartition) { err = errors.Join(err, m.take(a, p.FetchPartition)) })
		if err != nil {
			return err
		}
	}
	return m.ctx.Err()
}

func (m *member) take(a *assignment, fetched kgo.FetchPartition) error {
	truncated, _ := errors.AsType[*kgo.ErrDataLoss](fetched.Err)
	if fetched.Err != nil && truncated == nil && !errors.Is(fetched.Err, ErrOverBudget) {
		return fetched.Err
	}
	if a == nil {
		return nil
	}
	a.adding.Lock()
	defer a.adding.Unlock()
	if truncated != nil {
		m.Log.Warn("the log was truncated, and is read again from there",
			"group", m.group, "partition", fetched.Partition, "offset", truncated.ResetTo)
		a.restart(fetched.Partition, truncated.ResetTo)
	}
	if len(fetched.Records) == 0 {
		return nil
	}

	first := fetched.Records[0].Offset
	p := a.progressOf(fetched.Partition)
	if p == nil || first < p.next {
		p = a.restart(fetched.Partition, first)
	}
	m.reportGap(fetched.Partition, p.next, min(first, fetched.LogStartOffset))
	origin := OriginOf(fetched.Partition)
	for _, record := range fetched.Records {
		if !a.window.AwaitRoom() {
			break
		}
		if finish := p.start(record); record.Attrs.IsControl() {
			finish()
		} else {
			a.window.AddFrom(origin, Unmarshal(record), finish)
		}
	}
	return nil
}

// OriginOf names a partition.
func OriginOf(partition int32) backend.Origin {
	return backend.Origin{Partition: fmt.Sprint("partition ", partition)}
}

// reportGap reports the records between the next one to read and the oldest that the log still has.
func (m *member) reportGap(partition int32, next, logStart int64) {
	if logStart > next {
		m.Report.Lost(m.group, logStart-next, fmt.Sprintf(
			"offsets %d to %d of partition %d of %s were deleted before they were read, as retention does",
			next, logStart-1, partition, m.topic))
	}
}

// Unmarshal copies the body, since a slow message would otherwise keep its whole fetch in memory.
func Unmarshal(record *kgo.Record) *message.Message {
	msg := message.NewMessage("", bytes.Clone(record.Value))
	for _, header := range record.Headers {
		msg.Metadata[header.Key] = string(header.Value)
	}
	msg.UUID = msg.Metadata[event.UUIDHeader]
	delete(msg.Metadata, event.UUIDHeader)
	event.Received(msg, string(record.Key), "", record.Timestamp)
	return msg
}
