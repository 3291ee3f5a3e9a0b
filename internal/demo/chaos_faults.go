package demo

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/millrace/internal/embedded"
	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/manage"
)

// chaosFault is one kind of fault. Its weight says how often it is chosen.
type chaosFault struct {
	kind   string
	weight int
	cause  func(context.Context) error
}

// errNotNow is the error of a fault that would lose messages whatever the service did.
var errNotNow = errors.New("not now")

// replicaFaults strike at the replicas, and at their connections.
func (c *chaos) replicaFaults() []chaosFault {
	faults := []chaosFault{
		{"SIGKILL", 30, c.onReplica(c.kill)},
		{"SIGSTOP", 15, c.onReplica(c.freeze)},
		{"cut database connections", 12, onProxies((*embedded.Proxy).Cut, c.databases...)},
		{"silent database connections", 3, onProxies((*embedded.Proxy).Silence, c.databases...)},
	}
	if len(c.brokers) == 0 {
		return faults
	}
	broker := c.brokers[c.random.IntN(len(c.brokers))]
	return append(faults,
		chaosFault{"cut broker connections", 12, onProxies((*embedded.Proxy).Cut, broker)},
		chaosFault{"silent broker connections", 3, onProxies((*embedded.Proxy).Silence, broker)})
}

func onProxies(do func(*embedded.Proxy), targets ...target) func(context.Context) error {
	return func(context.Context) error {
		for _, t := range targets {
			do(t.proxy)
		}
		return nil
	}
}

func (c *chaos) databaseFaults() []chaosFault {
	if c.on.cluster != nil {
		return c.citusFaults()
	}
	return []chaosFault{
		{"database crash", 4, c.primary.server.Restart},
		{"database failover", 3, c.failOver},
		{"database failover with commits waiting", 3, c.failOverWithCommitsWaiting},
	}
}

// serverFaults take seconds each, so the others go on meanwhile.
func (c *chaos) serverFaults() []chaosFault {
	faults := c.databaseFaults()
	if len(c.brokers) > 0 || c.on.settings.BrokerURL == "sql://" {
		faults = append(faults, chaosFault{"deleted topic", 1, c.deleteTopic})
	}
	switch {
	case len(c.brokers) == 0:
		return faults
	case len(c.brokers) > 1:
		return append(faults, chaosFault{"death of a partition's leader", 4, c.killLeader})
	case !c.on.isKafka():
		faults = append(faults,
			chaosFault{"deleted exchange", 2, c.deleteExchange("orders")},
			chaosFault{"deleted exchange", 1, c.deleteExchange("payments")})
	}
	return append(faults, chaosFault{"broker crash", 4, c.crashBroker})
}

// strikeUntil causes one fault after another, with a pause before each. It does not wait for a recovery.
func (c *chaos) strikeUntil(ctx context.Context, end time.Time, pace time.Duration, random *rand.Rand, faults func() []chaosFault) error {
	for {
		wait := min(time.Duration(random.Int64N(int64(2*pace))), time.Until(end))
		if !pause.For(ctx, wait) || !time.Now().Before(end) {
			return context.Cause(ctx)
		}
		var lots []chaosFault
		for _, f := range faults() {
			lots = append(lots, slices.Repeat([]chaosFault{f}, f.weight)...)
		}
		f := lots[random.IntN(len(lots))]
		if err := f.cause(ctx); errors.Is(err, errNotNow) {
			continue
		} else if err != nil {
			return err
		}
		progress("%s %s", time.Now().Format(time.TimeOnly), f.kind)
		c.counting.Lock()
		c.fired[f.kind]++
		c.counting.Unlock()
	}
}

// onReplica strikes at any replica that a deploy is not stopping just now.
func (c *chaos) onReplica(strike func(*replica) error) func(context.Context) error {
	return func(context.Context) error {
		r := &c.replicas[c.random.IntN(len(c.replicas))]
		if !r.mu.TryLock() {
			return errNotNow
		}
		defer r.mu.Unlock()
		if err := r.checkAlive(); err != nil {
			return err
		}
		return strike(r)
	}
}

func (c *chaos) kill(r *replica) error {
	r.process.kill()
	return c.respawn(r)
}

