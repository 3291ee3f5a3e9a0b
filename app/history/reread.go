package history

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/app/service"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/printable"
	"example.com/millrace/internal/store/readmodel"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/manage"
	"example.com/millrace/pubsub/topiclog"
)

// Progress hears, each second, how far a long action has come. It may be nil.
type Progress func(text string)

func (p Progress) say(text string) {
	if p != nil {
		p(text)
	}
}

// rereadable returns a consumer of a topic, if this build may run it.
func (h *History) rereadable(ctx context.Context, consumer string) (handlers.Consumer, error) {
	c, registered := h.svc.Consumer(consumer)
	switch {
	case !registered:
		return c, operate.NoConsumer(consumer)
	case c.Schedule != nil:
		return c, fmt.Errorf("%s runs on a schedule, and has no topic to read again", consumer)
	case len(h.svc.Brokers) == 0:
		return c, service.ErrNoBroker
	}
	return c, h.svc.Explain(h.svc.Runtime.Ledger.EnterForCommand(ctx, c.Name))
}

// span says what to do instead on a broker that keeps no history.
func (h *History) span(ctx context.Context, c handlers.Consumer, since time.Time, instead string) (topiclog.Span, error) {
	span, err := manage.Of(h.svc.Brokers[0]).Span(ctx, c.Topic, h.svc.Group(c), since)
	if errors.Is(err, backend.ErrNoHistory) {
		err = fmt.Errorf("%w, so it has no history to read again. %s", err, instead)
	}
	return span, err
}

// reread gives a span to the consumer, and returns how many records it had. state says how far it has come.
func (h *History) reread(
	ctx context.Context, c handlers.Consumer, span topiclog.Span, r consume.Rereading, state func() string, tell Progress,
) (records int64, err error) {
	ctx, stop := context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer stop(nil)
	var read atomic.Int64
	watching.Go(func() {
		for pause.For(ctx, time.Second) {
			text := fmt.Sprintf("%d of about %d read: %s", read.Load(), span.Size(), state())
			if problem := h.svc.Runtime.Health.Of(c.Name).Err; problem != nil {
				text += "; waiting, because " + printable.Line(problem.Error())
			}
			tell.say(text)
			if model, err := readmodel.Get(ctx, h.svc.DB, c.Name); err == nil && !model.ResetAt.Equal(r.ResetAt) {
				stop(readmodel.ErrReset)
			}
		}
	})
	r.Read = func(ctx context.Context, each func(backend.Record)) error {
		return manage.Of(h.svc.Brokers[0]).Read(ctx, c.Topic, span, func(record backend.Record) {
			read.Add(1)
			if !span.ProducersDate || !backend.DatedBefore(record.Message, c.Options.StartAt) {
				each(record)
			}
		})
	}
	err = h.svc.Runtime.Reread(ctx, h.svc.DB, c, r)
	return read.Load(), err
}

// inspect is reread for a look at each message. None is run.
func (h *History) inspect(
	ctx context.Context, c handlers.Consumer, span topiclog.Span, look func(consume.Seen), tell Progress,
) (records int64, err error) {
	model, err := readmodel.Get(ctx, h.svc.DB, c.Name)
	if err != nil {
		return 0, h.svc.Explain(err)
	}
	skip := func(m consume.Seen) (consume.Choice, error) {
		look(m)
		return consume.Skip, nil
	}
	state := func() string { return "checking the topic before anything is changed" }
	return h.reread(ctx, c, span, consume.Rereading{ResetAt: model.ResetAt, Choose: skip}, state, tell)
}

// removed counts what the broker has removed from within a span that had so many records when it was read.
// A producer's transactions take positions too, so if there were fewer it takes another reading to tell.
func (h *History) removed(ctx context.Context, c handlers.Consumer, span topiclog.Span, records int64) (int64, error) {
	if records == span.Size() {
		return 0, nil
	}
	return manage.Of(h.svc.Brokers[0]).Removed(ctx, c.Topic, span)
}

// These are the endings of a message that is not run.
const (
	leftOutAsErased scheduler.Outcome = "left out as erased"
	leftPending     scheduler.Outcome = "left waiting or parked"
)

// endings counts messages by how they have ended.
type endings struct {
	mu     sync.Mutex
	counts map[scheduler.Outcome]int64
}

func (t *endings) add(outcome scheduler.Outcome) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[scheduler.Outcome]int64{}
	}
	t.counts[outcome]++
}

// skip counts a message that is not run.
func (t *endings) skip(why scheduler.Outcome) consume.Choice {
	t.add(why)
	return consume.Skip
}

func (t *endings) count(outcome scheduler.Outcome) int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.counts[outcome]
}

var inWords = map[scheduler.Outcome]string{
	scheduler.Duplicate: "applied already",
	scheduler.Stored:    "stored to wait",
	scheduler.TooOld:    "skipped as older than the markers that are left",
}

func (t *endings) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	parts := []string{fmt.Sprint(t.counts[scheduler.Applied], " applied")}
	for _, outcome := range slices.Sorted(maps.Keys(t.counts)) {
		if outcome != scheduler.Applied {
			parts = append(parts, fmt.Sprint(t.counts[outcome], " ", cmp.Or(inWords[outcome], string(outcome))))
		}
	}
	return strings.Join(parts, ", ")
}
