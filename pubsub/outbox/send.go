package outbox

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/event"
)

// No send starts later than this into a round, so the turn is short.
const roundTime = time.Second

// runSender is a [Sender] that can keep a key's order within one call, as [backend.RunProducer] describes.
type runSender interface {
	SendRun(ctx context.Context, topic string, msgs []*message.Message) error
}

type pending struct {
	id  int64
	msg *message.Message
}

// sending is one round's rows on their way to the broker.
type sending struct {
	topic string
	left  []pending // in order

	confirmed []int64
	failed    map[string][]int64 // by cause
	err       error              // the first
}

// send never lets a row overtake an unconfirmed one of its key. It begins with a wave, which shows that the broker
// takes each key. The rest go in runs while those succeed. After that, waves find the row that is refused.
func (r *Relay) send(ctx context.Context, topic string, rows []row) *sending {
	s := &sending{topic: topic, failed: map[string][]int64{}}
	for _, row := range rows {
		s.left = append(s.left, pending{row.id, Unpack(topic, row.headers, row.payload)})
	}
	started := time.Now()
	s.wave(ctx, r.sender)
	runs, inRuns := r.sender.(runSender)
	for len(s.left) > 0 && time.Since(started) < roundTime {
		inRuns = inRuns && s.run(ctx, runs)
		if !inRuns {
			s.wave(ctx, r.sender)
		}
	}
	return s
}

// wave sends each key's first row. A key whose row fails is left out of the rest of the round.
func (s *sending) wave(ctx context.Context, sender Sender) {
	var first, later []pending
	seen := map[string]bool{}
	for _, p := range s.left {
		if key := p.msg.Metadata[event.Key]; key != "" && seen[key] {
			later = append(later, p)
		} else {
			seen[key] = true
			first = append(first, p)
		}
	}

	blocked := map[string]bool{}
	for i, err := range sender.Send(ctx, s.topic, messagesOf(first)) {
		if err == nil {
			s.confirmed = append(s.confirmed, first[i].id)
			continue
		}
		blocked[first[i].msg.Metadata[event.Key]] = true
		s.failed[err.Error()] = append(s.failed[err.Error()], first[i].id)
		s.err = cmp.Or(s.err, err)
	}
	s.left = slices.DeleteFunc(later, func(p pending) bool { return blocked[p.msg.Metadata[event.Key]] })
}

// run sends as many of the first rows as fit in one call, and reports whether all are stored.
// If not, some may be, and those will be sent twice.
func (s *sending) run(ctx context.Context, sender runSender) bool {
	n, size := 0, 0
	for ; n < len(s.left); n++ {
		if size += event.Weight(s.left[n].msg); size > backend.MaxRunBytes {
			break
		}
	}
	if n == 0 || sender.SendRun(ctx, s.topic, messagesOf(s.left[:n])) != nil {
		return false
	}
	for _, p := range s.left[:n] {
		s.confirmed = append(s.confirmed, p.id)
	}
	s.left = s.left[n:]
	return true
}

func messagesOf(rows []pending) []*message.Message {
	msgs := make([]*message.Message, len(rows))
	for i, p := range rows {
		msgs[i] = p.msg
	}
	return msgs
}
