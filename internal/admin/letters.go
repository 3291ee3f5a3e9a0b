package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/handlers"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/store/deadletter"
	"example.com/millrace/internal/store/waiting"
)

// Replay runs a dead letter through the consumer that parked it, in this process.
func (o *Operator) Replay(ctx context.Context, id int64, force bool) (consume.Outcome, error) {
	a := Action{Action: "replay", letter: id}
	err := o.onLetter(ctx, &a, force)
	if errors.As(err, new(keptError)) {
		return consume.Parked, err
	}
	if err != nil {
		return "", err
	}
	return consume.Outcome(a.Result), nil
}

// Discard gives up on a dead letter. The same message is then skipped if it is delivered again.
func (o *Operator) Discard(ctx context.Context, id int64) error {
	return o.onLetter(ctx, &Action{Action: "discard", letter: id}, false)
}

// keptError is the failure of a replay, which leaves the letter parked.
type keptError struct{ error }

func (e keptError) Unwrap() error { return e.error }

// onLetter replays or discards a's letter. Of actions that race, one wins, and the others say what that one did.
func (o *Operator) onLetter(ctx context.Context, a *Action, force bool) error {
	letter, msg, err := deadletter.Get(ctx, o.DB, a.letter)
	if err != nil {
		return o.whyGone(ctx, a, err)
	}
	a.Subject = fmt.Sprintf("dead letter %d of %s", letter.ID, letter.Consumer)
	if letter.MessageID != "" {
		a.Subject += ", event " + clip(100, letter.MessageID)
	}
	return o.record(ctx, a, func() (string, error) {
		if a.Action == "discard" {
			return "discarded", o.whyGone(ctx, a, deadletter.Discard(ctx, o.DB, letter.ID))
		}
		outcome, err := o.replayAlone(ctx, letter, msg, force)
		return string(outcome), o.whyGone(ctx, a, err)
	})
}

// replayAlone keeps other operators off the letter while it runs.
func (o *Operator) replayAlone(
	ctx context.Context, letter deadletter.Letter, msg *message.Message, force bool,
) (consume.Outcome, error) {
	c, registered := o.consumer(letter.Consumer)
	if !registered {
		err := fmt.Errorf("the consumer %s is not registered; run this with the service's settings", letter.Consumer)
		return "", keptError{err}
	}
	if err := o.mayRun(ctx, c); err != nil {
		return "", keptError{err}
	}
	if err := cmp.Or(waiting.CheckNotPaused(ctx, o.DB, c.Name),
		deadletter.CheckOrder(ctx, o.DB, letter.ID), waiting.CheckNotWaiting(ctx, o.DB, letter.ID)); err != nil {
		return "", keptError{err}
	}
	limit := o.Runtime.ReplayTime(c)
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	if err := deadletter.BeginReplay(ctx, o.DB, letter.ID, limit); err != nil {
		return "", err
	}

	outcome, err := o.Runtime.Replay(ctx, c, msg, consume.Replay{Digest: []byte(letter.Digest), Force: force})
	if err != nil {
		ending, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
		defer cancel()
		_ = deadletter.EndReplay(ending, o.DB, letter.ID) // Otherwise it ends by itself, at the limit.
		return "", keptError{err}
	}
	if o.Runtime.Observe == nil { // No replica runs in this process, so nothing else counts it.
		o.tidy(ctx, `INSERT INTO millrace_consumer_activity (consumer, outcome, count) VALUES ($1, $2, 1)`, c.Name, outcome)
	}
	return outcome, nil
}

// mayRun asks the ledger about this build and records the consumer there, unless a replica in this process has.
func (o *Operator) mayRun(ctx context.Context, c handlers.Consumer) error {
	return o.Runtime.Ledger.EnterForCommand(ctx, c.Name)
}

// goneError says what became of a letter. It is a [deadletter.ErrNotFound].
type goneError struct {
	letter int64
	fate   string
	at     time.Time
}

func (goneError) Unwrap() error { return deadletter.ErrNotFound }

func (e goneError) Error() string {
	return fmt.Sprintf("no such dead letter: %d was %s at %s", e.letter, e.fate, formatTime(e.at))
}

// whyGone replaces the error for a missing letter with what became of it, if an operator had a hand in that.
func (o *Operator) whyGone(ctx context.Context, a *Action, err error) error {
	if errors.As(err, new(keptError)) {
		return err
	}
	if !errors.Is(err, deadletter.ErrNotFound) {
		return o.explain(err)
	}
	gone := goneError{letter: a.letter}
	if o.DB.QueryRowContext(ctx, `
		SELECT fate, at FROM (
			SELECT 'discarded' AS fate, discarded_at AS at, 0 AS rank FROM millrace_discarded_letters WHERE letter = $1
			UNION ALL
			SELECT 'replayed' || coalesce(' (' || nullif(result, '') || ')', ''), at, 1 + (result = '')::int
			FROM millrace_operator_actions WHERE letter = $1 AND id <> $2 AND action = 'replay' AND result NOT LIKE 'failed%') fates
		ORDER BY rank, at LIMIT 1`, a.letter, a.ID).Scan(&gone.fate, &gone.at) != nil {
		return err
	}
	return gone
}
