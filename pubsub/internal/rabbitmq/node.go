package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// A node that has lost the rest of its cluster looks well. It takes logins, sends heartbeats, and says that every queue
// is empty. Only a request that needs the other nodes shows it, by going unanswered: a bind, a subscription or a publish.
// So whichever connection has a request unanswered makes later ones begin at the URL's next host, and
// a connection that would otherwise only listen or read makes such a request now and then.

const (
	// hopAfter is how long a request about topology waits before it is sent to the next host, if there is one.
	hopAfter = 2 * time.Second

	// giveUpAfter is how long a consumer waits for an answer before it leaves its node.
	giveUpAfter = 10 * time.Second

	// confirmInterval is how long a node is believed after it has shown that it reaches its cluster.
	confirmInterval = 15 * time.Second
)

var errUnanswered = errors.New("does not answer; it may be overloaded, or cut off from the rest of its cluster")

// nodes are the URL's hosts.
type nodes struct {
	addresses []string
	preferred atomic.Int64 // the index of the one that is tried first
	states    []nodeState
}

type nodeState struct {
	confirmedAt atomic.Value // of time.Time
	watching    sync.Mutex   // Consumers take turns to confirm the node, so that one request serves them all.
}

// place is the node at which a connection ends.
type place struct {
	nodes *nodes
	index int
}

// passOver makes new connections begin at the next node.
func (p place) passOver() {
	next := (p.index + 1) % len(p.nodes.addresses)
	p.nodes.preferred.CompareAndSwap(int64(p.index), int64(next))
}

// passOverIfLate is for a caller that may have waited in vain until the deadline of ctx.
func (p place) passOverIfLate(ctx context.Context) {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		p.passOver()
	}
}

// Connection knows its node.
type Connection struct {
	*amqp.Connection
	place
	timedOut atomic.Bool // It was cut, because a request had no answer.
}

// explainEnd returns the error with which the connection's user has ended, unless that only follows from a cut.
func (c *Connection) explainEnd(err error) error {
	if c.timedOut.Load() {
		return c.unanswered(context.DeadlineExceeded)
	}
	return err
}

func (c *Connection) unanswered(cause error) error {
	return fmt.Errorf("the node %s %w: %w", c.nodes.addresses[c.index], errUnanswered, cause)
}

// await runs a request. If ctx ends first it cuts the connection, since nothing else interrupts one.
func (c *Connection) await(ctx context.Context, request func() error) error {
	cut := make(chan struct{})
	spare := context.AfterFunc(ctx, func() {
		defer close(cut)
		c.timedOut.Store(errors.Is(ctx.Err(), context.DeadlineExceeded))
		_ = c.CloseDeadline(time.Now()) // It fails, since it does not wait for the node.
	})
	err := request()
	if !spare() {
		<-cut
		err = ctx.Err()
	}
	// RabbitMQ's own wait for the other nodes ends in an internal error.
	if errors.Is(err, context.DeadlineExceeded) || hasCode(err, amqp.InternalError) {
		c.passOver()
		return c.unanswered(err)
	}
	return Explain(err)
}

// awaitBriefly is await for a consumer, whose context has no deadline.
func (c *Connection) awaitBriefly(ctx context.Context, request func() error) error {
	ctx, cancel := context.WithTimeout(ctx, giveUpAfter)
	defer cancel()
	return c.await(ctx, request)
}

// withChannel gives call a new channel, since a refusal closes the one it came on.
func (c *Connection) withChannel(call func(*amqp.Channel) error) error {
	channel, err := c.Channel()
	if err != nil {
		return err
	}
	defer channel.Close()
	return call(channel)
}

// isRabbitMQ is false for another server that speaks its protocol, such as LavinMQ.
func (c *Connection) isRabbitMQ() bool { return c.Properties["product"] == "RabbitMQ" }

// confirmNode returns once the node has shown that it reaches its cluster, or has lately. It asks to remove a binding
// that does not exist, which changes nothing, but which RabbitMQ puts to a majority of the nodes. A user who
// may not bind the queue cannot ask. Other servers are not asked, since they may ignore the key on a fanout.
func (c *Connection) confirmNode(exchange, queue string) error {
	confirmedAt := &c.nodes.states[c.index].confirmedAt
	if last, _ := confirmedAt.Load().(time.Time); time.Since(last) < confirmInterval || !c.isRabbitMQ() {
		return nil
	}
	err := c.withChannel(func(ch *amqp.Channel) error { return ch.QueueUnbind(queue, "millrace.never-bound", exchange, nil) })
	if err != nil && !hasCode(err, amqp.AccessRefused) && !hasCode(err, amqp.NotFound) {
		return err
	}
	confirmedAt.Store(time.Now())
	return nil
}
