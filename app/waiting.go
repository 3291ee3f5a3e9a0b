package app

import (
	"context"
	"io"
	"os"

	"example.com/millrace/app/operator"
	"example.com/millrace/internal/printable"
)

type waitingCmd struct {
	List   waitingListCmd `cmd:"" help:"List the ordering keys that wait, the longest first."`
	Show   showKeyCmd     `cmd:"" help:"Show a waiting key's messages, in order."`
	Now    runNowCmd      `cmd:"" name:"run" help:"Run a waiting key now."`
	Cancel cancelKeyCmd   `cmd:"" help:"End a key's wait, and park its messages. They hold the key until they are replayed or discarded."`
}

// paging chooses a part of a list.
type paging struct {
	Skip  uint32 `placeholder:"N" help:"Leave out the first so many."`
	Limit uint16 `default:"100" help:"The most to list."`
}

func (p paging) tellOfMore(w io.Writer, listed int) {
	if listed > 0 && listed == int(p.Limit) {
		say(w, "For more, add --skip %d", int(p.Skip)+listed)
	}
}

type waitingListCmd struct {
	Consumer string `placeholder:"NAME" help:"Only this consumer's."`
	Page     paging `embed:""`
	Format   format `embed:""`
}

func (cmd waitingListCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error {
		keys, err := o.WaitingKeys(ctx, cmd.Consumer, int(cmd.Page.Skip), int(cmd.Page.Limit))
		if err != nil {
			return err
		}
		return show(cmd.Format, keys, func(w io.Writer) {
			row(w, "CONSUMER", "KEY", "MESSAGES", "SINCE", "STATE", "CAUSE")
			for _, k := range keys {
				row(w, k.Consumer, k.Key, k.Messages, k.Since, k.State(), printable.Clip(120, k.Cause))
			}
			cmd.Page.tellOfMore(w, len(keys))
		})
	})
}

type showKeyCmd struct {
	Consumer string `arg:""`
	Key      string `arg:"" help:"The ordering key that list shows."`
	Page     paging `embed:""`
	Format   format `embed:""`
}

func (cmd showKeyCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error {
		k, err := o.ShowKey(ctx, cmd.Consumer, cmd.Key, int(cmd.Page.Skip), int(cmd.Page.Limit))
		if err != nil {
			return err
		}
		return show(cmd.Format, k, func(w io.Writer) {
			say(w, "%s in %s: %d waiting, %s", k.Key.Key, k.Consumer, k.Messages, k.State())
			row(w, "PLACE", "EVENT ID", "STORED", "STATE", "BODY")
			for _, m := range k.Line {
				row(w, m.Place, m.EventID, m.StoredAt, printable.Clip(120, k.StateOf(m)), printable.Clip(500, m.Body))
			}
			cmd.Page.tellOfMore(w, len(k.Line))
		})
	})
}

type runNowCmd struct {
	Consumer string `arg:""`
	Key      string `arg:"" help:"The ordering key that list shows."`
}

func (cmd runNowCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error { return tell(o.RunKey(ctx, cmd.Consumer, cmd.Key)) })
}

type cancelKeyCmd runNowCmd

func (cmd cancelKeyCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error { return tell(o.CancelKey(ctx, cmd.Consumer, cmd.Key)) })
}

type timersCmd struct {
	List   timersListCmd  `cmd:"" help:"List the timers, the next first."`
	Now    runTimerCmd    `cmd:"" name:"run" help:"Fire a timer now."`
	Cancel cancelTimerCmd `cmd:"" help:"Withdraw a timer."`
}

type timersListCmd struct {
	Page   paging `embed:""`
	Format format `embed:""`
}

func (cmd timersListCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error {
		pending, err := o.Timers(ctx, int(cmd.Page.Skip), int(cmd.Page.Limit))
		if err != nil {
			return err
		}
		return show(cmd.Format, pending, func(w io.Writer) {
			row(w, "NAME", "DUE", "TOPIC")
			for _, t := range pending {
				row(w, t.Name, t.DueAt, t.Topic)
			}
			cmd.Page.tellOfMore(w, len(pending))
		})
	})
}

type runTimerCmd struct {
	Name string `arg:"" help:"The name that list shows."`
}

func (cmd runTimerCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error { return tell(o.RunTimer(ctx, operator.Timer{Name: cmd.Name})) })
}

type cancelTimerCmd runTimerCmd

func (cmd cancelTimerCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error { return tell(o.CancelTimer(ctx, operator.Timer{Name: cmd.Name})) })
}

type pauseCmd struct {
	Consumer string `arg:""`
}

func (cmd pauseCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error { return tell(o.Pause(ctx, cmd.Consumer)) })
}

type resumeCmd pauseCmd

func (cmd resumeCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error { return tell(o.Resume(ctx, cmd.Consumer)) })
}

func tell(a operator.Action, err error) error {
	if err == nil {
		row(os.Stdout, a.Sentence())
	}
	return err
}
