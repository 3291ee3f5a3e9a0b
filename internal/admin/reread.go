package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/store/readmodel"
	"example.com/millrace/pubsub/backend"
)

// Progress hears, each second, how far a long action has come.
type Progress func(text string)

// Reprocess reads a consumer's topic again from a time, and applies what has no marker.
func (o *Operator) Reprocess(ctx context.Context, consumer string, since time.Time, tell Progress) (Action, error) {
	c, err := o.rereadable(ctx, consumer)
	if err != nil {
		return Action{}, err
	}
	if since.Before(c.Options.StartAt) { // What came before was never meant for it.
		since = c.Options.StartAt
	}
	span, err := o.span(ctx, c, since, "Have the producers send that period again, under the same ids: markers skip what was applied")
	if err != nil {
		return Action{}, err
	}
	state, err := readmodel.Get(ctx, o.DB, c.Name)
	if err != nil {
		return Action{}, o.explain(err)
	}
	if state.Unfinished {
		return Action{}, errors.New("a rebuild of the consumer is running or was interrupted, and must end first")
	}
	a := Action{Action: "reprocess", Subject: fmt.Sprintf("the consumer %s since %s", c.PresentName, since.UTC().Format(time.RFC3339))}
	err = o.record(ctx, &a, func() (string, error) {
		result, err := o.reread(ctx, c, span, consume.Rereading{ResetAt: state.ResetAt}, tell)
		if span.Cut {
			result += "; the broker had dropped what came before " + formatTime(cmp.Or(span.Oldest, time.Now()))
		}
		return result, err
	})
	return a, err
}

// rereadable returns a consumer of a topic, if this build may run it.
func (o *Operator) rereadable(ctx context.Context, consumer string) (handlers.Consumer, error) {
	c, registered := o.consumer(consumer)
	switch {
	case !registered:
		return c, noConsumer(consumer)
	case c.Schedule != nil:
		return c, fmt.Errorf("%s runs on a schedule, and has no topic to read again", consumer)
	case len(o.Brokers) == 0:
		return c, errors.New("BROKER_URL is not set")
	}
	return c, o.explain(o.mayRun(ctx, c))
}

// span says what to do instead on a broker that keeps no history.
func (o *Operator) span(ctx context.Context, c handlers.Consumer, since time.Time, instead string) (backend.Span, error) {
	span, err := o.Brokers[0].Span(ctx, c.Topic, o.Group(c), since)
	if errors.Is(err, backend.ErrNoHistory) {
		err = fmt.Errorf("%w, so it has no history to read again. %s", err, instead)
	}
	return span, err
}

// reread runs a span through the consumer, and returns how its messages have ended.
func (o *Operator) reread(ctx context.Context, c handlers.Consumer, span backend.Span, r consume.Rereading, tell Progress) (string, error) {
	ctx, stop := context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer stop(nil)
	var ended endings
	watching.Go(func() {
		for pause.For(ctx, time.Second) {
			text := fmt.Sprintf("%d of about %d: %s", ended.total(), span.Size(), &ended)
			if problem := o.Health.Of(c.Name).Err; problem != nil {
				text += "; waiting, because " + oneLine(problem.Error())
			}
			tell(text)
			if state, err := readmodel.Get(ctx, o.DB, c.Name); err == nil && !state.ResetAt.Equal(r.ResetAt) {
				stop(readmodel.ErrReset)
			}
		}
	})
	r.Ended = ended.add
	r.Read = func(ctx context.Context, each func(backend.Record)) error {
		return o.Brokers[0].Read(ctx, c.Topic, span, each)
	}
	err := o.Runtime.Reread(ctx, o.DB, c, r)
	return ended.String(), err
}

// endings counts messages by how they have ended.
type endings struct {
	mu     sync.Mutex
	counts map[consume.Outcome]int64
}

func (t *endings) add(outcome consume.Outcome) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[consume.Outcome]int64{}
	}
	t.counts[outcome]++
}

func (t *endings) total() (total int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, n := range t.counts {
		total += n
	}
	return total
}

var inWords = map[consume.Outcome]string{
	consume.Duplicate: "applied already",
	consume.Stored:    "stored to wait",
	consume.TooOld:    "skipped as older than the markers that are left",
}

func (t *endings) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	parts := []string{fmt.Sprint(t.counts[consume.Applied], " applied")}
	for _, outcome := range slices.Sorted(maps.Keys(t.counts)) {
		if outcome != consume.Applied {
			parts = append(parts, fmt.Sprint(t.counts[outcome], " ", cmp.Or(inWords[outcome], string(outcome))))
		}
	}
	return strings.Join(parts, ", ")
}
