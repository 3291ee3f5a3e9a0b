package backend

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/internal/pause"
)

// A courier is a goroutine that delivers a window's messages, one after another. Each message
// in flight also has a goroutine in the router, and thousands of those would cost more than they gain.
const (
	maxCouriers = 800

	// A courier that waits this long for an ack is replaced, so slow messages hold up no others.
	heldUpAfter = time.Second
)

// hire starts a courier if there is work and room for one. The caller holds mu.
func (w *Window) hire() {
	if len(w.ready) == 0 || w.couriers == maxCouriers {
		return
	}
	w.couriers++
	first := w.takeReady()
	w.running.Go(func() { w.carry(first) })
}

func (w *Window) takeReady() entry {
	e := w.ready[0]
	w.ready[0] = entry{}
	w.ready = w.ready[1:]
	return e
}

func (w *Window) carry(e entry) {
	heldUp := time.AfterFunc(heldUpAfter, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.couriers--
		if w.ctx.Err() == nil {
			w.hire()
		}
	})
	defer heldUp.Stop()
	for more := true; more && w.deliver(e.msg, e.Arrival); {
		e.acked()
		e, more = w.next(e, heldUp)
	}
}

// next makes the key's next message ready, and returns the courier's next message.
func (w *Window) next(finished entry, heldUp *time.Timer) (_ entry, more bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.messages--
	w.bytes -= finished.size
	w.room.Broadcast()
	if queue := w.behind[finished.Key]; len(queue) == 0 {
		delete(w.behind, finished.Key)
	} else {
		w.ready = append(w.ready, queue[0])
		queue[0] = entry{}
		w.behind[finished.Key] = queue[1:]
	}

	switch replaced := !heldUp.Stop(); {
	case replaced:
		w.hire()
	case len(w.ready) == 0:
		w.couriers--
	default:
		heldUp.Reset(heldUpAfter)
		return w.takeReady(), true
	}
	return entry{}, false
}

// deliver resends after a nack from here: requeueing would reorder the key.
func (w *Window) deliver(msg *message.Message, arrival Arrival) (acked bool) {
	if isAcked(msg) {
		return true
	}
	ctx, cancel := context.WithCancel(context.WithValue(w.ctx, arrivalKey{}, arrival))
	defer cancel()
	for ctx.Err() == nil {
		msg.SetContext(ctx)
		select {
		case w.out <- msg:
		case <-ctx.Done():
			return false
		}
		select {
		case <-msg.Acked():
			return true
		case <-msg.Nacked():
			msg = msg.Copy()
			pause.For(ctx, 50*time.Millisecond)
		case <-ctx.Done():
		}
	}
	return isAcked(msg)
}

func isAcked(msg *message.Message) bool {
	select {
	case <-msg.Acked():
		return true
	default:
		return false
	}
}
