package history

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/app/operator"
	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/store/readmodel"
	"example.com/millrace/pubsub/backend"
	"example.com/millrace/pubsub/topiclog"
)

// Reprocess is an operator's request to apply what a consumer has missed.
type Reprocess struct {
	Consumer string
	Since    time.Time // The zero time stands for all that the broker has.

	// ByProducerTime takes a record that its producer has dated before Since for one that came before then.
	ByProducerTime bool

	Tell Progress
}

const reprocessInstead = "Have the producers send that period again, under the same ids: markers skip what was applied"

// Reprocess reads again what a consumer has passed, and applies what has no marker.
//
// It runs nothing that someone else may be running. The backlog is the replicas', and so
// is what waits. A dead letter is for a replay. Another reprocessing waits for this one.
func (h *History) Reprocess(ctx context.Context, r Reprocess) (operator.Action, error) {
	c, err := h.rereadable(ctx, r.Consumer)
	if err != nil {
		return operator.Action{}, err
	}
	ctx, release, err := h.awaitTurn(ctx, c, r.Tell)
	if err != nil {
		return operator.Action{}, err
	}
	defer release()

	since := r.Since
	if since.Before(c.Options.StartAt) { // What came before was never meant for it.
		since = c.Options.StartAt
	}
	span, err := h.span(ctx, c, since, reprocessInstead)
	if err != nil {
		return operator.Action{}, err
	}
	state, err := readmodel.Get(ctx, h.svc.DB, c.Name)
	if err != nil {
		return operator.Action{}, h.svc.Explain(err)
	}
	if state.Unfinished {
		return operator.Action{}, errors.New("a rebuild of the consumer is running or was interrupted, and must end first")
	}
	if span.ProducersDate && !r.ByProducerTime && since.After(c.Options.StartAt) {
		if err := h.checkDates(ctx, c, span, since, r.Tell); err != nil {
			return operator.Action{}, err
		}
	}
	subject := "the consumer " + c.PresentName
	if !since.IsZero() {
		subject += " since " + since.UTC().Format(time.RFC3339)
	}
	return h.op.Record(ctx, "reprocess", subject, func() (string, error) { return h.reprocess(ctx, c, span, since, state.ResetAt, r) })
}

// awaitTurn waits until no other reprocessing of the consumer runs. The context that it returns ends if the turn is lost.
// The turn is a transaction's lock, so it ends with the process, and the server takes it from one that is frozen.
func (h *History) awaitTurn(ctx context.Context, c handlers.Consumer, tell Progress) (_ context.Context, release func(), _ error) {
	const try = `SELECT pg_try_advisory_xact_lock(hashtextextended(current_schema() || ' reprocess ' || $1, 0))`
	tx, err := h.svc.DB.Begin(ctx)
	if err != nil {
		return nil, nil, h.svc.Explain(err)
	}
	ctx, stop := context.WithCancelCause(ctx)
	release = func() {
		stop(nil)
		_ = tx.Rollback() // The lock goes with a connection that has failed, too.
	}
	for {
		var ours bool
		if err := tx.QueryRowContext(ctx, try, c.Name).Scan(&ours); err != nil {
			release()
			return nil, nil, h.svc.Explain(err)
		}
		if ours {
			break
		}
		tell.say("waiting, because another reprocessing of the consumer is running")
		pause.For(ctx, time.Second)
	}
	go func() {
		for pause.For(ctx, time.Second) {
			if _, err := tx.ExecContext(context.WithoutCancel(ctx), `SELECT 1`); err != nil {
				stop(fmt.Errorf("%w; run reprocess again for the rest", h.svc.Explain(err)))
			}
		}
	}()
	return ctx, release, nil
}

