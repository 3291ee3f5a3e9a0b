package app

import (
	"context"

	"example.com/millrace/internal/admin"
)

type retireCmd struct {
	Consumer string `arg:""`
	Force    bool   `help:"Go ahead although messages are on their way to a topic that no other consumer reads."`
	Yes      bool   `help:"At a terminal, do not ask."`
}

func (cmd retireCmd) Run(ctx context.Context, c *cli) error {
	confirm := func(plan string) bool { return cmd.Yes || confirmed(ctx, admin.Printable(plan)) }
	return c.operate(func(o *admin.Operator) error {
		return tell(o.Retire(ctx, admin.Retirement{Consumer: cmd.Consumer, Force: cmd.Force, Confirm: confirm}))
	})
}

type forgetCmd struct {
	Consumer string `arg:""`
}

func (cmd forgetCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *admin.Operator) error { return tell(o.Forget(ctx, cmd.Consumer)) })
}
