package app

import (
	"context"
	"fmt"
	"io"
	"time"

	"example.com/millrace/app/admin"
	"example.com/millrace/internal/waiting"
)

type waitingCmd struct {
	List waitingListCmd `cmd:"" help:"List the ordering keys that wait, the longest first."`
	Now  runNowCmd      `cmd:"" name:"run" help:"Run a waiting key now."`
}

type waitingListCmd struct {
	Consumer string `placeholder:"NAME" help:"Only this consumer's."`
	Limit    uint16 `default:"100" help:"The most to list."`
	Format   format `embed:""`
}

func (cmd waitingListCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *admin.Operator) error {
		keys, err := waiting.List(ctx, o.DB, cmd.Consumer, int(cmd.Limit))
		if err != nil {
			return err
		}
		return show(cmd.Format, keys, func(w io.Writer) {
			fmt.Fprintln(w, "CONSUMER\tKEY\tMESSAGES\tSINCE\tSTATE\tCAUSE")
			for _, k := range keys {
				fmt.Fprintf(w, "%s\t%s\t%d\t%s\t%s\t%.120s\n", admin.Printable(k.Consumer), admin.Printable(k.Key),
					k.Messages, k.Since.UTC().Format(time.RFC3339), k.State(), admin.Printable(k.Cause))
			}
		})
	})
}

type runNowCmd struct {
	Consumer string `arg:""`
	Key      string `arg:"" help:"The ordering key that list shows."`
}

func (cmd runNowCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *admin.Operator) error {
		return confirm(waiting.RunNow(ctx, o.DB, cmd.Consumer, cmd.Key), "The key is due. A replica will run it within a second.")
	})
}

type pauseCmd struct {
	Consumer string `arg:""`
}

func (cmd pauseCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *admin.Operator) error {
		return confirm(o.SetPaused(ctx, cmd.Consumer, true), "Paused. Within a second no replica starts another of its messages.")
	})
}

type resumeCmd pauseCmd

func (cmd resumeCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *admin.Operator) error { return confirm(o.SetPaused(ctx, cmd.Consumer, false), "Resumed.") })
}

func confirm(err error, text string) error {
	if err == nil {
		fmt.Println(text)
	}
	return err
}