// checkDates fails if the consumer has missed a message that its producer has dated before since, and that may have come later.
// It does so before anything is applied, because such a message may be the first of its key.
func (h *History) checkDates(ctx context.Context, c handlers.Consumer, asked topiclog.Span, since time.Time, tell Progress) error {
	whole, err := h.span(ctx, c, c.Options.StartAt, reprocessInstead)
	if err != nil {
		return err
	}
	known, err := h.readPastWithMarkers(ctx, c)
	if err != nil {
		return err
	}
	var missed int64
	_, err = h.inspect(ctx, c, whole.Passed().SinceAdoption(), func(m consume.Seen) {
		liesBefore := slices.ContainsFunc(asked.Parts, func(p topiclog.Part) bool { return p.Partition == m.Partition && m.Position < p.From })
		leftOut := m.ByProducer && (liesBefore || backend.DatedBefore(m.Message, since))
		if leftOut && known.wouldBeApplied(m) {
			missed++
		}
	}, tell)
	if err != nil || missed == 0 {
		return err
	}
	return fmt.Errorf("the times in the topic %s are its producers', and cannot tell when a message came: %d messages with no marker are dated earlier "+
		"than --since. Nothing was applied. To apply those too, give --all in its place; to leave them out, add --by-producer-time", c.Topic, missed)
}

func (h *History) reprocess(
	ctx context.Context, c handlers.Consumer, span topiclog.Span, since, resetAt time.Time, r Reprocess,
) (result string, err error) {
	// This is read after the span. So it has each of the passed messages that waits or is parked, now or later.
	known, err := h.readPast(ctx, c)
	if err != nil {
		return "", err
	}
	var ended endings
	withMarkers := sync.OnceValues(func() (*past, error) { return h.readPastWithMarkers(ctx, c) })
	choose := func(m consume.Seen) (consume.Choice, error) {
		switch fate := known.fateOf(m); {
		case span.ProducersDate && backend.DatedBefore(m.Message, since):
			return consume.Skip, nil
		case known.isErased(m):
			return ended.skip(leftOutAsErased), nil
		case fate == pending, fate == hole:
			return ended.skip(leftPending), nil
		case m.Err == nil, fate != "":
			return consume.Run, nil
		}
		// It would be parked with no look at its marker, and from then on pass for one that was never applied.
		switch marked, err := withMarkers(); {
		case err != nil:
			return consume.Skip, err
		case marked.match(m.Marker):
			return ended.skip(scheduler.Duplicate), nil
		case marked.mayBePruned(m.Marker):
			return ended.skip(scheduler.TooOld), nil
		}
		return consume.Run, nil
	}
	ofOlderCode := span.Size() - span.SinceAdoption().Size()
	span = span.SinceAdoption()
	passed := span.Passed()
	records, err := h.reread(ctx, c, passed, consume.Rereading{ResetAt: resetAt, Choose: choose, Ended: ended.add}, ended.String, r.Tell)
	if err != nil {
		return "", err
	}
	removed, err := h.removed(ctx, c, passed, records)
	if err != nil {
		return "", err
	}

	notes := []string{ended.String()}
	if backlog := span.Size() - passed.Size(); backlog > 0 {
		notes = append(notes, fmt.Sprint(backlog, " more are in its backlog, and are left to it"))
	}
	if ofOlderCode > 0 {
		notes = append(notes, fmt.Sprint(ofOlderCode, " from before it took over its ConsumerGroup are left out, since older code has had them"))
	}
	if span.Cut {
		notes = append(notes, "the broker had dropped what came before "+operate.FormatTime(cmp.Or(span.Oldest, time.Now())))
	}
	if removed > 0 {
		notes = append(notes, fmt.Sprint("compaction had removed ", removed, " records"))
	}
	result = strings.Join(notes, "; ")
	switch {
	case span.CutSinceSaved:
		return "", fmt.Errorf("the broker has dropped messages from beyond where this database last saw the consumer: %s. %s", result, reprocessInstead)
	case !r.Since.IsZero() && (span.Cut || removed > 0 || ended.count(scheduler.TooOld) > 0):
		return "", fmt.Errorf("not all of that period could be checked: %s. Give a later time, or --all for whatever can be", result)
	}
	return result, nil
}
