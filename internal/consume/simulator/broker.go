package simulator

import (
	"slices"
	"time"

	"example.com/millrace/internal/consume/scheduler"
)

// partition is a part of a Kafka topic, which keeps only an offset, or a RabbitMQ queue, which keeps each ack.
type partition struct {
	log     []*event
	acked   []bool
	session *session // nil while nobody has it
}

// session is one replica's time with a partition. The replica may learn of its end much later than the broker.
type session struct {
	*partition
	replica *replica
	source  scheduler.Source
	resets  int

	next, unacked int
	sending       bool
}

func (w *world) publish(e *event) {
	p := w.partitions[e.partition]
	p.log, p.acked = append(p.log, e), append(p.acked, false)
	if p.session != nil {
		w.deliver(p.session)
	}
}

// passed is how many of the first messages are all acked.
func (p *partition) passed() int {
	if i := slices.Index(p.acked, false); i >= 0 {
		return i
	}
	return len(p.acked)
}

// assign gives the partitions that nobody has to replicas that subscribe.
func (w *world) assign() {
	for _, p := range w.partitions {
		if p.session != nil {
			continue
		}
		first := w.random.IntN(len(w.replicas))
		for i := range w.replicas {
			if r := w.replicas[(first+i)%len(w.replicas)]; r.subscribes && !r.dead && !r.frozenUntil.After(w.now) {
				p.session = &session{partition: p, replica: r, resets: r.resets, next: p.passed()}
				r.sessions = append(r.sessions, p.session)
				if !w.acksOneByOne {
					clear(p.acked[p.session.next:])
				}
				w.deliver(p.session)
				break
			}
		}
	}
}

// takeBack ends a session at the broker. The replica hears of it after a while.
func (w *world) takeBack(s *session, heard time.Duration) {
	if s.session == s {
		s.session = nil
		w.after(w.hop(), w.assign)
	}
	s.replica.after(heard, func() {
		s.replica.sessions = slices.DeleteFunc(s.replica.sessions, func(other *session) bool { return other == s })
		s.replica.step(scheduler.Revoked{Source: &s.source})
	})
}

// deliver sends what the window has room for, in one or more parts.
func (w *world) deliver(s *session) {
	if s.sending || s.session != s || s.next == len(s.log) || s.unacked >= w.window {
		return
	}
	var msgs []*scheduler.Message
	for ; s.next < len(s.log) && s.unacked < w.window && (len(msgs) == 0 || !w.chance(0.1)); s.next++ {
		if position := s.next; !s.acked[position] {
			s.unacked++
			msgs = append(msgs, s.replica.read(s.log[position], s.resets, func(scheduler.Outcome) { w.ack(s, position) }))
		}
	}
	s.sending = true
	s.replica.after(w.hop(), func() {
		s.sending = false
		s.replica.step(scheduler.Arrived{Source: &s.source, Messages: msgs})
		w.deliver(s)
	})
}

func (w *world) ack(s *session, position int) {
	w.after(w.hop(), func() {
		if s.session == s {
			s.acked[position] = true
			s.unacked--
			w.deliver(s)
		}
	})
}
