package subscriber

import (
	"context"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// inOrder hands a router many messages at once, but each key's one after another.
// Watermill's subscribers deliver one for each partition or queue, and its router keeps no order at all.
type inOrder struct {
	out        chan *message.Message
	delivering sync.WaitGroup

	mu   sync.Mutex
	last map[line]chan struct{} // is closed when the last message of the line is done
}

// line is the messages of one key in one session with the broker. When that ends they all come again.
type line struct {
	session context.Context
	key     string
}

func (o *inOrder) add(d backend.Delivery) {
	l := line{d.Message.Context(), d.Message.Metadata[event.Key]}
	done := make(chan struct{})
	o.mu.Lock()
	defer o.mu.Unlock()
	ahead := o.last[l]
	o.last[l] = done
	o.delivering.Go(func() {
		defer close(done)
		if ahead != nil && l.key != "" {
			<-ahead
		}
		if d.BeforeStart || o.deliver(l.session, d.Message) {
			d.Ack()
		}
		o.mu.Lock()
		defer o.mu.Unlock()
		if o.last[l] == done {
			delete(o.last, l)
		}
	})
}

// deliver sends a message again after a nack, since requeueing would reorder its key.
func (o *inOrder) deliver(session context.Context, msg *message.Message) (acked bool) {
	ctx, cancel := context.WithCancel(session)
	defer cancel()
	for out := o.out; ctx.Err() == nil; {
		if out != nil {
			msg.SetContext(ctx)
		}
		select {
		case out <- msg:
			out = nil
		case <-msg.Acked():
			return true
		case <-msg.Nacked():
			msg, out = msg.Copy(), o.out
			pause.For(ctx, 50*time.Millisecond)
		case <-ctx.Done():
		}
	}
	return false
}
