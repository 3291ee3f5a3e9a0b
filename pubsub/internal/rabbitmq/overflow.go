package rabbitmq

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/backend"
)

// A whole prefetch of bodies up to this size fits in a second window's worth of memory.
const smallBody = backend.WindowBytes / backend.WindowMessages

// overflow holds, in order, the deliveries that the window has no room for yet.
//
// Prefetch counts messages and not bytes, and RabbitMQ drops a connection that
// stops reading. So large bodies wait in temporary files. Nothing is lost with
// those files, since their messages are not acked.
type overflow struct {
	window  *backend.Window
	waiting chan held
	count   atomic.Int64 // of those waiting, with the one that feed has in hand
	diskErr atomic.Pointer[error]
}

type held struct {
	origin backend.Origin
	msg    *message.Message
	acked  func()
	file   *os.File // holds the body, if set
	size   int
}

func newOverflow(window *backend.Window, prefetch int) *overflow {
	return &overflow{window: window, waiting: make(chan held, prefetch)}
}

// add never blocks.
func (o *overflow) add(origin backend.Origin, msg *message.Message, acked func()) {
	if o.count.Load() == 0 && !o.window.Full() {
		o.window.AddFrom(origin, msg, acked)
		return
	}
	h := held{origin: origin, msg: msg, acked: acked, size: len(msg.Payload)}
	if h.size > smallBody {
		err := h.moveToDisk()
		o.diskErr.Store(&err)
	}
	o.count.Add(1)
	o.waiting <- h
}

// feed moves messages into the window as it gets room, until ctx ends.
func (o *overflow) feed(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case h := <-o.waiting:
			if !o.window.AwaitRoom() {
				h.removeFile()
				return nil
			}
			if err := h.moveToMemory(); err != nil {
				return fmt.Errorf("read a waiting message back: %w", err)
			}
			o.window.AddFrom(h.origin, h.msg, h.acked)
			o.count.Add(-1)
		}
	}
}

func (o *overflow) discard() {
	for len(o.waiting) > 0 {
		h := <-o.waiting
		h.removeFile()
	}
}

// problem says so while waiting bodies stay in memory because they cannot be written.
func (o *overflow) problem() error {
	if err := o.diskErr.Load(); err != nil && *err != nil && o.count.Load() > 0 {
		return fmt.Errorf("large messages wait in memory: %w; make TMPDIR writable, or lower ?prefetch=", *err)
	}
	return nil
}

func (h *held) moveToDisk() error {
	file, err := os.CreateTemp("", "millrace-waiting-")
	if err != nil {
		return err
	}
	_ = os.Remove(file.Name()) // Where an open file can lose its name, even a crash leaves nothing behind.
	h.file = file
	if _, err := file.Write(h.msg.Payload); err != nil {
		h.removeFile()
		return err
	}
	h.msg.Payload = nil
	return nil
}

func (h *held) moveToMemory() error {
	if h.file == nil {
		return nil
	}
	defer h.removeFile()
	h.msg.Payload = make([]byte, h.size)
	_, err := h.file.ReadAt(h.msg.Payload, 0)
	return err
}

func (h *held) removeFile() {
	if h.file != nil {
		h.file.Close()
		_ = os.Remove(h.file.Name()) // Windows removes a file only once it is closed.
		h.file = nil
	}
}
