package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// errPassEnded says that a reader has left its queue on purpose.
var errPassEnded = errors.New("the pass through the queue has ended")

// Consume subscribes once, and returns when that ends.
func (s *Server) Consume(ctx context.Context, topic, group string, out chan<- backend.Delivery) error {
	queue := s.queueOf(group)
	for {
		tookOver, err := s.takeOver(ctx, topic, group, out)
		if err != nil && !errors.Is(err, errNotOurs) {
			return err
		}
		r := &reader{Server: s, topic: topic, group: group, queue: queue, prefetch: s.prefetchFor(out)}
		r.awaitsFormer = !tookOver && err == nil
		go s.remember(ctx, group, tookOver)
		if err := r.read(ctx, out); !errors.Is(err, errPassEnded) {
			return err
		}
		for s.turnIsTaken(ctx, queue) {
			pause.For(ctx, takeoverPoll)
		}
	}
}

// reader moves one queue's messages into a window, over one connection.
type reader struct {
	*Server
	topic, group, queue string
	prefetch            int
	limit               int  // of a pass through a former queue: how many messages that had; otherwise 0
	awaitsFormer        bool // It ends when the former queue's consumers have gone.

	foreign           map[string]bool // by exchange, whether its messages are skipped
	fanout            map[string]bool // by exchange, whether it is known to be one
	received, skipped int
	otherExchange     string // of the last message that was skipped
	lastDelivery      time.Time
	unfinished        atomic.Int64
	formerFreed       atomic.Bool
	skipping          atomic.Pointer[error] // the problem, once a message has been skipped
}

// prefetchFor is the consumer's window, unless the URL asks for less.
func (s *Server) prefetchFor(out chan<- backend.Delivery) int {
	return min(s.prefetch, backend.WindowOf(out))
}

// read ends by closing the connection. Cancelling the consumer would start
// the standby while this one still holds earlier messages.
func (r *reader) read(ctx context.Context, out chan<- backend.Delivery) (err error) {
	conn, err := r.dial(ctx)
	if err != nil {
		return err
	}
	defer hangUp(conn) //nolint:errcheck // what was not acked comes again
	defer func() { err = conn.explainEnd(err) }()
	var channel *amqp.Channel
	var deliveries <-chan amqp.Delivery
	closed := make(chan *amqp.Error, 1)
	err = conn.awaitBriefly(ctx, func() (err error) {
		if channel, err = conn.Channel(); err != nil {
			return err
		}
		channel.NotifyClose(closed)
		if err := channel.Qos(r.prefetch, 0, false); err != nil {
			return err
		}
		deliveries, err = channel.Consume(r.queue, "", false, false, false, false, nil)
		return err
	})
	if err != nil {
		return err
	}

	ctx, stop := context.WithCancelCause(ctx)
	window := backend.NewWindow(ctx, out)
	overflow := newOverflow(window, r.prefetch)
	finished := make(chan ack, r.prefetch)
	var feeding, acking sync.WaitGroup
	feeding.Go(func() { stop(overflow.feed(ctx)) })
	watcher := r.newWatcher(conn, r.topic, r.group)
	feeding.Go(func() {
		watcher.run(ctx, func(ctx context.Context, err error) { r.report(ctx, errors.Join(err, overflow.problem())) })
	})
	acking.Go(func() { sendAcks(channel, finished) })
	defer func() {
		stop(backend.ErrTakenBack)
		feeding.Wait()
		overflow.discard()
		window.Wait()
		close(finished)
		acking.Wait()
	}()

	r.held.Store(r.group, &r.unfinished)
	defer r.held.Delete(r.group)
	r.foreign = map[string]bool{r.topic: false}
	r.fanout = map[string]bool{}
	r.lastDelivery = time.Now()
	ticks := time.Tick(takeoverPoll)
	var tags backend.Tracker
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-ticks:
			if r.shouldLeave(ctx) {
				return errPassEnded
			}
		case delivery, open := <-deliveries:
			if !open && len(closed) > 0 {
				return Explain(<-closed)
			} else if !open {
				return r.explainCancel(ctx)
			}
			watcher.delivered.Store(true)
			a := ack{delivery.DeliveryTag, tags.Start(int64(delivery.DeliveryTag))}
			if ours, err := r.takes(ctx, delivery.Exchange); err != nil {
				return err
			} else if ours {
				onlyRouted, err := r.onlyRouted(ctx, delivery)
				if err != nil {
					return err
				}
				r.unfinished.Add(1)
				overflow.add(backend.Origin{OnlyRouted: onlyRouted}, unmarshal(delivery), func() {
					r.unfinished.Add(-1)
					finished <- a
				})
			}
		}
	}
}