// freeze stops a replica for anything from half a second to longer than any timeout.
func (c *chaos) freeze(r *replica) error {
	frozen := r.process.cmd.Process
	time.AfterFunc(500*time.Millisecond<<c.random.IntN(7), func() {
		_ = embedded.Freeze(frozen, false) // It may have been killed since.
	})
	return embedded.Freeze(frozen, true)
}

func (c *chaos) respawn(r *replica) error {
	p, err := spawn(r.job, func(*child, step) func() bool { return nil })
	if err != nil {
		return err
	}
	r.process = p
	c.counting.Lock()
	defer c.counting.Unlock()
	c.stage.processes = append(c.stage.processes, p)
	return nil
}

// checkAlive fails if the replica has ended by itself.
func (r *replica) checkAlive() error {
	if r.process.gone() {
		return r.process.failure()
	}
	return nil
}

// failOver promotes the standby, and makes the old primary its standby. The replicas are not told.
func (c *chaos) failOver(ctx context.Context) error {
	c.primary.server.Crash()
	c.primary, c.standby = c.standby, c.primary
	if err := c.primary.server.Promote(ctx); err != nil {
		return err
	}
	return c.standby.server.Follow(ctx, c.primary.server)
}

// failOverWithCommitsWaiting throws away commits that the standby never got. The primary restarts
// first, which lets the replicas see those commits, and take their messages for duplicates.
func (c *chaos) failOverWithCommitsWaiting(ctx context.Context) error {
	c.standby.server.Crash()
	pause.For(ctx, time.Second)
	if err := c.primary.server.Restart(ctx); err != nil {
		return err
	}
	pause.For(ctx, time.Second)
	c.primary.server.Crash()
	if err := c.standby.server.Restart(ctx); err != nil {
		return err
	}
	return c.failOver(ctx)
}

func (c *chaos) crashBroker(ctx context.Context) error {
	// RabbitMQ 3.10 may not recover a queue that it has only just created.
	if !c.on.isKafka() && time.Since(c.queuesMadeAt) < 15*time.Second {
		return errNotNow
	}
	return c.brokers[0].server.Restart(ctx)
}

// killLeader kills the Kafka node that leads a partition of orders, and starts it again.
func (c *chaos) killLeader(ctx context.Context) error {
	var hosts []string
	for _, b := range c.brokers {
		hosts = append(hosts, b.proxy.Addr())
	}
	admin, err := kadm.NewOptClient(kgo.SeedBrokers(hosts...))
	if err != nil {
		return err
	}
	defer admin.Close()
	topic := c.stage.job.Settings.TopicPrefix + "orders"
	topics, err := admin.ListTopics(ctx, topic)
	partition, found := topics[topic].Partitions[0]
	if err != nil || !found || partition.Leader < 0 {
		return errNotNow
	}
	return c.brokers[partition.Leader].server.Restart(ctx)
}

// deleteExchange takes an exchange and its bindings away from under the relay and the consumers.
func (c *chaos) deleteExchange(topic string) func(context.Context) error {
	return func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		if manage.Of(c.stage.broker).Delete(ctx, topic) != nil {
			return errNotNow
		}
		return nil
	}
}

// deleteTopic deletes the checkouts' topic and its queue from under the consumers. It first stops
// the producer and lets them catch up, since nothing could bring back what the topic still held.
func (c *chaos) deleteTopic(ctx context.Context) error {
	c.producing.Lock()
	defer c.producing.Unlock()
	for deadline := time.Now().Add(15 * time.Second); !c.allProducedAreOrdered(ctx); {
		c.replayBadBuilds(ctx)
		if time.Now().After(deadline) || !pause.For(ctx, 500*time.Millisecond) {
			return errNotNow
		}
	}
	for ctx.Err() == nil {
		err := manage.Of(c.stage.broker).Delete(ctx, "checkouts", c.stage.job.Settings.ServiceName+".orders.place")
		if err == nil || errors.Is(err, kerr.UnknownTopicOrPartition) {
			break
		}
		pause.For(ctx, 500*time.Millisecond)
	}
	c.queuesMadeAt = time.Now()
	pause.For(ctx, 3*time.Second) // A Kafka node takes records for a deleted topic until it has heard.
	return context.Cause(ctx)
}
