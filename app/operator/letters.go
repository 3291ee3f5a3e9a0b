package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"example.com/millrace/app/internal/operate"
	"example.com/millrace/internal/consume"
	"example.com/millrace/internal/consume/scheduler"
	"example.com/millrace/internal/printable"
)

// DeadLetter returns a letter, and its message as it arrived. For one that is gone, the error says what became of it.
func (o *Operator) DeadLetter(ctx context.Context, id int64) (Letter, *message.Message, error) {
	letter, msg, err := o.getLetter(ctx, id)
	return letter, msg, o.whyGone(ctx, &Action{letter: id}, err)
}

// Replay runs a dead letter through the consumer that parked it, in this process. With force it also applies
// a message that is too old to be proved new, or whose call to a provider has an unknown outcome.
// The action's result is applied, duplicate or ignored. If the message fails again, the error is an [ErrStillParked].
func (o *Operator) Replay(ctx context.Context, id int64, force bool) (Action, error) {
	a := Action{Action: "replay", letter: id}
	err := o.onLetter(ctx, &a, force)
	o.saveActivity(ctx)
	return a, err
}

// saveActivity counts what has been replayed, since no replica may be running in this process.
func (o *Operator) saveActivity(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), operate.Patience)
	defer cancel()
	o.svc.SaveActivity(ctx)
}

// Discard gives up on a dead letter. The same message is then skipped if it is delivered again.
func (o *Operator) Discard(ctx context.Context, id int64) (Action, error) {
	a := Action{Action: "discard", letter: id}
	err := o.onLetter(ctx, &a, false)
	return a, err
}

// ErrStillParked marks the error of a replay that was refused or has failed, for errors.Is.
var ErrStillParked = errors.New("the dead letter is still parked")

// keptError is an [ErrStillParked] that reads as its cause.
type keptError struct{ error }

func (e keptError) Unwrap() []error { return []error{e.error, ErrStillParked} }

// onLetter replays or discards a's letter. Of actions that race, one wins, and the others say what that one did.
func (o *Operator) onLetter(ctx context.Context, a *Action, force bool) error {
	letter, msg, err := o.getLetter(ctx, a.letter)
	if err != nil {
		return o.whyGone(ctx, a, err)
	}
	a.Subject = fmt.Sprintf("dead letter %d of %s", letter.ID, letter.Consumer)
	if letter.MessageID != "" {
		a.Subject += ", event " + printable.Shorten(100, letter.MessageID)
	}
	return o.record(ctx, a, func() (string, error) {
		if a.Action == "discard" {
			return "discarded", o.whyGone(ctx, a, o.discard(ctx, letter.ID))
		}
		outcome, err := o.replayAlone(ctx, letter, msg, force)
		return string(outcome), o.whyGone(ctx, a, err)
	})
}

// replayAlone keeps other operators off the letter while it runs.
func (o *Operator) replayAlone(
	ctx context.Context, letter Letter, msg *message.Message, force bool,
) (scheduler.Outcome, error) {
	c, registered := o.svc.Consumer(letter.Consumer)
	if !registered {
		err := fmt.Errorf("the consumer %s is not registered; run this with the service's settings", letter.Consumer)
		return "", keptError{err}
	}
	if err := o.svc.Runtime.Ledger.EnterForCommand(ctx, c.Name); err != nil {
		return "", keptError{err}
	}
	if err := cmp.Or(o.checkNotPaused(ctx, c.Name),
		o.checkOrder(ctx, letter.ID), o.checkNotWaiting(ctx, letter.ID)); err != nil {
		return "", keptError{err}
	}
	limit := o.svc.Runtime.ReplayTime(c)
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	if err := o.beginReplay(ctx, letter.ID, limit); err != nil {
		return "", err
	}

	outcome, err := o.svc.Runtime.Replay(ctx, c, msg, consume.Replay{Digest: letter.digest, Reason: letter.Reason, Force: force})
	if err != nil {
		ending, cancel := context.WithTimeout(context.WithoutCancel(ctx), operate.Patience)
		defer cancel()
		_ = o.endReplay(ending, letter.ID) // Otherwise it ends by itself, at the limit.
		return "", keptError{err}
	}
	return outcome, nil
}

// goneError says what became of a letter. It is a [ErrNoLetter].
type goneError struct {
	letter int64
	fate   string
	at     time.Time
}

func (goneError) Unwrap() error { return ErrNoLetter }

func (e goneError) Error() string {
	return fmt.Sprintf("no such dead letter: %d was %s at %s", e.letter, e.fate, operate.FormatTime(e.at))
}

// whyGone replaces the error for a missing letter with what became of it, if an operator had a hand in that.
func (o *Operator) whyGone(ctx context.Context, a *Action, err error) error {
	if errors.Is(err, ErrStillParked) {
		return err
	}
	if !errors.Is(err, ErrNoLetter) {
		return o.svc.Explain(err)
	}
	gone := goneError{letter: a.letter}
	if o.svc.DB.QueryRowContext(ctx, `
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