// explainCancel tells the two reasons for which RabbitMQ cancels a consumer. Before 4.3 a timeout closed the channel.
func (r *reader) explainCancel(ctx context.Context) error {
	if exists, _ := r.queueExists(ctx, r.queue); !exists {
		return fmt.Errorf("the broker cancelled the consumer; its queue %s may have been deleted", r.queue)
	}
	return errors.New("the broker cancelled the consumer, as it does when a message is held for too long; " + timeoutAdvice)
}

// Held counts the messages that this process has taken for the group, and not finished.
func (s *Server) Held(group string) int64 {
	if held, ok := s.held.Load(group); ok {
		return held.(*atomic.Int64).Load()
	}
	return 0
}

// report follows each look of the watcher's.
func (r *reader) report(ctx context.Context, problem error) {
	if r.awaitsFormer && r.formerIsFree(ctx, r.group) {
		r.formerFreed.Store(true)
	}
	if skipping := r.skipping.Load(); skipping != nil {
		problem = errors.Join(problem, *skipping)
	}
	r.Report.Problem(r.group, problem)
}

type ack struct {
	tag    uint64
	finish func() (firstUnfinished int64)
}

// sendAcks covers all that finished without a gap with one frame, and acks the
// rest singly, so that a slow message does not keep later ones in the prefetch.
// An ack fails only on a closed channel, which Consume notices.
func sendAcks(channel *amqp.Channel, finished <-chan ack) {
	for first := range finished {
		tags, gap := []uint64{first.tag}, first.finish()
		for len(finished) > 0 {
			next := <-finished
			tags, gap = append(tags, next.tag), next.finish()
		}
		var upTo uint64
		for _, tag := range tags {
			if int64(tag) < gap {
				upTo = max(upTo, tag)
			} else {
				_ = channel.Ack(tag, false)
			}
		}
		if upTo > 0 {
			_ = channel.Ack(upTo, true)
		}
	}
}

func unmarshal(d amqp.Delivery) *message.Message {
	msg := message.NewMessage("", d.Body)
	for name, value := range d.Headers {
		switch value := value.(type) {
		case nil:
			msg.Metadata[name] = ""
		case string:
			msg.Metadata[name] = value
		case []byte:
			msg.Metadata[name] = string(value)
		default:
			msg.Metadata[name] = fmt.Sprint(value)
		}
	}
	msg.UUID = msg.Metadata[event.UUIDHeader]
	delete(msg.Metadata, event.UUIDHeader)
	if d.CorrelationId != "" && msg.Metadata[event.CorrelationID] == "" {
		msg.Metadata[event.CorrelationID] = d.CorrelationId
	}
	if d.ContentType == defaultContentType {
		d.ContentType = ""
	}
	for _, property := range [][2]string{
		{event.TypeProperty, d.Type}, {event.ContentType, d.ContentType}, {event.ContentEncoding, d.ContentEncoding},
	} {
		if name, value := property[0], property[1]; value != "" {
			msg.Metadata[name] = value
		}
	}
	key, apart := msg.Metadata[orderingKeyHeader]
	if !apart {
		key = d.RoutingKey
	}
	delete(msg.Metadata, orderingKeyHeader)
	event.Received(msg, key, d.MessageId, d.Timestamp)
	return msg
}
