package history

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/app/operator"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/pause"
	"example.com/millrace/pubsub/topiclog"
)

// Rebuild is an operator's request to make a read model again.
type Rebuild struct {
	Consumer string

	// It goes ahead although the model would lack messages, would lack just the erased ones, or would get some keys' in any order.
	Partial, WithoutErased, Unordered bool

	// Confirm, if set, is asked before anything is deleted. Tell has then heard what would be done.
	Confirm func() bool
	Tell    Progress
}

const rebuildInstead = "Fill the model from the tables that its events came from, or move the topic to Kafka or sql://"

// Rebuild empties a consumer's read model and applies its whole topic, in this process. The replicas leave the
// consumer alone meanwhile. It returns when they have caught up with what has come since.
func (h *History) Rebuild(ctx context.Context, r Rebuild) (operator.Action, error) {
	c, err := h.rereadable(ctx, r.Consumer)
	if err != nil {
		return operator.Action{}, err
	}
	if c.Options.Reset == nil {
		return operator.Action{}, fmt.Errorf("%s has no option Reset, so it is not a read model; to apply what it has missed, use reprocess", r.Consumer)
	}
	if err := h.checkReplicasReset(ctx, c); err != nil {
		return operator.Action{}, err
	}
	if err := h.propose(ctx, c, r); err != nil {
		return operator.Action{}, err
	}
	if r.Confirm != nil && !r.Confirm() {
		return operator.Action{}, operator.ErrDeclined
	}

	// Reading and asking may have taken long.
	span, err := h.span(ctx, c, c.Options.StartAt, rebuildInstead)
	if err != nil {
		return operator.Action{}, err
	}
	if err := r.check(flawsOf(c, span)); err != nil {
		return operator.Action{}, err
	}
	if err := h.checkReplicasReset(ctx, c); err != nil {
		return operator.Action{}, err
	}
	return h.op.Record(ctx, "rebuild", "the consumer "+c.PresentName, func() (string, error) { return h.rebuild(ctx, c, r) })
}

// propose surveys the topic, and either refuses or tells what a rebuild would do.
func (h *History) propose(ctx context.Context, c handlers.Consumer, r Rebuild) error {
	s, err := h.survey(ctx, c, r)
	if err != nil {
		return err
	}
	flaws := s.flaws(c)
	if err := r.check(flaws); err != nil {
		return err
	}
	r.Tell.say(fmt.Sprintf("This empties the read model of %s, and applies about %d messages.", c.PresentName, s.span.Size()-s.removed-s.erasedRecords))
	for _, f := range flaws {
		r.Tell.say(fmt.Sprintf("Accepted by %s: %s.", f.flag, f.what))
	}
	if s.span.MayBeCompacted {
		r.Tell.say("The broker does not tell the topic's cleanup.policy. If it compacts the topic meanwhile, the rebuild fails.")
	}
	return nil
}

func (h *History) checkReplicasReset(ctx context.Context, c handlers.Consumer) error {
	var unaware bool
	err := h.svc.DB.QueryRowContext(ctx, `
		SELECT EXISTS (SELECT FROM millrace_consumer_replicas WHERE consumer = $1 AND NOT resets AND seen_at > now() - interval '10 seconds')`,
		c.Name).Scan(&unaware)
	if unaware {
		return fmt.Errorf("a replica runs %s without the option Reset, and would go on writing; deploy this build first", c.PresentName)
	}
	return h.svc.Explain(err)
}

func (h *History) rebuild(ctx context.Context, c handlers.Consumer, r Rebuild) (result string, err error) {
	resetAt, err := h.reset(ctx, c)
	if err != nil {
		return "", fmt.Errorf("empty the read model: %w", err)
	}
	defer h.keepRunning(ctx, c.Name, resetAt)()

	result, err = h.applyAll(ctx, c, r, resetAt)
	if err == nil {
		err = finishRebuild(ctx, h.svc.DB, c.Name, resetAt)
	}
	if err != nil {
		return "", fmt.Errorf("%w; the read model is incomplete until a rebuild has run to its end", err)
	}
	if err := h.awaitReplicas(ctx, c, r.Tell); err != nil {
		return "", err
	}
	holes, err := countHoles(ctx, h.svc.DB, c.Name)
	if holes > 0 {
		return "", fmt.Errorf("%s. The model lacks %d messages that the consumer has had before, and is not caught up "+
			"until each is applied or discarded; see dead-letters list and waiting list", result, holes)
	}
	return result, h.svc.Explain(err)
}

// applyAll fills a model that has been emptied. It fails if the broker has lost something since the survey.
func (h *History) applyAll(ctx context.Context, c handlers.Consumer, r Rebuild, resetAt time.Time) (string, error) {
	// Only now is it certain that nothing beyond the span's end has been applied, and that nobody else changes the past.
	span, err := h.span(ctx, c, c.Options.StartAt, rebuildInstead)
	if err != nil {
		return "", err
	}
	if span.Cut && !r.Partial {
		return "", topiclog.ErrDropped
	}
	known, err := h.readPastWithMarkers(ctx, c)
	if err != nil {
		return "", err
	}
	var ended endings
	choose := func(m consume.Seen) (consume.Choice, error) {
		switch {
		case known.isErased(m):
			return ended.skip(leftOutAsErased), nil
		case !m.Ignored && known.mayHaveBeenApplied(m):
			return consume.RunAgain, nil
		}
		return consume.Run, nil
	}
	records, err := h.reread(ctx, c, span, consume.Rereading{Rebuild: true, ResetAt: resetAt, Choose: choose, Ended: ended.add}, ended.String, r.Tell)
	if err != nil || r.Partial {
		return ended.String(), err
	}
	removed, err := h.removed(ctx, c, span, records)
	if err == nil && removed > 0 {
		err = topiclog.ErrDropped
	}
	return ended.String(), err
}

// keepRunning tells status and the routes that the rebuild is running, until stop is called.
func (h *History) keepRunning(ctx context.Context, consumer string, resetAt time.Time) (stop func()) {
	running, cancel := context.WithCancel(ctx)
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for pause.For(running, time.Second) {
			_ = renewRebuild(ctx, h.svc.DB, consumer, resetAt) // The next one may succeed.
		}
	})
	return func() {
		cancel()
		renewing.Wait()
		ending, cancel := context.WithTimeout(context.WithoutCancel(ctx), operate.Patience)
		defer cancel()
		_ = endRebuild(ending, h.svc.DB, consumer, resetAt) // Otherwise it lapses by itself.
	}
}

// awaitReplicas returns once they have passed the topic's present end, or if none is working on the consumer.
func (h *History) awaitReplicas(ctx context.Context, c handlers.Consumer, tell Progress) error {
	goals := map[int32]int64{}
	for told := time.Now(); ; {
		var working bool
		err := h.svc.DB.QueryRowContext(ctx, `
			SELECT EXISTS (SELECT FROM millrace_consumer_replicas WHERE consumer = $1 AND seen_at > now() - interval '10 seconds')
			   AND NOT EXISTS (SELECT FROM millrace_paused_consumers WHERE consumer = $1)`, c.Name).Scan(&working)
		span, spanErr := h.span(ctx, c, time.Time{}, "")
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
			tell.say(fmt.Sprintf("the replicas are catching up, and have %d to go", left))
		}
		if !pause.For(ctx, 250*time.Millisecond) {
			return context.Cause(ctx)
		}
	}
}
