package app

import (
	"context"

	"example.com/millrace/app/operator"
	"example.com/millrace/internal/printable"
)

type retireCmd struct {
	Consumer string `arg:""`
	Force    bool   `help:"Go ahead although messages are on their way to a topic that no other consumer reads."`
	Yes      bool   `help:"At a terminal, do not ask."`
}

func (cmd retireCmd) Run(ctx context.Context, c *cli) error {
	confirm := func(plan string) bool { return cmd.Yes || confirmed(ctx, printable.Text(plan)) }
	return c.operate(func(o *operator.Operator) error {
		return tell(o.Retire(ctx, operator.Retirement{Consumer: cmd.Consumer, Force: cmd.Force, Confirm: confirm}))
	})
}

type forgetCmd struct {
	Consumer string `arg:""`
}

func (cmd forgetCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error { return tell(o.Forget(ctx, cmd.Consumer)) })
}
