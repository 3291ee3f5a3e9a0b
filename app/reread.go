package app

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"example.com/millrace/app/history"
	"example.com/millrace/app/operator"
)

type reprocessCmd struct {
	Consumer string `arg:""`

	Since string `required:"" xor:"from" placeholder:"TIME" help:"A time like 2026-01-02T03:00:00Z, or a duration back from now, like 90m."`
	All   bool   `required:"" xor:"from" help:"Read all that the broker has, whatever its times. This is for after a restore."`

	ByProducerTime bool `help:"On Kafka, leave out what its producer has dated before --since, although it may have come later."`
}

func (cmd reprocessCmd) Run(ctx context.Context, c *cli) (err error) {
	r := history.Reprocess{Consumer: cmd.Consumer, ByProducerTime: cmd.ByProducerTime, Tell: progress}
	if !cmd.All {
		if r.Since, err = parseSince(cmd.Since); err != nil {
			return err
		}
	}
	return c.operate(func(o *operator.Operator) error { return tell(history.New(o).Reprocess(ctx, r)) })
}

func parseSince(text string) (time.Time, error) {
	if ago, err := time.ParseDuration(text); err == nil {
		return time.Now().Add(-ago.Abs()), nil
	}
	since, err := time.Parse(time.RFC3339, text)
	if err != nil {
		return since, fmt.Errorf("--since %q is neither a time like 2026-01-02T03:00:00Z nor a duration like 90m or 48h", text)
	}
	if since.After(time.Now()) {
		return since, errors.New("--since is in the future; check its time zone")
	}
	return since, nil
}

type rebuildCmd struct {
	Consumer      string `arg:""`
	Partial       bool   `help:"Go ahead although the model would lack messages that it has had."`
	WithoutErased bool   `help:"Go ahead although the model would lack the messages that were erased."`
	Unordered     bool   `help:"Go ahead although some keys lie in several partitions, and so may be applied out of order."`
	Yes           bool   `help:"At a terminal, do not ask."`
}

func (cmd rebuildCmd) Run(ctx context.Context, c *cli) error {
	r := history.Rebuild{Consumer: cmd.Consumer, Partial: cmd.Partial, WithoutErased: cmd.WithoutErased, Unordered: cmd.Unordered, Tell: progress}
	r.Confirm = func() bool { return cmd.Yes || confirmed(ctx, "It cannot be undone.") }
	return c.operate(func(o *operator.Operator) error { return tell(history.New(o).Rebuild(ctx, r)) })
}

func progress(text string) { row(os.Stderr, text) }
