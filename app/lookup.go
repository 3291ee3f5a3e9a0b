package app

import (
	"context"
	"io"
	"os"

	"example.com/millrace/app/operator"
	"example.com/millrace/internal/printable"
)

type lookupCmd struct {
	ID     string `arg:"" help:"An event id, a business key, an ordering key, a correlation id, a timer's name or an Idempotency-Key."`
	Format format `embed:""`
}

func (cmd lookupCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error {
		found, err := o.Lookup(ctx, cmd.ID)
		if err != nil {
			return err
		}
		story := found.Story()
		if len(story) > 0 { // A script may count the lines that are found.
			defer row(os.Stderr, found.Unsearched())
		}
		return show(cmd.Format, found, func(w io.Writer) {
			for _, e := range story {
				row(w, e.State, e.Where, e.At, e.Detail)
				if decoded := found.Decoded[e.Letter]; decoded != nil {
					row(w, "", "", "", decoded.Type+" "+printable.Clip(500, string(decoded.Data)))
				}
			}
			if found.More {
				row(w, operator.OnlyTheLatest)
			}
			if len(story) == 0 {
				row(w, operator.NothingFound)
				row(w, found.Unsearched())
			}
		})
	})
}

type actionsCmd struct {
	Of     int64  `placeholder:"ID" help:"List the dead letters that this action touched."`
	Before int64  `placeholder:"ID" help:"Start before this id."`
	Limit  uint16 `default:"100" help:"The most to list."`
	Format format `embed:""`
}

func (cmd actionsCmd) Run(ctx context.Context, c *cli) error {
	return c.operate(func(o *operator.Operator) error {
		actions, err := o.Actions(ctx, cmd.Of, cmd.Before, int(cmd.Limit))
		if err != nil {
			return err
		}
		return show(cmd.Format, actions, func(w io.Writer) {
			row(w, "ID", "AT", "ACTION", "ON", "RESULT")
			for _, a := range actions {
				row(w, a.ID, a.At, a.Action, a.Subject, a.Summary())
			}
		})
	})
}
