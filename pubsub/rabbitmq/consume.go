package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// One short of a full window, so that a full prefetch does not stop the reading of heartbeats.
const prefetch = backend.WindowMessages - 1

// Consume ends by closing the connection. Cancelling the consumer would start
// the standby while this one still holds earlier messages.
func (s *server) Consume(ctx context.Context, _, group string, out chan<- *message.Message) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	window := backend.NewWindow(ctx, out)
	conn, err := s.dial(ctx, func(socket net.Conn) net.Conn { return throttled{socket, window} })
	if err != nil {
		return err
	}
	defer hangUp(conn) //nolint:errcheck // what was not acked comes again

	channel, err := conn.Channel()
	if err != nil {
		return err
	}
	if err := channel.Qos(prefetch, 0, false); err != nil {
		return err
	}
	closed := channel.NotifyClose(make(chan *amqp.Error, 1))
	deliveries, err := channel.Consume(group, "", false, false, false, false, nil)
	if err != nil {
		return explain(err)
	}

	finished, flushed := make(chan ack, prefetch), make(chan struct{})
	go func() {
		defer close(flushed)
		sendAcks(channel, finished)
	}()
	defer func() {
		cancel()
		window.Wait()
		close(finished)
		<-flushed
	}()

	var tags backend.Tracker
	for {
		select {
		case <-ctx.Done():
			return nil
		case delivery, open := <-deliveries:
			if !open && len(closed) > 0 {
				return <-closed
			} else if !open {
				return errors.New("the broker cancelled the consumer")
			}
			a := ack{delivery.DeliveryTag, tags.Start(int64(delivery.DeliveryTag))}
			window.Add(unmarshal(delivery), func() { finished <- a })
		}
	}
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
	msg.UUID = msg.Metadata[wamqp.DefaultMessageUUIDHeaderKey]
	delete(msg.Metadata, wamqp.DefaultMessageUUIDHeaderKey)
	event.Received(msg, d.RoutingKey, d.MessageId, d.Timestamp)
	return msg
}

// throttled stops reading while the window is full of bytes. Prefetch counts
// only messages, and the client buffers whatever it reads.
type throttled struct {
	net.Conn
	window *backend.Window
}

func (t throttled) Read(p []byte) (int, error) {
	started := time.Now()
	if t.window.AwaitRoom() && time.Since(started) > time.Second {
		_ = t.SetReadDeadline(time.Now().Add(3 * heartbeat)) // the silence was ours
	}
	return t.Conn.Read(p)
}
