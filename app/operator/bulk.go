package operator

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
	"example.com/millrace/internal/pause"
	"example.com/millrace/internal/printable"
)

const (
	bulkPage  = 200
	bulkWidth = 8
	heartbeat = 500 * time.Millisecond

	// abandoned matches an action on many letters whose process has died.
	abandoned = `(alive_at < now() - interval '10 seconds')`
)

// Bulk replays or discards the dead letters that match a filter, oldest first. Only those of different ordering keys run side by side.
// Its progress is in the log of actions, where any replica's console shows it and can stop it.
type Bulk struct {
	Filter  Filter // Set UpTo from [Operator.CountDeadLetters], so that letters parked since then are left alone.
	Discard bool
	Force   bool

	// Each, if set, hears how each letter ended.
	Each func(letter int64, outcome string, err error)
}

// runningError is the error of a bulk action on letters that another is still working on.
type runningError struct{ action int64 }

func (e runningError) Error() string {
	return fmt.Sprintf("action %d is still working on these dead letters", e.action)
}

// RunBulk runs b until it is done, is stopped from a console, or ctx ends. A letter that has begun is finished.
func (o *Operator) RunBulk(ctx context.Context, b Bulk) (Action, error) {
	a, err := o.beginBulk(ctx, b)
	if err != nil {
		return a, o.svc.Explain(err)
	}
	return o.finishBulk(ctx, b, a)
}

// StartBulk is [Operator.RunBulk] in the background, and returns the id under which [Operator.Action] tells how far it has come.
// If an action is still working on the same letters, it starts nothing, and returns the id of that one.
func (o *Operator) StartBulk(ctx context.Context, b Bulk) (action int64, err error) {
	a, err := o.beginBulk(ctx, b)
	if err == nil {
		go o.finishBulk(ctx, b, a) //nolint:errcheck // The log of actions gets its result.
	} else if !errors.As(err, new(runningError)) {
		return 0, o.svc.Explain(err)
	}
	return a.ID, nil
}

// StopBulk has an action on many letters stop after the letters that it is at, in whichever process it runs.
func (o *Operator) StopBulk(ctx context.Context, action int64) error {
	_, err := o.svc.DB.ExecContext(ctx, `UPDATE millrace_operator_actions SET stopping = true WHERE id = $1`, action)
	return o.svc.Explain(err)
}

func (o *Operator) beginBulk(ctx context.Context, b Bulk) (a Action, err error) {
	b.Filter.Consumer = o.svc.Meant(b.Filter.Consumer)
	a = Action{Action: "replay", Subject: printable.Line(describe(b.Filter))}
	if b.Discard {
		a.Action = "discard"
	}
	if a.Total, _, err = o.CountDeadLetters(ctx, b.Filter); err != nil {
		return a, err
	}
	o.tidy(ctx, `UPDATE millrace_operator_actions SET alive_at = NULL, result = 'interrupted' WHERE `+abandoned)
	var fresh bool
	err = o.svc.DB.QueryRowContext(ctx, `
		INSERT INTO millrace_operator_actions AS a (action, subject, total, alive_at) VALUES ($1, $2, $3, now())
		ON CONFLICT (md5(subject)) WHERE alive_at IS NOT NULL DO UPDATE SET total = a.total
		RETURNING id, at = now()`, a.Action, a.Subject, a.Total).Scan(&a.ID, &fresh)
	if err == nil && !fresh {
		err = runningError{a.ID}
	}
	return a, err
}

func describe(f Filter) string {
	text := "all dead letters"
	if f.Consumer != "" {
		text += " of " + f.Consumer
	}
	if f.Cause != "" {
		text += " with the cause “" + strings.TrimSpace(f.Cause) + "”"
	}
	return text
}

var errStopped = errors.New("stopped")

func (o *Operator) finishBulk(ctx context.Context, b Bulk, a Action) (Action, error) {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	working, done := context.WithCancel(context.WithoutCancel(ctx))
	defer done()
	go o.keepAlive(working, a.ID, stop)

	savedAt := time.Now()
	err := o.eachGroup(ctx, b.Filter, func(letters []Letter) {
		if time.Since(savedAt) > heartbeat {
			savedAt = time.Now()
			o.saveActivity(ctx)
		}
		parts, errs := make([]Action, len(letters)), make([]error, len(letters))
		var running sync.WaitGroup
		for i, l := range letters {
			parts[i] = Action{Action: a.Action, letter: l.ID, partOf: a.ID}
			running.Go(func() { errs[i] = o.onLetter(context.WithoutCancel(ctx), &parts[i], b.Force) })
		}
		running.Wait()
		for i, l := range letters {
			if errors.Is(errs[i], ErrPaused) {
				stop(ErrPaused)
			}
			if b.Each != nil {
				b.Each(l.ID, parts[i].Result, errs[i])
			}
		}
	})
	o.saveActivity(ctx)
	switch {
	case err == nil:
		a.Result = "finished"
	case errors.Is(err, errStopped), errors.Is(err, context.Canceled):
		a.Result = "stopped"
	case errors.Is(err, ErrPaused):
		a.Result = "stopped by a pause"
	default:
		a.Result = "interrupted"
	}
	o.tidy(ctx, `UPDATE millrace_operator_actions SET alive_at = NULL, result = $2 WHERE id = $1`, a.ID, a.Result)
	logged, _ := operate.Promptly(context.WithoutCancel(ctx), func(ctx context.Context) (Action, error) { return o.Action(ctx, a.ID) })
	a.Outcomes = logged.Outcomes // There are none if the database is away.
	return a, o.svc.Explain(err)
}

// keepAlive says that the action is running, and calls stop if it must stop.
// It goes on after that, since the letter that has begun may take long.
func (o *Operator) keepAlive(ctx context.Context, id int64, stop context.CancelCauseFunc) {
	for pause.For(ctx, heartbeat) {
		var stopping bool
		if err := o.svc.DB.QueryRowContext(context.WithoutCancel(ctx), `
			UPDATE millrace_operator_actions SET alive_at = now() WHERE id = $1 AND alive_at IS NOT NULL
			RETURNING stopping`, id).Scan(&stopping); err != nil {
			stop(err)
		}
		if stopping {
			stop(errStopped)
		}
	}
}

// eachGroup holds one page of letters at a time.
func (o *Operator) eachGroup(ctx context.Context, f Filter, do func([]Letter)) error {
	f.Limit = bulkPage
	for {
		letters, err := o.DeadLetters(ctx, f)
		if len(letters) == 0 {
			return cmp.Or(context.Cause(ctx), err)
		}
		f.After = letters[len(letters)-1].ID
		for len(letters) > 0 {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			n := o.sideBySide(letters)
			do(letters[:n])
			letters = letters[n:]
		}
	}
}

// sideBySide returns how many of the first letters their consumer would run at once. One with no key has its queue's order to keep.
func (o *Operator) sideBySide(letters []Letter) int {
	c, _ := o.svc.Consumer(letters[0].Consumer)
	most := min(len(letters), cmp.Or(c.Options.Concurrency, bulkWidth), bulkWidth)
	for n, l := range letters[:most] {
		hasItsKey := func(earlier Letter) bool { return earlier.key == l.key }
		if l.key == "" || l.Consumer != letters[0].Consumer || slices.ContainsFunc(letters[:n], hasItsKey) {
			return max(n, 1)
		}
	}
	return most
}
