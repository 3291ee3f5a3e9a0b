package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/store/readmodel"
	"example.com/millrace/pubsub/backend"
)

// Rebuild is an operator's request to make a read model again.
type Rebuild struct {
	Consumer string
	Partial  bool // It goes ahead although the broker lacks the start of the topic.

	// Confirm, if set, is asked before anything is deleted.
	Confirm func(messages int64) bool
	Tell    Progress
}

// ErrDeclined is the error of an action that the operator did not confirm.
var ErrDeclined = errors.New("nothing was done")

const rebuildInstead = "Fill the model from the tables that its events came from, or move the topic to Kafka or sql://"

// Rebuild empties a consumer's read model and applies its whole topic, in this process. The replicas leave the
// consumer alone meanwhile. It returns when they have caught up with what has come since.
func (o *Operator) Rebuild(ctx context.Context, r Rebuild) (Action, error) {
	c, err := o.rereadable(ctx, r.Consumer)
	if err != nil {
		return Action{}, err
	}
	if c.Options.Reset == nil {
		return Action{}, fmt.Errorf("%s has no option Reset, so it is not a read model; to apply what it has missed, use reprocess", r.Consumer)
	}
	span, err := o.span(ctx, c, c.Options.StartAt, rebuildInstead)
	if err == nil && !r.Partial {
		err = o.checkWhole(ctx, c, span)
	}
	if err != nil {
		return Action{}, err
	}
	if r.Confirm != nil && !r.Confirm(span.Size()) {
		return Action{}, ErrDeclined
	}
	if err := o.checkReplicasReset(ctx, c); err != nil {
		return Action{}, err
	}
	a := Action{Action: "rebuild", Subject: "the consumer " + c.PresentName}
	err = o.record(ctx, &a, func() (string, error) { return o.rebuild(ctx, c, r) })
	return a, err
}

// checkWhole fails if the read model may have been made from messages that the span lacks.
func (o *Operator) checkWhole(ctx context.Context, c handlers.Consumer, span backend.Span) error {
	before := time.Now()
	if !span.Oldest.IsZero() {
		before = span.Oldest.Add(-time.Minute) // A producer's clock may be ahead.
	}
	var appliedEarlier bool
	err := o.DB.QueryRowContext(ctx, `
		SELECT EXISTS (SELECT 1 FROM processed_messages WHERE consumer = $1 AND NOT forever
			AND greatest(processed_at, occurred_at) < $2 AND greatest(processed_at, occurred_at) >= $3)`,
		c.Name, before, c.Options.StartAt).Scan(&appliedEarlier)
	var why string
	switch {
	case err != nil:
		return o.explain(err)
	case span.Cut:
		why = "it has dropped what came before " + formatTime(cmp.Or(span.Oldest, before))
	case span.Elsewhere:
		why = "the consumer has read it on another broker too"
	case appliedEarlier:
		why = "the consumer has applied messages that are older than its first"
	default:
		return nil
	}
	return fmt.Errorf("the broker no longer has the start of the topic %s: %s. Nothing was deleted. "+
		"To build the model from what is left, add --partial", c.Topic, why)
}

func (o *Operator) checkReplicasReset(ctx context.Context, c handlers.Consumer) error {
	var unaware bool
	err := o.DB.QueryRowContext(ctx, `
		SELECT EXISTS (SELECT FROM consumer_replicas WHERE consumer = $1 AND NOT resets AND seen_at > now() - interval '10 seconds')`,
		c.Name).Scan(&unaware)
	if unaware {
		return fmt.Errorf("a replica runs %s without the option Reset, and would go on writing; deploy this build first", c.PresentName)
	}
	return o.explain(err)
}

func (o *Operator) rebuild(ctx context.Context, c handlers.Consumer, r Rebuild) (result string, err error) {
	resetAt, err := o.Runtime.Reset(ctx, c)
	if err != nil {
		return "", fmt.Errorf("empty the read model: %w", err)
	}
	defer o.keepRunning(ctx, c.Name, resetAt)()

	// Only now is it certain that nothing beyond the span's end has been applied.
	span, err := o.span(ctx, c, c.Options.StartAt, rebuildInstead)
	if err == nil && span.Cut && !r.Partial {
		err = backend.ErrDropped
	}
	if err == nil {
		result, err = o.reread(ctx, c, span, consume.Rereading{Rebuild: true, ResetAt: resetAt}, r.Tell)
	}
	if err == nil {
		err = readmodel.Finish(ctx, o.DB, c.Name, resetAt)
	}
	if err != nil {
		return "", fmt.Errorf("%w; the read model is incomplete until a rebuild has run to its end", err)
	}
	return result, o.awaitReplicas(ctx, c, r.Tell)
}

// keepRunning tells status and the routes that the rebuild is running, until stop is called.
func (o *Operator) keepRunning(ctx context.Context, consumer string, resetAt time.Time) (stop func()) {
	running, cancel := context.WithCancel(ctx)
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for pause.For(running, time.Second) {
			_ = readmodel.Renew(ctx, o.DB, consumer, resetAt) // The next one may succeed.
		}
	})
	return func() {
		cancel()
		renewing.Wait()
		ending, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
		defer cancel()
		_ = readmodel.End(ending, o.DB, consumer, resetAt) // Otherwise it lapses by itself.
	}
}

// awaitReplicas returns once they have passed the topic's present end, or if none is working on the consumer.
func (o *Operator) awaitReplicas(ctx context.Context, c handlers.Consumer, tell Progress) error {
	goals := map[int32]int64{}
	for told := time.Now(); ; {
		var working bool
		err := o.DB.QueryRowContext(ctx, `
			SELECT EXISTS (SELECT FROM consumer_replicas WHERE consumer = $1 AND seen_at > now() - interval '10 seconds')
			   AND NOT EXISTS (SELECT FROM paused_consumers WHERE consumer = $1)`, c.Name).Scan(&working)
		span, spanErr := o.span(ctx, c, time.Time{}, "")
		var left int64
		for _, p := range span.Parts {
			goals[p.Partition] = cmp.Or(goals[p.Partition], p.To)
			left += max(goals[p.Partition]-p.Next, 0)
		}
		if err == nil && spanErr == nil && (left == 0 || !working) {
			return nil
		}
		if time.Since(told) >= time.Second {
			told = time.Now()
			tell(fmt.Sprintf("the replicas are catching up, and have %d to go", left))
		}
		if !pause.For(ctx, 250*time.Millisecond) {
			return context.Cause(ctx)
		}
	}
}
